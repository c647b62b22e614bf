"""The `fastnoise` command: its subcommands, the files that they read, and their plots."""

from .program import main

__all__ = ["main"]
