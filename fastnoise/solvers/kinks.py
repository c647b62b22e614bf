"""Solvers for a loss that is linear on both sides of one knot, such as the hinge and the quantile loss."""

from collections.abc import Callable

import numpy as np

from .._core.optim.coordinates import RowDescent
from .._core.passes.model import Model
from .._core.runtime.aliases import Floats
from .._core.runtime.resources import require_memory
from .._core.simd.small_sums import dot
from . import newton_steps
from .background import interruptibly
from .design import Design
from .objective import Objective
from .problem import ROUNDING, ConvergenceError

# The curvature that ties the sum of the dual variables to 0 for an intercept, over a row's mean.
TIE = 0.1
# A round aims at this share of the worst miss, in at most so many visits a row. Rows with that much room sit it out.
GOAL_SHARE, ROUND_SWEEPS = 0.03, 5
# After so many rounds that fail to halve the worst miss, Newton steps are quicker, if their Hessians can be formed.
FEW_ROUNDS = 10
# HiGHS takes no lower tolerance.
FEASIBLE = 1e-10


class KinkedRows:
    """Up to a constant, a row's loss is `weights * max(low * s, high * s)`, where s is X w less its knot."""

    def __init__(self, design: Design) -> None:
        require_memory(20.0 * design.n, f"the multipliers of {design.n} rows")
        self.design, self.rows = design, range(design.n)
        y, self.weights = design.targets(self.rows), design.weights(self.rows)
        if (knots := design.loss.knots(y)) is None or len(knots) != 1:
            raise ConvergenceError("minimize needs the one knot of a loss that has a jump: define its knots method")
        self.low, self.high = (design.loss.derivative(knots[0] + side * (1 + abs(knots[0])), y) for side in (-1, 1))
        if not (self.low <= self.high).all():
            raise ConvergenceError(
                "minimize needs a loss that has a jump to be convex, but its slope falls at the knot"
            )
        self.knots = knots[0] - design.offsets(self.rows)
        # A typical distance from a knot, which an intercept would not remove.
        spread = np.abs(self.knots - design.intercept * np.median(self.knots))
        self.unit = dot(self.weights, spread) / design.n or float(np.abs(self.knots).max()) or 1.0

    def excesses(self, w: Floats) -> Floats:
        excesses: Floats = self.design.margins(w, self.rows)[0] - self.knots
        return excesses

    def are_least_at_zero(self) -> bool:
        """Whether w = 0 gives every row its least loss, as it does the perceptron's."""
        is_least = ((self.low == 0) & (self.knots >= 0)) | ((self.high == 0) & (self.knots <= 0))
        return bool((is_least | ((self.knots == 0) & (self.low * self.high <= 0)) | (self.weights == 0)).all())


def dual_descent(objective: Objective, tol: float, max_iter: int) -> Floats | None:
    """Coordinate descent on the dual under l2 alone: w is X' x, and each row's x lies between two bounds.

    See Hsieh and others, "A dual coordinate descent method for large-scale linear SVM" (2008). None if it is slow, as
    on unscaled columns.
    """
    design, kinked, l2 = objective.design, KinkedRows(objective.design), objective.risk.l2
    low, high = (-slopes * kinked.weights / (2 * l2 * design.n) for slopes in (kinked.high, kinked.low))
    lengths = np.maximum(design.squared_lengths(kinked.rows) - design.intercept, 0)
    # Under a heavy penalty x is small, and the tie must still be able to move the intercept by about a unit.
    tie = design.intercept * max(TIE * float(lengths.mean()), 2 * l2 * kinked.unit)
    rows, x = Model(design.model.rows), np.zeros(design.n)
    descent = RowDescent(rows, x, 0.0, low, high, lengths + tie, kinked.unit, -kinked.knots, 1.0, 0.0, tie)
    least, stalls, patience = np.inf, 0, FEW_ROUNDS if design.n_params <= newton_steps.DIRECT_SIZE else max_iter
    for _ in range(max_iter):
        # The intercept is the multiplier that holds the sum of x at 0.
        w, x = np.append(descent.image, [descent.offset] * design.intercept), descent.x
        excesses = kinked.excesses(w) / kinked.unit
        misses = np.maximum(np.where(x < high, -excesses, -np.inf), np.where(x > low, excesses, -np.inf))
        worst = max(float(misses.max()), design.intercept * abs(x.sum()) / (np.abs(x).sum() or 1))
        stalls, least = (0, worst) if worst < least / 2 else (stalls + 1, least)
        if stalls >= patience or not np.isfinite(excesses).all():
            break
        if worst <= max(tol, ROUNDING * dot(np.abs(w), objective.lengths) / kinked.unit):
            return w
        near, goal = np.flatnonzero(misses >= -GOAL_SHARE * worst), max(worst * min(worst, GOAL_SHARE), tol / 2)
        descent.descend(near, goal, ROUND_SWEEPS * design.n, GOAL_SHARE, design.intercept)
    return None


def linear_program(objective: Objective, tol: float, max_iter: int) -> Floats:
    """Without l2, by HiGHS on a sparse copy of X. It ends on a vertex, and takes no tolerance or limit."""
    from scipy import optimize, sparse

    design, kinked = objective.design, KinkedRows(objective.design)
    require_memory(20.0 * design.n_entries, "the linear program")
    X, limits = sparse.csc_array(design.copy(kinked.rows)), design.n * objective.risk.l1 * design.penalised
    # The rows cannot pull the other columns hard enough to move them from 0.
    used = np.flatnonzero((kinked.weights * np.maximum(-kinked.low, kinked.high)) @ abs(X) > limits)
    sizes = objective.lengths[used]
    X, units = X[:, used] @ sparse.diags_array(1 / sizes), sparse.eye_array(design.n)
    # The variables are the positive and negative parts of w, and of the rows' excesses.
    costs = np.concatenate(
        [np.tile(limits[used] / sizes, 2), kinked.weights * kinked.high, -kinked.weights * kinked.low]
    )
    equations, knots = sparse.hstack([X, -X, -units, units]), kinked.knots / kinked.unit
    options = {"primal_feasibility_tolerance": FEASIBLE, "dual_feasibility_tolerance": FEASIBLE}
    program: Callable[..., optimize.OptimizeResult] = optimize.linprog
    found = interruptibly(lambda: program(costs, A_eq=equations, b_eq=knots, options=options))
    if not found.success:
        raise ConvergenceError(f"minimize could not solve the risk's linear program; add to l2. {found.message}")
    w = np.zeros(design.n_params)
    w[used] = (found.x[: len(used)] - found.x[len(used) : 2 * len(used)]) / sizes * kinked.unit
    return w
