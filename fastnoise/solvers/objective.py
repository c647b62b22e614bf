"""A linear risk as the smooth function that `minimize` descends.

Kinks, of the hinge and of ‖w‖₁, are rounded off by the method of multipliers: each round minimises a smooth
function, and the multipliers then move until the rounding has no effect.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from .._core.passes import products
from .._core.runtime.aliases import Array, Floats
from .._core.simd.small_sums import dot
from .curvature import Hessian, loss_curvatures, smooth_hessian
from .design import Design
from .rounding import EPSILON, ROUNDINGS

# A corner's curvature, over its stiffness: at first, its growth in each round, and at most.
HINGE_SHARPNESS, LASSO_SHARPNESS, SHARPENING, SHARPEST = 0.5, 0.01, 5.0, 1e7
# Entries on the corner of l1 are set to 0 after the last step. That must not disturb the others, so their misses
# count this many times.
LASSO_MISS = 1e4
# The most that one step may promise to gain, in units of the risk.
REACH = 1e3
# A line search ends where the slope is between these shares of the first. One that may have overflowed is capped.
UNDERSHOOT, OVERSHOOT, STEEPEST = 0.1, 1e-3, 10.0
# Columns shorter than this have squares near the underflow.
SHORTEST_COLUMN = 1e-140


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
        self.design = design

    def gradient(self, w: Floats) -> Floats:
        return products.LossGradient(self.design.model, None, w).sums() / self.design.n

    def curvatures(self, w: Floats, rows: range) -> Floats:
        return loss_curvatures(self.design, w, rows)

    def advance(self, w: Floats) -> float:
        return 0.0


class HingeLoss(SmoothLoss):
    """The mean hinge loss, with its kinks rounded off."""

    def __init__(self, design: Design) -> None:
        self.design, self.rows = design, range(design.n)
        self.signs, self.weights = design.targets(), design.weights(self.rows)
        self.kinks = Kinks(0.0, 1.0, np.ones(design.n), HINGE_SHARPNESS)

    def _shortfalls(self, w: Floats) -> Floats:
        shortfalls: Floats = 1 - self.signs * self.design.margins(w, self.rows)[0]
        return shortfalls

    def gradient(self, w: Floats) -> Floats:
        slopes = self.kinks.slopes(self._shortfalls(w)) * self.signs * self.weights
        return -self.design.combination(lambda rows: slopes[rows.start : rows.stop])

    def curvatures(self, w: Floats, rows: range) -> Floats:
        return (self.kinks.curvatures(self._shortfalls(w)) * self.weights)[None, rows.start : rows.stop]

    def advance(self, w: Floats) -> float:
        return float(self.kinks.advance(self._shortfalls(w))[self.weights > 0].max())


def _root(slope: Callable[[float], float], high: float) -> float:
    """Where a function that rises from -1 at 0 reaches 0, before `high`."""
    # Interpolating once nearly always does, which spares loading SciPy's optimisers.
    guess = high / (1 + slope(high))
    if slope(guess) == 0:
        return guess
    from scipy.optimize import brentq

    bracket = (0.0, guess) if slope(guess) > 0 else (guess, high)
    return float(brentq(slope, *bracket, xtol=1e-300, rtol=1e-6, maxiter=200, disp=False))


class Objective:
    """One pass at w = 0 gives the units of the problem: `scale` of the risk, `slope` of a row, and `columns`."""

    def __init__(self, design: Design) -> None:
        self.design, self.risk, n = design, design.risk, design.n
        risk, spec = self.risk, self.risk.loss_function
        gradient, squares, value, slopes, curvature = products.Survey(design.model).findings()
        self.first_gradient, self.columns = gradient / n, design.for_each_class(np.sqrt(squares / n))
        self.scale, self.slope, self.first_curvature = value / n, math.sqrt(slopes / n), curvature / n
        self.ridge = 2 * risk.l2 * design.penalised
        self.has_kinks = bool(risk.l1 or spec.jump)
        self.has_flat_stretches = spec.recession_cone is None and not spec.is_quadratic
        self.origin = np.zeros(design.n_params)
        self._known = None if self.has_kinks else (self.origin, self.first_gradient)

    def require_range(self) -> None:
        """Refuse data whose products float64 cannot hold."""
        if not (np.isfinite(self.columns).all() and math.isfinite(self.scale)):
            # These name the row, if one is at fault.
            self.risk.gradient(self.origin), self.risk.value(self.origin)
            raise ValueError("the squares of X overflow float64; rescale it")
        if not self.risk._penalised and self.first_gradient[self.columns < SHORTEST_COLUMN].any():
            raise ValueError("the squares of a column of X underflow float64; rescale it")

    @cached_property
    def loss(self) -> SmoothLoss:
        return (HingeLoss if self.risk.loss_function.jump else SmoothLoss)(self.design)

    @cached_property
    def lasso(self) -> Kinks | None:
        if not self.risk.l1:
            return None
        limits = self.risk.l1 * self.design.penalised
        stiffness = np.where(self.columns > 0, self.columns**2, 1) * self.slope**2 / self.scale
        return Kinks(-limits, limits, stiffness, LASSO_SHARPNESS)

    def without_l1(self) -> Objective:
        """For a smooth loss, the part of the risk that needs no rounding off."""
        smooth = copy.copy(self)
        smooth.lasso, smooth._known = None, (self.origin, self.first_gradient)
        return smooth

    def gradient(self, w: Floats) -> Floats:
        """The last one is remembered, since a line search usually ends there. So no w may be changed in place."""
        if self._known is None or self._known[0] is not w:
            gradient = self.loss.gradient(w)
            gradient += self.ridge * w
            if self.lasso:
                gradient += self.lasso.slopes(w)
            self._known = w, gradient
        return self._known[1]

    @cached_property
    def _constant_hessian(self) -> Hessian:
        return smooth_hessian(self.design, self.origin)

    def hessian(self, w: Floats, damping: float) -> Hessian:
        """Where the risk is flat, damping supplies some curvature."""
        ridge = self.ridge
        if self.lasso:
            # The parabola that touches l1 |w| at ±w, where that is not too steep.
            touching = self.design.penalised / (np.abs(w) / self.risk.l1 + 1 / self.lasso.stiffness)
            ridge = ridge + self.lasso.curvatures(w) + damping * touching
        if self.risk.loss_function.is_quadratic:
            # A quadratic loss curves alike everywhere, so its products of columns are formed once.
            self._constant_hessian.ridge = ridge
            return self._constant_hessian

        def curvatures(rows: range) -> Floats:
            found = self.loss.curvatures(w, rows)
            if self.has_flat_stretches:
                found += damping * self.slope**2 / self.scale * self.design.weights(rows)
            return found

        return Hessian(self.design, curvatures, ridge)

    def search(
        self, w: Floats, step: Floats, descent: float, overshoot: float = OVERSHOOT, toll: float = 0.0
    ) -> tuple[float, Floats]:
        """A length of 1, or about that where the risk plus `toll * length` is least, and the point there.

        It goes by slopes, which stay accurate after values have stalled.
        """
        slopes, last = {0.0: -1.0}, (0.0, w)

        def slope(length: float) -> float:
            nonlocal last
            if length not in slopes:
                last = length, w + length * step
                found = (dot(self.gradient(last[1]), step) + toll) / descent
                slopes[length] = 0.0 if -UNDERSHOOT < found < overshoot else found if found < STEEPEST else STEEPEST
            return slopes[length]

        if descent <= 0:
            return last
        # Where curvature is all but absent, the step leads so far out that its slopes would be mere rounding.
        length = 1.0
        if descent > REACH * self.scale:
            length = min(length, REACH * (self.scale + abs(self.risk.value(w))) / descent)
        if slope(length) > 0:
            length = _root(slope, length)
        return last if length == last[0] else (length, w + length * step)

    def is_rounding(self, w: Floats, hessian: Hessian) -> bool:
        """Whether rounding the margins and the sums explains all of the gradient."""
        curvature = np.sqrt(hessian.diagonal())
        squares = self.design.column_squares(lambda rows: self.risk.derivatives(w, rows).T ** 2)
        noise = curvature * dot(np.abs(w), curvature) + np.sqrt(squares)
        return bool((np.abs(self.gradient(w)) <= ROUNDINGS * EPSILON * noise).all())

    def on_corners(self, w: Floats) -> Array:
        """Which entries l1 switches off."""
        return self.lasso.curvatures(w) > 0 if self.lasso else np.zeros(len(w), bool)

    def advance(self, w: Floats) -> float:
        """Move the multipliers. Returns how far that shows the margins to be off, unless it is only rounding."""
        miss, self._known = self.loss.advance(w), None
        if self.lasso:
            miss = max(miss, LASSO_MISS * (self.lasso.advance(w) * self.columns).max() * self.slope / self.scale)
            # The multipliers converge quickly only if the corners are stiffer than the risk around them.
            self.lasso.stiffness = np.maximum(self.lasso.stiffness, smooth_hessian(self.design, w).diagonal())
        rounding = ROUNDINGS * EPSILON * dot(np.abs(w), self.columns) * self.slope / self.scale
        return miss if miss > rounding else 0.0
