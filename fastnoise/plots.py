"""Figures of the noise, drawn with matplotlib (the `plot` extra)."""

from .cli.plots import plot_noise

__all__ = ["plot_noise"]
