"""Coordinate descent on the dual, for a kinked loss under l2 alone: w is X' x, and each row's x has two bounds.

See Hsieh and others, "A dual coordinate descent method for large-scale linear SVM" (2008). It soon finds the rows near
their knots. But it crawls if those are nearly dependent, as repeated rows and unscaled columns make them, and then
Newton steps go on from its point and multipliers.
"""

import numpy as np

from .._core.optim.coordinates import RowDescent
from .._core.passes.model import Model
from .._core.runtime.aliases import Floats
from .._core.simd.small_sums import dot
from . import newton_steps
from .kinks import KinkedRows
from .lagrangian import Start, augmented_lagrangian
from .objective import Objective
from .problem import ROUNDING

# The curvature that ties the sum of the dual variables to 0 for an intercept, over a row's mean.
TIE = 0.1
# A round aims at this share of the worst miss, in at most so many visits a row. Rows with that much room sit it out.
GOAL_SHARE, ROUND_SWEEPS = 0.03, 5
# After so many rounds that fail to halve the worst miss, Newton steps are quicker, if their Hessians can be formed.
FEW_ROUNDS = 4


def dual_descent(objective: Objective, tol: float, max_iter: int) -> Floats:
    design, kinked, l2 = objective.design, KinkedRows(objective.design), objective.risk.l2
    low, high = (-slopes * kinked.weights / (2 * l2 * design.n) for slopes in (kinked.high, kinked.low))
    lengths = np.maximum(design.squared_lengths(kinked.rows) - design.intercept, 0)
    # Under a heavy penalty x is small, and the tie must still be able to move the intercept by about a unit.
    tie = design.intercept * max(TIE * float(lengths.mean()), 2 * l2 * kinked.unit)
    rows, x = Model(design.model.rows), np.zeros(design.n)
    descent = RowDescent(rows, x, 0.0, low, high, lengths + tie, kinked.unit, -kinked.knots, 1.0, 0.0, tie)
    last, stalls, patience = np.inf, 0, FEW_ROUNDS if design.n_params <= newton_steps.DIRECT_SIZE else max_iter
    for _ in range(max_iter):
        # The intercept is the multiplier that holds the sum of x at 0.
        w, x = np.append(descent.image, [descent.offset] * design.intercept), descent.x
        excesses = kinked.excesses(w) / kinked.unit
        misses = np.maximum(np.where(x < high, -excesses, -np.inf), np.where(x > low, excesses, -np.inf))
        worst = max(float(misses.max()), design.intercept * abs(x.sum()) / (np.abs(x).sum() or 1))
        stalls, last = stalls + (worst > last / 2), worst
        if stalls >= patience or not np.isfinite(excesses).all():
            break
        if worst <= max(tol, ROUNDING * dot(np.abs(w), objective.lengths) / kinked.unit):
            return w
        near, goal = np.flatnonzero(misses >= -GOAL_SHARE * worst), max(worst * min(worst, GOAL_SHARE), tol / 2)
        descent.descend(near, goal, ROUND_SWEEPS * design.n, GOAL_SHARE, design.intercept)
    slopes = np.divide(-2 * l2 * design.n * x, kinked.weights, out=np.zeros(design.n), where=kinked.weights > 0)
    return augmented_lagrangian(objective, tol, max_iter, Start(w, slopes, worst) if 0 < worst < 1 else None)
