"""The minimiser of a linear risk, to near rounding.

Newton's method does not mind unscaled columns. Kinks, of the hinge and of ‖w‖₁, are rounded off by the method of
multipliers: each round minimises a smooth risk, and the multipliers then move until the rounding has no effect.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import numpy as np

from .._core import passes
from .._core.aliases import Floats
from .._core.model import Model
from .curvature import DIRECT_SIZE, EPSILON, Design, Hessian, loss_curvatures
from .separation import encoded_targets, intercept_escapes, is_separable

if TYPE_CHECKING:
    from .linear import LinearRisk

SHARPENING, SHARPEST = 5.0, 1e7
# The most that one step may promise to gain, in units of the risk.
REACH = 1e3
# Forming and factoring a Hessian costs about one product with it for every 6 weights, and seldom over 50.
WEIGHTS_PER_PRODUCT, FEWEST_PRODUCTS, MOST_PRODUCTS = 6, 16, 50


class ConvergenceError(ValueError, RuntimeError):
    """`minimize` found no minimiser: there is none, or the iterations ran out."""


class Kinks:
    """Terms max(low * s, high * s), each with a parabola in place of its corner that a multiplier shifts."""

    def __init__(self, low: Floats | float, high: Floats | float, stiffness: Floats, sharpness: float) -> None:
        self.low, self.high, self.stiffness, self.sharpness = low, high, stiffness, sharpness
        self.multipliers = np.zeros_like(stiffness)

    def slopes(self, s: Floats) -> Floats:
        slopes: Floats = np.clip(self.multipliers + self.sharpness * self.stiffness * s, self.low, self.high)
        return slopes

    def curvatures(self, s: Floats) -> Floats:
        slopes = self.slopes(s)
        curvatures: Floats = self.sharpness * self.stiffness * ((self.low < slopes) & (slopes < self.high))
        return curvatures

    def advance(self, s: Floats) -> Floats:
        """Update the multipliers. Returns how far from its corner each term is that should be on it."""
        slopes = self.slopes(s)
        misses: Floats = np.abs(slopes - self.multipliers) / (self.sharpness * self.stiffness)
        self.multipliers, self.sharpness = slopes, min(self.sharpness * SHARPENING, SHARPEST)
        return misses


class SmoothLoss:
    """The mean loss, as the core computes it."""

    def __init__(self, design: Design) -> None:
        self.design, model, targets = design, design.risk._model, design.risk._targets
        encoded = targets.encoded if targets else None
        self.model = Model(model.rows, model.loss, encoded, design.risk.sample_weight, model.intercept)

    def gradient(self, w: Floats) -> Floats:
        gradient = passes.gradient(self.model, w, None, None, None)
        return np.full_like(w, np.nan) if gradient is None else gradient

    def curvatures(self, w: Floats, rows: range) -> Floats:
        return loss_curvatures(self.design, w, rows)

    def advance(self, w: Floats) -> float:
        return 0.0


class HingeLoss(SmoothLoss):
    """The mean hinge loss, with its kinks rounded off."""

    def __init__(self, design: Design) -> None:
        self.design, self.rows = design, range(design.n)
        self.signs, self.weights = encoded_targets(design), design.weights(self.rows)
        self.kinks = Kinks(0.0, 1.0, np.ones(design.n), 0.5)

    def _shortfalls(self, w: Floats) -> Floats:
        return 1 - self.signs * self.design.margins(w, self.rows)[:, 0]

    def gradient(self, w: Floats) -> Floats:
        slopes = self.kinks.slopes(self._shortfalls(w))
        return -self.design.combination((slopes * self.signs * self.weights)[:, None], self.rows)

    def curvatures(self, w: Floats, rows: range) -> Floats:
        return (self.kinks.curvatures(self._shortfalls(w)) * self.weights)[rows.start : rows.stop, None]

    def advance(self, w: Floats) -> float:
        return float(self.kinks.advance(self._shortfalls(w))[self.weights > 0].max())


def _accuracy(remaining: float) -> float:
    """How well a Newton step is worth solving for, after one of this relative size."""
    return min(0.1, max(math.sqrt(remaining), 1e-3))


class Solver:
    def __init__(self, risk: LinearRisk, tol: float, max_iter: int) -> None:
        self.risk, self.tol, self.max_iter, self.iterations = risk, tol, max_iter, 0
        self.design = design = Design(risk)
        self.loss = (HingeLoss if risk._spec.jump else SmoothLoss)(design)
        self.w = np.zeros(risk._model.size)
        self.ridge = 2 * risk.l2 * design.penalised
        self.may_escape = risk._spec.escape is not None and not risk._penalised
        self.has_flat_stretches = risk._spec.escape is None and not risk._spec.affine
        self.damping = 1e-2 if self.has_flat_stretches or risk.l1 else 0.0
        # The units of the problem: of the risk, of a row's slope, and of each column.
        self.scale = abs(risk.value(self.w))
        self.slope = math.sqrt(sum(np.sum(risk.derivatives(self.w, rows) ** 2) for rows in design.blocks()) / risk.n)
        squares = sum(design.squares(design.weights(rows)[:, None], rows) for rows in design.blocks())
        self.columns = np.tile(np.sqrt(squares), design.classes)
        if not np.isfinite(self.columns).all():
            raise ValueError("the squares of X overflow float64; rescale it")
        if not risk._penalised and self.loss.gradient(self.w)[self.columns < 1e-140].any():
            raise ValueError("the squares of a column of X underflow float64; rescale it")
        self.last_hessian: Hessian | None = None
        self.lasso = None
        if risk.l1:
            stiffness = np.where(self.columns > 0, self.columns**2, 1) * self.slope**2 / self.scale
            self.lasso = Kinks(-risk.l1 * design.penalised, risk.l1 * design.penalised, stiffness, 0.01)

    def gradient(self, w: Floats) -> Floats:
        gradient = self.loss.gradient(w) + self.ridge * w
        return gradient + self.lasso.slopes(w) if self.lasso else gradient

    def hessian(self) -> Hessian:
        """Where the risk is flat, damping supplies some curvature."""
        w, ridge = self.w, self.ridge
        if self.lasso:
            # The parabola that touches l1 |w| at ±w, where that is not too steep.
            touching = self.lasso.high / (np.abs(w) + self.risk.l1 / self.lasso.stiffness)
            ridge = ridge + self.lasso.curvatures(w) + self.damping * touching

        def curvatures(rows: range) -> Floats:
            found = self.loss.curvatures(w, rows)
            if self.has_flat_stretches:
                found += self.damping * self.slope**2 / self.scale * self.design.weights(rows)[:, None]
            return found

        # A quadratic loss curves alike everywhere, so its products of columns are formed once.
        if self.last_hessian is None or not self.risk._spec.affine:
            self.last_hessian = Hessian(self.design, curvatures, ridge)
        self.last_hessian.ridge = ridge
        return self.last_hessian

    def step_length(self, step: Floats, descent: float) -> float:
        """1, or about where the risk is least along the step. Slopes stay accurate after values have stalled."""
        from scipy.optimize import brentq

        def slope(length: float) -> float:
            found = float(self.gradient(self.w + length * step) @ step) / descent if length else -1.0
            # Bounded, since exp may overflow; and zero once it is small enough.
            return 0.0 if -0.1 < found < 1e-3 else found if found < 10 else 10.0

        # Where curvature is all but absent, the step leads so far out that its slopes would be mere rounding.
        top = 1.0
        if descent > REACH * self.scale:
            top = min(top, REACH * (self.scale + abs(self.risk.value(self.w))) / descent)
        if slope(top) <= 0:
            return top
        return float(brentq(slope, 0, top, xtol=1e-300, rtol=1e-6, maxiter=200, disp=False))

    def largest_move(self, step: Floats) -> float:
        """The most that the step changes a margin, or the gap between two margins of a row."""
        design, largest = self.design, 0.0
        for rows in design.blocks(design.classes):
            moves = design.margins(step, rows)[design.weights(rows) > 0]
            largest = max(largest, (np.ptp(moves, axis=1) if design.classes > 1 else np.abs(moves)).max(initial=0))
        return largest

    def margin_rounding(self) -> float:
        return EPSILON * float(np.abs(self.w) @ self.columns)

    def is_rounding(self, gradient: Floats, hessian: Hessian) -> bool:
        """Whether rounding the margins and the sums explains all of the gradient."""
        design, curvature = self.design, np.sqrt(hessian.diagonal())
        squares = sum(
            design.squares(self.risk.derivatives(self.w, rows).reshape(len(rows), -1) ** 2, rows)
            for rows in design.blocks(design.classes)
        )
        noise = curvature * (np.abs(self.w) @ curvature) + np.sqrt(squares)
        return bool((np.abs(gradient) <= 16 * EPSILON * noise).all())

    def refuse_separable(self, step: Floats) -> None:
        separable = self.may_escape and is_separable(self.design, [self.w, step])
        if separable is not False:
            raise ConvergenceError(
                f"the risk {'has' if separable else 'seems to have'} no minimiser: it keeps falling as w grows, "
                "because some direction separates all or part of the rows; add a penalty, such as l2=1e-6"
            )
        self.may_escape = False

    def approach(self) -> bool:
        """Steps by conjugate gradients, while they are cheaper than direct ones. Returns whether they proved enough."""
        size, affine = len(self.w), self.risk._spec.affine
        budget = min(size // WEIGHTS_PER_PRODUCT, MOST_PRODUCTS) if size <= DIRECT_SIZE else 0
        # One direct step settles a tall quadratic risk, and a faint penalty leaves the Hessian badly conditioned.
        if self.damping or (affine and self.design.n > size) or self.risk.l2 < 1e-10 * self.columns.max() ** 2:
            return False
        accuracy, best, going = 1e-12 if affine else 0.1, math.inf, budget >= FEWEST_PRODUCTS
        while going and self.iterations < self.max_iter // 2:
            self.iterations += 1
            gradient = self.gradient(self.w)
            step, solved = self.hessian().iterate(-gradient, accuracy, budget)
            descent = -float(gradient @ step)
            if not 0 < descent < math.inf:
                return False
            self.w = self.w + self.step_length(step, descent) * step
            remaining = math.sqrt(descent / self.scale)
            going, best, accuracy = solved and self.tol < remaining < best, remaining, _accuracy(remaining)
        # The penalty's curvature alone bounds what is left to gain, unless there is an intercept.
        proved = best <= self.tol and self.ridge.all()
        return bool(proved and np.sum(self.gradient(self.w) ** 2 / self.ridge) <= self.tol**2 * self.scale)

    def descend(self, tol: float) -> None:
        """Newton's method, until a step promises to lower the risk by less than tol² of its scale."""
        best, stalls, rank = math.inf, 0, 0
        while self.iterations < self.max_iter:
            self.iterations += 1
            gradient, hessian = self.gradient(self.w), self.hessian()
            accuracy = 1e-8 if self.may_escape and best < 1e-4 else _accuracy(best)
            if best == math.inf and self.risk._spec.affine and not self.lasso:
                # The Hessian will not change, and restarts would only slow conjugate gradients down.
                accuracy = 1e-12
            step = -hessian.solve(gradient, accuracy)
            descent = -float(gradient @ step)
            if not math.isfinite(descent):
                raise ValueError("the risk's curvature overflows float64; rescale X or y")
            remaining = math.sqrt(abs(descent) / self.scale)
            stalls, best = (0, remaining) if remaining < best / 2 else (stalls + 1, best)
            stuck = stalls >= 3 and self.is_rounding(gradient, hessian)
            done = remaining <= tol and self.damping <= 1e-6
            if hessian.ignored > max(tol, remaining) * math.sqrt(self.scale) and not self.is_rounding(
                gradient, hessian
            ):
                # The risk slopes along a direction without curvature, which only damping lets a step follow.
                done, self.damping = False, self.damping and max(self.damping, 1e-6)
            if self.risk._spec.escape and (done or stuck or remaining < 1e-5):
                # On an exponential tail, a step that gains nothing can still be long. If it moves no margin by 1,
                # it proves that a minimiser exists, provided that no direction has lost all its curvature.
                move = self.largest_move(step)
                if move > (1e-3 if stuck else 0.5) or hessian.rank < rank:
                    self.refuse_separable(step)
                done = done and move <= min(math.sqrt(tol), 0.5)
            if stuck or not gradient.any():
                return
            length = self.step_length(step, descent) if descent > 0 else 0.0
            self.w, rank = self.w + length * step, max(rank, hessian.rank)
            if done:
                return
            if self.damping:
                self.damping = min(max(self.damping * (0.03 if length > 0.5 else 1 if length > 0.1 else 5), 1e-24), 1)
        raise ConvergenceError(
            f"minimize did not converge within max_iter={self.max_iter} steps; raise max_iter or tol, or add to l2"
        )

    def run(self) -> Floats:
        tol = self.tol if not (self.lasso or self.risk._spec.jump) else max(self.tol, 1e-3)
        while True:
            self.descend(tol)
            on_corner = self.lasso.curvatures(self.w) > 0 if self.lasso else np.zeros(len(self.w), bool)
            miss = self.loss.advance(self.w)
            if self.lasso:
                # These entries will be set to 0 after the last step, which must not disturb the others.
                miss = max(miss, 1e4 * (self.lasso.advance(self.w) * self.columns).max() * self.slope / self.scale)
                # The multipliers converge quickly only if the corners are stiffer than the risk around them.
                smooth = Hessian(self.design, functools.partial(loss_curvatures, self.design, self.w), self.ridge)
                self.lasso.stiffness = np.maximum(self.lasso.stiffness, smooth.diagonal())
            if tol <= self.tol and miss <= max(self.tol, 16 * self.margin_rounding() * self.slope / self.scale):
                return np.where(on_corner, 0.0, self.w)
            tol = max(self.tol, min(tol, miss * 1e-4))
            # The corners have moved, so steps are long again. With next to no damping, rounding would lend
            # dependent columns a curvature, and w would drift along them.
            self.damping = max(self.damping, 1e-4)


def minimize(risk: LinearRisk, tol: float, max_iter: int) -> Floats:
    zero = np.zeros(risk.w_shape)
    # The perceptron's risk is 0 at w = 0, and never negative. The gradient also shows up faults in X.
    if (not risk.gradient(zero).any()) or risk.value(zero) == 0:
        return zero
    with np.errstate(over="ignore", invalid="ignore"):
        solver = Solver(risk, tol, max_iter)
        if risk.intercept and risk._spec.escape and intercept_escapes(solver.design):
            raise ConvergenceError(
                "the risk has no minimiser: it keeps falling as the intercept grows, because a class has no rows "
                "of positive weight, or every count is 0"
            )
        w = (solver.w if solver.approach() else solver.run()).reshape(risk.w_shape)
    if risk.value(w) > risk.value(zero) + 1e-6 * solver.scale:
        raise ConvergenceError("minimize lost its way on a risk that is nearly flat in some direction; add to l2")
    if w.ndim == 2:
        # Adding one vector to every class's changes no loss.
        free = slice(solver.design.span - risk.intercept if risk._penalised else 0, None)
        w[:, free] -= w[:, free].mean(axis=0)
    return w
