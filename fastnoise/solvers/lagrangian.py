"""The augmented Lagrangian method, for any kinks of the loss and of ‖w‖₁.

Each round minimises the risk with parabolas in place of its corners. Multipliers then shift the parabolas, until those
have no effect. See Li, Sun and Toh, "A highly efficient semismooth Newton augmented Lagrangian method" (2018).
"""

from typing import NamedTuple

import numpy as np

from .._core.runtime.aliases import Floats
from .._core.simd.small_sums import dot
from .curvature import Hessian, smooth_hessian
from .design import Design
from .kinks import KinkedRows
from .newton import FIRST_DAMPING, Newton
from .objective import Objective
from .problem import ROUNDING

# A corner's curvature, over its stiffness: at first, its growth in each round, and at most.
LOSS_SHARPNESS, L1_SHARPNESS, SHARPENING, SHARPEST = 0.5, 0.01, 5.0, 1e7
# Entries on the corner of l1 are set to 0 at the end. That must not disturb the others, so their misses count more.
L1_MISS = 1e4
# The tolerance of the first round, and that of later ones over the last miss.
FIRST_ROUND, ROUND_SHARE = 1e-3, 1e-4
# With less damping as a round starts, rounding would lend dependent columns a curvature, and w would drift along them.
ROUND_DAMPING = 1e-4
# From a guess, the parabolas start as narrow as its miss, up to this sharpness.
SHARPEST_START = 1e4


class Start(NamedTuple):
    """A guess at w and at the slopes of a kinked loss, by which no margin is off by more than `miss` units."""

    w: Floats
    slopes: Floats
    miss: float


class Corners:
    """Terms max(low * s, high * s), each with a parabola in place of its corner."""

    def __init__(self, low: Floats, high: Floats, stiffness: Floats | float, sharpness: float) -> None:
        self.low, self.high, self.stiffness, self.sharpness = low, high, stiffness, sharpness
        self.multipliers: Floats = np.minimum(np.maximum(low, 0.0), high)

    def slopes(self, s: Floats) -> Floats:
        slopes: Floats = np.clip(self.multipliers + self.sharpness * self.stiffness * s, self.low, self.high)
        return slopes

    def value(self, s: Floats) -> float:
        slopes = self.slopes(s)
        return float(np.sum(slopes * s - (slopes - self.multipliers) ** 2 / (2 * self.sharpness * self.stiffness)))

    def curvatures(self, s: Floats) -> Floats:
        slopes = self.slopes(s)
        return np.where((self.low < slopes) & (slopes < self.high), self.sharpness * self.stiffness, 0.0)

    def advance(self, s: Floats) -> Floats:
        """Update the multipliers. Returns how far from its corner each term is that should be on it."""
        slopes = self.slopes(s)
        misses: Floats = np.abs(slopes - self.multipliers) / (self.sharpness * self.stiffness)
        self.multipliers, self.sharpness = slopes, min(self.sharpness * SHARPENING, SHARPEST)
        return misses


class Lagrangian(Objective):
    def __init__(self, design: Design) -> None:
        self.kinked = self.l1_corners = None
        super().__init__(design)
        if self.loss.jump:
            self.kinked = rows = KinkedRows(design)
            self.corners = Corners(rows.low, rows.high, self.loss.jump / rows.unit, LOSS_SHARPNESS)
            self.slope, self.scale = self.loss.jump, self.loss.jump * rows.unit
        self.margin_unit = self.scale / self.slope
        if self.risk.l1:
            limits = self.risk.l1 * design.penalised
            stiffness = np.where(self.lengths > 0, self.lengths**2, 1) * self.slope / self.margin_unit
            self.l1_corners = Corners(-limits, limits, stiffness, L1_SHARPNESS)
        self._known = None

    def loss_gradient(self, w: Floats) -> Floats:
        if not self.kinked:
            return super().loss_gradient(w)
        slopes = self.corners.slopes(self.kinked.excesses(w)) * self.kinked.weights
        return self.design.combination(lambda rows: slopes[rows.start : rows.stop])

    def l1_penalty(self, w: Floats) -> float:
        return self.l1_corners.value(w) if self.l1_corners else 0.0

    def penalty_gradient(self, w: Floats) -> Floats:
        return self.ridge * w + (self.l1_corners.slopes(w) if self.l1_corners else 0.0)

    def curvatures(self, w: Floats, rows: range) -> Floats:
        if not self.kinked:
            return super().curvatures(w, rows)
        return (self.corners.curvatures(self.kinked.excesses(w)) * self.kinked.weights)[None, rows.start : rows.stop]

    def hessian(self, w: Floats, damping: float) -> Hessian:
        hessian = super().hessian(w, damping)
        if corners := self.l1_corners:
            # Damping adds the parabola that touches l1 |w| at ±w, where that is not too steep.
            touching = self.design.penalised / (np.abs(w) / self.risk.l1 + 1 / corners.stiffness)
            hessian.ridge = self.ridge + corners.curvatures(w) + damping * touching
        return hessian

    def advance(self, w: Floats) -> float:
        """Move the multipliers. Returns how far that shows the margins to be off, unless it is only rounding."""
        miss, self._known = 0.0, None
        if self.kinked:
            miss = self.corners.advance(self.kinked.excesses(w))[self.kinked.weights > 0].max()
        if corners := self.l1_corners:
            miss = max(miss, L1_MISS * (corners.advance(w) * self.lengths).max())
            # The multipliers converge quickly only if the corners are stiffer than the risk around them.
            corners.stiffness = np.maximum(corners.stiffness, smooth_hessian(self.design, w).diagonal())
        return miss / self.margin_unit if miss > ROUNDING * dot(np.abs(w), self.lengths) else 0.0


def augmented_lagrangian(objective: Objective, tol: float, max_iter: int, start: Start | None = None) -> Floats:
    lagrangian, round_tol = Lagrangian(objective.design), max(tol, FIRST_ROUND)
    descent = Newton(lagrangian, max_iter)
    descent.damping = FIRST_DAMPING
    if start:
        descent.w, descent.damping, lagrangian.corners.multipliers = start.w, ROUND_DAMPING, start.slopes
        lagrangian.corners.sharpness = min(1 / start.miss, SHARPEST_START)
    while True:
        descent.descend(round_tol)
        zeros = lagrangian.l1_corners.curvatures(descent.w) > 0 if lagrangian.l1_corners else False
        miss = lagrangian.advance(descent.w)
        if max(round_tol, miss) <= tol:
            return np.where(zeros, 0.0, descent.w)
        round_tol, descent.damping = max(tol, min(round_tol, miss * ROUND_SHARE)), max(descent.damping, ROUND_DAMPING)
