"""Bounds on a batch's noise, and the algebra that the schemes' bounds share."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .._core.runtime.aliases import Floats, Indices
from .._core.simd.small_sums import squared_norm
from ..gradients.lazy import Gradients
from ..gradients.statistics import moments
from ..gradients.weighted_rows import PerRow


class Premises(NamedTuple):
    """A risk's constants, as in `Constants`, and its gradients at the minimiser.

    `reweighted(shares)` gives delta_ms and delta2_ms for a mean that weights the rows by `shares`, whose mean is 1.
    """

    delta: float
    delta2: float
    delta_ms: float
    delta2_ms: float
    g: Gradients
    reweighted: Callable[[Floats], tuple[float, float]]

    @property
    def smooth(self) -> bool:
        return self.delta2_ms == 0

    @property
    def kind(self) -> str:
        """How the names of the bounds begin."""
        return "smooth" if self.smooth else "nonsmooth"


class Row(NamedTuple):
    """The statement E‖noise‖² <= beta2 ‖w - w*‖² + sigma2, and its name."""

    name: str
    beta2: float
    sigma2: float


class Weighting(NamedTuple):
    """The covariance of an unbiased estimate, for any vectors q.

    It is the sum of `rows[i] * q[i] q[i]'`, less `whole * G G'` for the mean G of all rows, less the same for
    the mean of each of the `groups` with its own factor.
    """

    rows: PerRow
    whole: float = 0.0
    groups: Sequence[tuple[Indices, float]] = ()


def tight_row(name: str, gain: float, delta: float, delta2: float, at_minimum: float) -> Row:
    """For noise whose root mean square is at most sqrt(gain) (delta d + delta2) + sqrt(at_minimum)."""
    squaring = 4 if delta2 else 2
    return Row(name, squaring * gain * delta**2, squaring * gain * delta2**2 + 2 * at_minimum)


def weighted_row(name: str, premises: Premises, weights: PerRow, at_minimum: float) -> Row:
    """For noise whose mean square is at most the sum of `weights[i] * ‖q[i]‖²`, for any vectors q."""
    mean = float(np.mean(weights))
    if not math.isfinite(mean):
        raise OverflowError
    delta, delta2 = premises.delta_ms, premises.delta2_ms
    if np.ptp(weights):
        delta, delta2 = premises.reweighted(np.divide(weights, mean))
    return tight_row(name, premises.g.shape[0] * mean, delta, delta2, at_minimum)


def uniform_bounds(premises: Premises, factor: float) -> tuple[Row, Row]:
    """For a batch mean whose covariance is `factor` times that of one row."""
    known, name = moments(premises.g), f"{premises.kind}-bound"
    tight = tight_row(f"{name}-tight", factor, premises.delta_ms, premises.delta2_ms, factor * known.variance)
    unbounded = premises.delta + premises.delta2 == float("inf")
    delta, delta2 = (premises.delta_ms, premises.delta2_ms) if unbounded else (premises.delta, premises.delta2)
    squaring, mean_square = 8 if premises.smooth else 16, known.variance + squared_norm(known.mean)
    return tight, Row(name, squaring * factor * delta**2, factor * (squaring * delta2**2 + 2 * mean_square))


def batch_fourth_factor(batch_size: float) -> float:
    """The most that a batch mean's E‖noise‖⁴ can be over that of one draw, with or without replacement."""
    return (3 - 2 / batch_size) / batch_size**2


# Centring at most doubles a vector's length.
CENTRED_FOURTH = 16.0
