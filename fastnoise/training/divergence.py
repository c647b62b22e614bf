"""Tells the runs of SGD that diverged from those that are only noisy."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._core.runtime.aliases import Array, Floats, Indices
from .._core.simd.small_sums import squared_norm
from ..gradients.statistics import moments
from ..gradients.weighted_rows import WeightedRows

# A run has diverged if its steps averaged this many times the length that the first gradients suggest.
RUNAWAY = 1e4
# So has one whose gradients and weights both grew this many times, however slowly.
GRADIENT_GROWTH, WEIGHT_GROWTH = 1e3, 1e2
# For a run, the rows whose gradients would show a blow-up; None for all rows.
Suspects = Callable[[int], Indices | None]


def _mean_square(risk: Any, w: Floats, rows: Indices | None = None) -> float:
    """The mean of ‖gradient‖² over some or all rows; infinite if it overflows."""
    try:
        g = risk.gradients(w)
        if rows is not None:
            return WeightedRows(g, rows, 1 / len(rows), penalty_coef=1.0, penalty_grad=g.penalty_grad).sums()[1]
        known = moments(g)
    except ValueError:
        return math.inf
    return known.variance + squared_norm(known.mean)


@np.errstate(over="ignore", invalid="ignore")
def _blew_up(risk: Any, w0: Floats, w: Floats, settled: Array, suspects: Suspects) -> Array:
    """Which of the runs that seem `settled` ended among far larger gradients than they began with."""
    lengths = np.where(settled, np.einsum("ij,ij->i", w, w), 0)
    grown: Array = lengths > WEIGHT_GROWTH**2 * squared_norm(w0)
    if not grown.any():
        return grown
    # The run with the longest w settles the usual case, for little beside the steps themselves.
    longest = int(lengths.argmax())
    rows = suspects(longest)
    if _mean_square(risk, w[longest], rows) <= GRADIENT_GROWTH * _mean_square(risk, w0, rows):
        return np.zeros(len(w), bool)
    limit = GRADIENT_GROWTH**2 * _mean_square(risk, w0)
    grown[grown] = [_mean_square(risk, end) > limit for end in w[grown]]
    return grown


@np.errstate(over="ignore", invalid="ignore")
def _ran_away(risk: Any, w0: Floats, w: Floats, travel: float) -> Array:
    moves = w - w0.ravel()
    distances = np.sqrt(np.einsum("ij,ij->i", moves, moves))
    # Gradients at a good start can be nearly zero, so a move no longer than w0 itself shows nothing.
    distances -= math.sqrt(squared_norm(w0))
    g = risk.gradients(w0)
    # One row settles the usual case. The full pass also names a bad row of X, which is no divergence.
    if (distances <= RUNAWAY * travel * math.sqrt(squared_norm(g.toarray([0])))).all():
        return np.zeros(len(w), bool)
    start = moments(g)
    within: Array = distances <= RUNAWAY * travel * math.sqrt(start.variance + squared_norm(start.mean))
    return ~within


def have_diverged(risk: Any, w0: Floats, w: Floats, travel: float, suspects: Suspects) -> Array:
    """For runs from `w0` to the rows of `w`, whose step sizes add up to `travel`."""
    ran_away = _ran_away(risk, w0, w, travel)
    diverged: Array = ran_away | _blew_up(risk, w0, w, ~ran_away, suspects)
    return diverged
