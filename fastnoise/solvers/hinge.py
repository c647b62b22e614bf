"""The hinge loss with l2, through its dual: w is X' x, and each row's x lies between 0 and a bound of its label's sign.

Coordinate descent over the rows finds the few that are near the kink, and those are then solved exactly.
"""

import math

import numpy as np

from .._core.optim.coordinates import ActiveSet, RowDescent
from .._core.passes import products
from .._core.passes.model import Model
from .._core.passes.walk import copy_of_rows
from .._core.runtime.aliases import Floats, Indices
from .._core.runtime.resources import TooLargeError, require_memory
from .._core.simd.small_sums import dot, is_finite
from . import newton_steps
from .design import Design, row_products
from .narrowing import COPIED_NUMBERS
from .newton import Newton
from .rounding import EPSILON, FLAT_PIVOT, ROUNDINGS

# The curvature that ties the sum of x to 0 for an intercept, over a row's mean: in sweeps, and in exact solves.
SWEPT_TIE, SOLVED_TIE = 0.1, 100.0
# A round of sweeps aims at the square of the worst miss or this share of it, and makes at most so many visits a row.
GOAL_SHARE, ROUND_SWEEPS = 0.2, 5
# A row with more room to spare than this share of the worst miss sits a round out.
NEAR = 0.1
# Rows are solved exactly once no margin misses by more than this: those that must move, and so many more.
CLOSE, SPARE_SHARE, SPARE_ROWS = 0.05, 0.3, 100
# Measured costs, in the units of `newton_steps`: of a visit, besides two passes over its row; and of an exact solve,
# for each pair of its rows besides their product.
VISIT_COST, PAIR_COST = 100, 100
# The dual is given up when it has cost as much as so many Newton steps, or so many rounds.
RIVAL_STEPS, MOST_ROUNDS = 80, 200


def _pooled_weights(design: Design, signs: Floats) -> Floats:
    """One of several equal rows takes the weight of all, or they would crowd the kink. Two random margins tell."""
    rows, rng = range(design.n), np.random.default_rng(0)
    first = design.margins(rng.random(design.n_params), rows)[0]
    if np.diff(np.sort(first)).all():
        return design.weights(rows)
    second, order = design.margins(rng.random(design.n_params), rows)[0], np.argsort(first + signs, kind="stable")
    is_new = np.any([np.diff(key[order], prepend=np.nan) != 0 for key in (first, second, signs)], axis=0)
    starts, weights = np.flatnonzero(is_new), np.zeros(design.n)
    weights[order[starts]] = np.add.reduceat(design.weights(rows)[order], starts)
    return weights


