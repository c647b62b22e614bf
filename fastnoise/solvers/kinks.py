"""Rows whose loss is linear on both sides of one knot, as the hinge and quantile losses are; their linear program."""

from collections.abc import Callable

import numpy as np

from .._core.runtime.aliases import Floats
from .._core.runtime.resources import require_memory
from .._core.simd.small_sums import dot
from .background import interruptibly
from .design import Design
from .objective import Objective
from .problem import ConvergenceError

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
