"""The `fastnoise` command: its subcommands, and the files that they read."""

from .program import main, run_process

__all__ = ["main", "run_process"]
