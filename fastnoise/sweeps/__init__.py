"""Grids of experiments that run in parallel and resume from a file."""
