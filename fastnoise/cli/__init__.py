"""The `fastnoise` command: its subcommands, the files that they read, and their plots."""

from .program import main, run_process

__all__ = ["main", "run_process"]