class Dual:
    """The descent's image is w, and its offset the intercept, which is the multiplier that holds the sum of x at 0."""

    def __init__(self, design: Design, tol: float) -> None:
        risk, n = design.risk, design.n
        require_memory(160.0 * n, f"the multipliers of {n} rows")
        self.design, self.tol, self.signs = design, tol, design.targets().astype(float)
        self.rows, self.has_intercept = Model(design.model.rows), risk.intercept
        weights = _pooled_weights(design, self.signs) if n > SPARE_ROWS + design.n_coef else design.weights(range(n))
        bounds = self.signs * weights / (2 * risk.l2 * n)
        self.low, self.high = np.minimum(bounds, 0), np.maximum(bounds, 0)
        lengths = np.maximum(design.squared_lengths(range(n)) - risk.intercept, 0)
        # A visit moves x by about 1 / length, and unless the rows are separable, many must reach their bounds.
        self.least_sweeps = dot(np.abs(bounds), lengths) / n
        # Under a heavy penalty x is small, and the tie must still be able to move the intercept by about 1.
        self.unit = risk.intercept * max(float(lengths.mean()), 2 * risk.l2 / SWEPT_TIE)
        tie = SWEPT_TIE * self.unit
        self.descent = RowDescent(
            self.rows, np.zeros(n), 0.0, self.low, self.high, lengths + tie, 1.0, -self.signs, 1.0, 0.0, tie
        )

    def w(self) -> Floats:
        return np.append(self.descent.image, [self.descent.offset] * self.has_intercept)

    def slopes(self) -> Floats:
        slopes: Floats = self.design.margins(self.w(), range(self.design.n))[0] - self.signs
        return slopes

    def misses(self, slopes: Floats) -> Floats:
        """How far each margin is from where its x says it should be; negative if it has room to spare."""
        x = self.descent.x
        misses: Floats = np.maximum(np.where(x < self.high, -slopes, -np.inf), np.where(x > self.low, slopes, -np.inf))
        return misses

    def imbalance(self) -> float:
        """The intercept's slope, as a share of its terms."""
        x = self.descent.x
        return float(abs(x.sum()) / np.abs(x).sum()) if self.has_intercept and x.any() else 0.0

    def solve_cost(self, count: int) -> float:
        """Infinite for too many rows."""
        entries = self.rows.rows.entries_per_row
        if count > newton_steps.DIRECT_SIZE or count * entries > COPIED_NUMBERS:
            return math.inf
        return newton_steps.CALL_COST + count * count * (PAIR_COST + newton_steps.DENSE_PAIR_COST * entries)

    def solve(self, rows: Indices, slopes: Floats) -> bool:
        """Move these rows to their best while the others stay. False if rounding hides where that is."""
        descent, X, tie = self.descent, self.design.X, SOLVED_TIE * self.unit
        kernel = row_products(copy_of_rows(self.design.model, rows)[0] if X is None else X[rows])
        kernel += tie
        start, low, high, pull = descent.x[rows], self.low[rows], self.high[rows], tie * descent.x.sum()
        x = ActiveSet(kernel, slopes[rows] + pull, start, 0.0, low, high, self.tol / 1000, FLAT_PIVOT).minimum()
        if x is None:
            return False
        descent.x[rows] = x
        descent.image[:] += products.Combination(self.rows, rows, None, x - start).sums()
        descent.offset += pull + tie * (x - start).sum()
        return True


def hinge_minimiser(newton: Newton) -> Floats | None:
    """None without l2, with l1, or if Newton's method promises to be quicker, as on unscaled columns."""
    design, n, columns = newton.design, newton.design.n, newton.objective.columns
    if newton.risk.l1 or not newton.risk.l2:
        return None
    try:
        dual, pass_cost = Dual(design, newton.tol), newton_steps.pass_cost(design)
    except TooLargeError:
        return None
    visit_cost = VISIT_COST + 2 * (pass_cost - newton_steps.CALL_COST) / n
    # Conjugate gradients are slow on rounded kinks.
    steps = RIVAL_STEPS * (1 if design.n_params <= newton_steps.DIRECT_SIZE else newton_steps.ITERATED_COST)
    spent, budget = 0.0, steps * (newton.shortcuts.step_cost + 2) * pass_cost
    if n > design.n_coef and not dual.least_sweeps * n * visit_cost < budget:
        return None
    for _ in range(min(MOST_ROUNDS, newton.max_iter)):
        w, slopes = dual.w(), dual.slopes()
        misses = dual.misses(slopes)
        worst = max(float(misses.max()), dual.imbalance())
        if not is_finite(slopes) or spent > budget:
            break
        if worst <= max(newton.tol, ROUNDINGS * EPSILON * dot(np.abs(w), columns)):
            return w
        count = min(n, int((1 + SPARE_SHARE) * np.count_nonzero(misses >= 0)) + SPARE_ROWS)
        cost = dual.solve_cost(count)
        if cost <= spent + pass_cost and (worst <= CLOSE or count == n):
            if not dual.solve(np.sort(np.argpartition(-misses, count - 1)[:count]), slopes):
                break
        else:
            goal, visits = max(worst * min(worst, GOAL_SHARE), newton.tol / 2), ROUND_SWEEPS * n
            left = dual.descent.descend(np.flatnonzero(misses >= -NEAR * worst), goal, visits, NEAR, dual.has_intercept)
            cost = (visits - left) * visit_cost
        spent += cost + 2 * pass_cost
    return None
