"""Minimises a convex quadratic with a known matrix, plus the sum of limits[j] |x[j]|.

While no entry changes its sign, the penalty is linear. So each step solves for the entries that are free to move, and
those that reach 0 on the way stay there. See Lee and others, "Efficient sparse coding algorithms" (2006).
"""

import numpy as np

from .._core.runtime.aliases import Array, Floats
from .background import on_matrices
from .problem import ROUNDING

# The method is taken to be cycling after so many steps for each entry.
MOST_STEPS = 20


def soft_threshold(values: Floats, amounts: Floats | float) -> Floats:
    return values - np.clip(values, -amounts, amounts)


def least_subgradient(gradient: Floats, x: Floats, limits: Floats | float) -> Floats:
    """Of a function with this gradient at x, plus the penalty."""
    return np.where(x, gradient + limits * np.sign(x), soft_threshold(gradient, limits))


def _direction(matrix: Floats, slopes: Floats, free: Array, entering: Array) -> Floats:
    """The Newton step of the `free` entries, without those `entering` ones that it would take uphill from 0."""
    while True:
        direction = np.zeros(len(slopes))
        direction[free] = on_matrices(np.linalg.solve, matrix[free][:, free], -slopes[free])
        if not (uphill := entering & (direction * slopes > 0)).any():
            return direction
        free = free & ~uphill


def _best_move(matrix: Floats, slopes: Floats, x: Floats, direction: Floats, is_kinked: Array) -> Floats:
    """The whole step, or the part up to where the first, second, fourth and so on of the entries reach 0."""
    ends = np.divide(-x, direction, out=np.full(len(x), np.inf), where=is_kinked & (x * direction < 0))
    early = np.sort(ends[ends < 1])
    lengths = np.append(early[2 ** np.arange(len(early).bit_length()) - 1], 1)[:, None]
    moves = np.where(lengths >= ends, -x, lengths * direction)
    best: Floats = moves[np.argmin(np.sum((slopes + moves @ matrix / 2) * moves, axis=1))]
    return best


def active_set(matrix: Floats, gradient: Floats, start: Floats, limits: Floats | float, flat: float) -> Floats | None:
    """`gradient` is the quadratic's at `start`. Entries that should vanish are exactly 0.

    A curvature below `flat` of the diagonal's is taken for rounding. None if the minimiser depends on one.
    """
    roots = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
    matrix, gradient, start, limits = matrix / roots / roots[:, None], gradient / roots, start * roots, limits / roots
    # Along a flat direction, this makes the step so long that it ends where an entry reaches 0.
    x, shifted, is_kinked = start, matrix + flat * np.eye(len(start)), limits > 0
    for _ in range(MOST_STEPS * len(x)):
        slopes = least_subgradient(gradient + matrix @ (x - start), x, limits)
        is_steep = np.abs(slopes) > ROUNDING * (np.abs(x).sum() + np.abs(start).sum() + np.abs(gradient))
        if not is_steep.any():
            return x / roots
        is_held = is_kinked & (x == 0)
        direction = _direction(shifted, slopes, is_steep | ~is_held, is_held)
        move = _best_move(matrix, slopes, x, direction, is_kinked)
        is_flat = (move == direction).all() and flat * np.abs(direction).max() > np.abs(slopes).max() / 2
        if is_flat or not slopes @ move < 0:
            break
        x = x + move
    return None
