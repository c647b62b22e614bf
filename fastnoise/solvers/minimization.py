"""The minimiser of a linear risk: which route leads there.

Newton's method does not mind unscaled columns, and is what a smooth risk ends in unless the penalty proves it needless.
Kinks are met exactly, by `lasso` and `hinge`. What those cannot solve has its kinks rounded off, in rounds.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from .._core.runtime.aliases import Floats
from .._core.simd.small_sums import dot
from . import newton_steps
from .design import Design
from .hinge import hinge_minimiser
from .lasso import ProximalNewton, WorkingSet
from .narrowing import Narrowed, RowSpace, copied_columns, row_space_cost, without_empty_columns
from .newton import ConvergenceError, Newton
from .objective import Objective
from .separation import intercept_escapes

if TYPE_CHECKING:
    from ..risks.linear import LinearRisk

__all__ = ["ConvergenceError", "minimize"]

# If the change to the rows' span costs more passes than this, L-BFGS has a try first.
DEAR_NARROWING = 25
# The tolerance of the first round on kinks, and that of later ones over the last miss.
FIRST_ROUND, ROUND_SHARE = 1e-3, 1e-4
# Under l1, the tolerance while the working set is still changing, and the passes of a step that needs no such set.
SCOUTING, CHEAP_STEP = 0.1, 12
# A result that is worse than w = 0 by more than this share is not due to rounding.
LOST = 1e-6


def _in_rounds(newton: Newton) -> None:
    """Descend with the kinks rounded off and then move their multipliers, until neither changes anything."""
    tol = max(newton.tol, FIRST_ROUND)
    while True:
        newton.descend(tol)
        on_corners = newton.objective.on_corners(newton.w)
        miss = newton.objective.advance(newton.w)
        if max(tol, miss) <= newton.tol:
            newton.w = np.where(on_corners, 0.0, newton.w)
            return
        tol = max(newton.tol, min(tol, miss * ROUND_SHARE))
        newton.renew_damping()


class _Lasso:
    """A descent on a smooth loss with l1: by proximal steps from w, and in rounds once those have failed."""

    def __init__(self, objective: Objective, w: Floats, outer: Newton, is_proximal: bool) -> None:
        self.proximal = ProximalNewton(objective, w, outer.tol, outer.max_iter)
        self.objective, self.is_proximal = objective, is_proximal

    def minimiser(self, tol: float) -> Floats:
        self.is_proximal = self.is_proximal and self.proximal.arrives(tol)
        if self.is_proximal:
            return self.proximal.w
        newton = Newton(self.objective, tol, self.proximal.max_iter)
        _in_rounds(newton)
        return newton.w


def _by_working_sets(newton: Newton) -> None:
    """Minimise on changing sets of columns until l1 holds all others at 0, or on all if a set is not worth a copy."""
    objective, tol, is_proximal = newton.objective, max(newton.tol, SCOUTING), True
    columns = WorkingSet(objective)
    while newton.shortcuts.step_cost > CHEAP_STEP and (narrowed := copied_columns(newton.risk, columns.chosen)):
        inner = _Lasso(Objective(Design(narrowed.risk)), narrowed.narrowed(newton.w), newton, is_proximal)
        newton.w = narrowed.widened(inner.minimiser(tol))
        while not columns.renew(newton.w, may_drop=tol > newton.tol and inner.is_proximal):
            if tol == newton.tol:
                return
            tol = newton.tol
            newton.w = narrowed.widened(inner.minimiser(tol))
        is_proximal = inner.is_proximal
    newton.w = _Lasso(objective, newton.w, newton, is_proximal).minimiser(newton.tol)


def _take_minimiser(newton: Newton, narrowed: Narrowed) -> Newton:
    """Move to the minimiser of a narrower risk, and return the descent that found it."""
    inner = _descended(Objective(Design(narrowed.risk)), newton.tol, newton.max_iter)
    newton.w, newton.iterations = narrowed.widened(inner.w), inner.iterations
    return inner


def _through_row_space(newton: Newton, cost: float) -> None:
    if cost >= DEAR_NARROWING:
        newton.w = newton.shortcuts.glide_from_origin(cost)
    if newton.prove() or (space := RowSpace.of(newton.risk)) is None:
        return
    inner = _take_minimiser(newton, space)
    if not newton.prove():
        # One step on X itself mends the rounding of X X'.
        gradient = newton.objective.gradient(newton.w)
        step = space.solve(inner.objective.hessian(inner.w, inner.damping), -gradient)
        newton.w = newton.objective.search(newton.w, step, -dot(gradient, step))[1]


def _descended(objective: Objective, tol: float, max_iter: int) -> Newton:
    newton, design = Newton(objective, tol, max_iter), objective.design
    if used := without_empty_columns(objective.risk, objective.columns):
        newton.is_proved = _take_minimiser(newton, used).is_proved
    elif objective.risk.loss_function.jump:
        if (w := hinge_minimiser(newton)) is None:
            _in_rounds(newton)
        else:
            newton.w = w
    elif objective.risk.l1:
        _by_working_sets(newton)
    else:
        if newton.shortcuts.can_prove and (cost := row_space_cost(design)):
            _through_row_space(newton, cost)
        # On a quadratic, the conjugate gradients of one Newton step beat L-BFGS.
        elif newton.shortcuts.pay and not (
            objective.risk.loss_function.is_quadratic and design.n_params > newton_steps.DIRECT_SIZE
        ):
            newton.w = newton.shortcuts.glide_from_origin(newton.shortcuts.step_cost)
        newton.descend(tol)
    return newton


@np.errstate(over="ignore", invalid="ignore")
def minimize(risk: LinearRisk, tol: float, max_iter: int) -> Floats:
    objective = Objective(Design(risk))
    # The perceptron's risk is 0 at w = 0, and never negative.
    if np.isfinite(objective.first_gradient).all() and not (objective.scale and objective.first_gradient.any()):
        return np.zeros(risk.w_shape)
    objective.require_range()
    if risk.intercept and risk.loss_function.recession_cone and intercept_escapes(objective.design):
        raise ConvergenceError(
            "the risk has no minimiser: it keeps falling as the intercept grows, because a class has no rows "
            "of positive weight, or every count is 0"
        )
    newton = _descended(objective, tol, max_iter)
    w = newton.w.reshape(risk.w_shape)
    if not newton.is_proved and risk.value(w) > (1 + LOST) * objective.scale:
        raise ConvergenceError("minimize lost its way on a risk that is nearly flat in some direction; add to l2")
    if w.ndim == 2:
        # Adding one vector to every class's changes no loss.
        free = slice(objective.design.n_coef - risk.intercept if risk._penalised else 0, None)
        w[:, free] -= w[:, free].mean(axis=0)
    return w
