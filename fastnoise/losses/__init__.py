"""Losses of a margin and a target."""
