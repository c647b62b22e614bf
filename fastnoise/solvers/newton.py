"""Newton's method on a linear risk: its damping, and the verdict that it has arrived or never will."""

import math

import numpy as np

from .._core.runtime.aliases import Floats
from .._core.simd.small_sums import dot
from . import newton_steps
from .objective import Objective
from .separation import is_separable
from .shortcuts import Shortcuts

# Damping, in units of the risk's curvature: at first, after the kinks have moved, where it may end, and at least.
FIRST_DAMPING, RENEWED_DAMPING, LAST_DAMPING, LEAST_DAMPING = 1e-2, 1e-4, 1e-6, 1e-24
# Steps that fail to halve, before rounding is suspected.
STALLS = 3
# Below this size a step has stopped gaining, so it matters whether it still moves margins.
SETTLED = 1e-5
# Moves of a margin that hint at an escape: for any step, and for one that is mere rounding.
LONG_MOVE, LONG_STUCK_MOVE = 0.5, 1e-3
# Relative residuals of conjugate gradients: the range for common steps, for one that must show an escape although
# that has next to no slope, and for a quadratic, where restarts would only slow them down.
ROUGHEST, FINEST, REVEALING, FINAL = 0.1, 1e-3, 1e-8, 1e-12


class ConvergenceError(ValueError, RuntimeError):
    """`minimize` found no minimiser: there is none, or the iterations ran out."""


def next_damping(damping: float, length: float) -> float:
    """Much less after a step that could be taken nearly whole, and more after a short one."""
    return damping and min(max(damping * (0.03 if length > 0.5 else 1 if length > 0.1 else 5), LEAST_DAMPING), 1)


class Newton:
    """The size of a step is the root of what it promises to gain, in units of the risk."""

    def __init__(self, objective: Objective, tol: float, max_iter: int) -> None:
        self.objective, self.design, self.risk = objective, objective.design, objective.risk
        self.tol, self.max_iter, self.iterations = tol, max_iter, 0
        self.shortcuts = Shortcuts(objective, tol)
        self.w, self.is_proved = objective.origin, False
        self.may_escape = self.risk.loss_function.recession_cone is not None and not self.risk._penalised
        self.damping = FIRST_DAMPING if objective.has_flat_stretches or self.risk.l1 else 0.0

    def renew_damping(self) -> None:
        """With next to none, rounding would lend dependent columns a curvature, and w would drift along them."""
        self.damping = max(self.damping, RENEWED_DAMPING)

    def prove(self) -> bool:
        """Whether the penalty shows that w has arrived."""
        if not self.is_proved and (w := self.shortcuts.proved(self.w)) is not None:
            self.w, self.is_proved = w, True
        return self.is_proved

    def _count_step(self) -> None:
        if self.iterations >= self.max_iter:
            raise ConvergenceError(
                f"minimize did not converge within max_iter={self.max_iter} steps; raise max_iter or tol, or add to l2"
            )
        self.iterations += 1

    def _accuracy(self, least_size: float) -> float:
        """How well the next step is worth solving for."""
        wanted = max(math.sqrt(least_size), FINEST)
        if least_size == math.inf and self.risk.loss_function.is_quadratic and not self.risk.l1:
            wanted = FINAL
        elif self.may_escape and least_size < 10 * SETTLED:
            wanted = REVEALING
        return min(max(wanted, self.shortcuts.sufficient_accuracy(self.w)), ROUGHEST)

    def _largest_move(self, step: Floats) -> float:
        """The most that the step changes a margin, or the gap between two margins of a row."""
        design, largest = self.design, 0.0
        for rows in design.blocks():
            moves = design.margins(step, rows)
            sizes = np.ptp(moves, axis=0) if design.classes > 1 else np.abs(moves[0])
            largest = max(largest, sizes[design.weights(rows) > 0].max(initial=0))
        return largest

    def _has_settled(self, step: Floats, tol: float, stuck: bool, lost_rank: bool) -> bool:
        """On an exponential tail, a step that gains nothing can still be long. Raises if w escapes.

        A step that moves no margin by 1 proves that a minimiser exists, unless a direction has lost all curvature.
        """
        move = self._largest_move(step)
        if self.may_escape and (move > (LONG_STUCK_MOVE if stuck else LONG_MOVE) or lost_rank):
            if (separable := is_separable(self.design, [self.w, step])) is not False:
                raise ConvergenceError(
                    f"the risk {'has' if separable else 'seems to have'} no minimiser: it keeps falling as w grows, "
                    "because some direction separates all or part of the rows; add a penalty, such as l2=1e-6"
                )
            self.may_escape = False
        return move <= min(math.sqrt(tol), LONG_MOVE)

    def descend(self, tol: float) -> None:
        """Take steps until one has a size below `tol`, or is only rounding."""
        objective, least_size, stalls, rank = self.objective, math.inf, 0, 0
        solution: newton_steps.Solution | None = None
        while not self.prove():
            self._count_step()
            gradient, hessian = objective.gradient(self.w), objective.hessian(self.w, self.damping)
            if solution and solution.inverse and self.risk.loss_function.is_quadratic and not self.risk.l1:
                solution = solution._replace(x=solution.inverse(-gradient))
            else:
                solution = newton_steps.solve(hessian, -gradient, self._accuracy(least_size))
            step, descent = solution.x, -dot(gradient, solution.x)
            if not math.isfinite(descent):
                raise ValueError(newton_steps.OVERFLOW)
            size = math.sqrt(abs(descent) / objective.scale)
            stalls, least_size = (0, size) if size < least_size / 2 else (stalls + 1, least_size)
            stuck = stalls >= STALLS and objective.is_rounding(self.w, hessian)
            done = size <= tol and self.damping <= LAST_DAMPING
            ignored = solution.ignored / math.sqrt(objective.scale)
            if ignored > max(tol, size) and not objective.is_rounding(self.w, hessian):
                # The risk slopes along a direction without curvature, which only damping lets a step follow.
                done, self.damping = False, self.damping and max(self.damping, LAST_DAMPING)
            if self.may_escape and not rank and self.w.any() and solution.rank < np.count_nonzero(objective.columns):
                # Only the rank at 0 can tell dependent columns from a direction that has lost its curvature.
                self.w, least_size = objective.origin, math.inf
                continue
            if self.risk.loss_function.recession_cone and (done or stuck or (self.may_escape and size < SETTLED)):
                done &= self._has_settled(step, tol, stuck, solution.rank < rank)
            if stuck or not gradient.any():
                return
            if done:
                # Without damping, the Hessian holds along all of a last step, whose slopes would be mere rounding.
                self.w = objective.search(self.w, step, descent)[1] if self.damping else self.w + step
                return
            length, self.w = objective.search(self.w, step, descent)
            self.damping, rank = next_damping(self.damping, length), max(rank, solution.rank)
            # A damped Hessian is too rough a model to serve again.
            if self.shortcuts.pay and solution.inverse and not self.damping:
                self.w = self.shortcuts.glide(self.w, solution.inverse, self.shortcuts.step_cost)
