"""Where Newton steps are dear, cheap ones of L-BFGS go before and between them, and may make them needless."""

import math
from functools import cached_property

import numpy as np

from .._core.runtime.aliases import Floats
from .._core.simd.small_sums import dot
from . import newton_steps
from .cholesky import trusted_cholesky
from .curvature import smooth_hessian
from .krylov import Operator
from .objective import Objective
from .secants import glide

# Newton steps that cost fewer passes than this are not worth sparing.
DEAR_STEP = 4
# Below this share of the longest column's square, rounding hides what a penalty would prove.
FAINT_PENALTY = 1e-10
# The passes in which Newton's method gains a digit: for each pass that one step costs, and besides. On a quadratic,
# one step gains them all.
NEWTON_SHARE, NEWTON_PASSES, QUADRATIC_SHARE = 0.25, 1.5, 0.1
# Aiming at this share of the tolerance lets the test that follows pass.
AIM = 0.3


class Shortcuts:
    """`pay` says whether L-BFGS is worth trying, and `can_prove` whether the penalty can vouch for its result."""

    def __init__(self, objective: Objective, tol: float) -> None:
        self.objective, self.design, self.risk, self.tol = objective, objective.design, objective.risk, tol
        self.step_cost = newton_steps.step_cost(self.design)
        is_dear = self.step_cost >= DEAR_STEP and not objective.has_kinks
        self.can_prove = is_dear and self.risk.l2 > FAINT_PENALTY * objective.columns.max() ** 2
        # On a flat stretch, only the penalty would bring back a w that had strayed.
        self.pay = self.can_prove if objective.has_flat_stretches else is_dear

    def negligible(self, w: Floats) -> float:
        """The gain that no longer counts. A w that has gained little is small, and is to have its digits too."""
        return self.tol**2 * min(self.objective.scale, abs(dot(self.objective.first_gradient, w)))

    def most_gain(self, gradient: Floats) -> float:
        """The most that a Newton step can promise where the intercepts are optimal, given only the penalty."""
        scaled = gradient * self._reach
        return dot(scaled, scaled)

    @cached_property
    def _reach(self) -> Floats:
        return self.design.penalised / math.sqrt(2 * self.risk.l2)

    def _weights_are_optimal(self, w: Floats) -> bool:
        return self.most_gain(self.objective.gradient(w)) < self.negligible(w)

    def proved(self, w: Floats) -> Floats | None:
        """w, with a last touch to its intercepts, if the penalty shows that it needs no further step."""
        if not (self.can_prove and self._weights_are_optimal(w)):
            return None
        best = self._with_best_intercepts(w) if self.risk.intercept else w
        return best if best is not None and self._weights_are_optimal(best) else None

    def _with_best_intercepts(self, w: Floats) -> Floats | None:
        """w after a Newton step in its intercepts alone; None unless that is as short as a last step must be."""
        # The last class's intercept may stay, since only the differences matter.
        moved = np.flatnonzero(~self.design.penalised)[: max(1, self.design.classes - 1)]
        matrix = smooth_hessian(self.design, w).of_intercepts()[: len(moved), : len(moved)]
        roots, gradient = np.sqrt(matrix.diagonal()), self.objective.gradient(w)[moved]
        if not roots.all() or (factor := trusted_cholesky(matrix / roots / roots[:, None])) is None:
            return None
        step, best = factor.solve(gradient / roots) / roots, w.copy()
        best[moved] -= step
        is_short = self.risk.loss_function.is_quadratic or np.abs(step).max() <= math.sqrt(self.tol)
        return best if is_short and dot(gradient, step) <= self.negligible(w) else None

    def sufficient_accuracy(self, w: Floats) -> float:
        """The share of the gradient that a Newton step may leave, if a proof is to follow it."""
        most = self.most_gain(self.objective.gradient(w)) if self.can_prove else 0.0
        return AIM**2 * math.sqrt(self.negligible(w) / most) if most else 0.0

    def glide(self, w: Floats, precondition: Operator, rival_cost: float) -> Floats:
        """L-BFGS from w, while it beats Newton steps of so many passes."""

        def arrived(w: Floats, gradient: Floats, descent: float) -> bool:
            aim = AIM**2 * self.negligible(w)
            return descent <= aim and not (self.can_prove and self.most_gain(gradient) > aim)

        patience = (
            QUADRATIC_SHARE * rival_cost
            if self.risk.loss_function.is_quadratic
            else NEWTON_SHARE * rival_cost + NEWTON_PASSES
        )
        return glide(self.objective, w, precondition, patience, arrived)

    def glide_from_origin(self, rival_cost: float) -> Floats:
        objective = self.objective
        diagonal = objective.first_curvature * objective.columns**2 + objective.ridge
        return self.glide(objective.origin, newton_steps.diagonal_preconditioner(self.design, diagonal), rival_cost)
