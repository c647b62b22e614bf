"""Figures of the noise, of its bounds and of SGD, drawn with matplotlib (the `plot` extra)."""

from .cli.plots import plot_bound, plot_noise, plot_sgd

__all__ = ["plot_bound", "plot_noise", "plot_sgd"]
