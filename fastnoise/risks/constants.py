"""The constants that say how fast a risk's gradients can change."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from .._core.aliases import Floats
from .._core.results import Result
from .._core.small_sums import squared_norm
from ..gradients.cloud import Cloud
from ..gradients.lazy import Gradients
from .curvature import Design, Hessian
from .spectra import largest_eigenvalue, quadratic_spectrum

if TYPE_CHECKING:
    from .linear import LinearRisk

# Up to this order, matrices are formed to find their eigenvalues.
FORMED_SIZE = 1024
# From this order on, iterating finds the largest eigenvalue sooner.
ITERATED_SIZE = 200
# The rows' weights in a sum, from their sample weights and their ‖h‖².
Weigher = Callable[[Floats, Floats], Floats]


@dataclass(frozen=True, eq=False, repr=False)
class Constants(Result):
    """How a risk curves. With d the distance between two points, and q one row's gradient:

    - `nu`: the risk is strongly convex with this modulus; above 1024 columns, only the penalty is counted;
    - `delta`, `delta2`: every q changes by at most `delta * d + delta2`; infinite for an unbounded stream;
    - `delta_ms`, `delta2_ms`: the same for the root mean square of the change, over the rows;
    - `delta_risk`: the full gradient changes by at most `delta_risk * d + delta2_ms`.

    A smooth risk has `delta2 = delta2_ms = 0`.
    """

    nu: float
    delta: float
    delta2: float
    delta_ms: float
    delta2_ms: float
    delta_risk: float


def squared_lengths(design: Design, rows: range) -> Floats:
    """Each row's ‖h‖², with the intercept's 1."""
    try:
        return Cloud(Gradients(design, None, None), rows).squares()
    except ValueError:
        # The risk's own gradients name the bad row as one of X.
        design.risk.gradients(np.zeros(design.risk.w_shape))._blame(rows)


def _weighted_gram(design: Design, weigh: Weigher, ridge: float = 0.0) -> Hessian:
    """The weighted mean of h h', plus `ridge` on the penalised part of the diagonal, for one class."""
    single = copy.copy(design)
    single.classes = 1

    def weights(rows: range) -> Floats:
        return weigh(design.weights(rows), squared_lengths(design, rows))[:, None]

    return Hessian(single, weights, np.where(design.penalised[: design.span], ridge, 0.0))


def _largest(gram: Hessian) -> float:
    if len(gram.ridge) < ITERATED_SIZE:
        return float(np.linalg.eigvalsh(gram.matrix())[-1])
    return largest_eigenvalue(gram.times, np.random.default_rng(0).normal(size=len(gram.ridge)), 1e-8)


def _quadratic_convexity(design: Design, curvature: float, ridge: float) -> float:
    """The least eigenvalue of the Hessian; for wide rows, a lower bound on it."""
    floor = ridge
    if not design.penalised.all():
        # Keep only the mean row's share of the data term, which leaves an eigenproblem of order 2.
        mean = sum((design.combination(design.weights(rows)[:, None], rows) for rows in design.blocks()), np.zeros(1))
        trace = ridge + curvature * squared_norm(mean)
        floor = 2 * ridge * curvature / (trace + math.sqrt(max(trace * trace - 4 * ridge * curvature, 0)))
    # With fewer rows than columns, some direction has only the penalty's curvature.
    if design.span > FORMED_SIZE or (design.n < design.span and design.penalised.all()):
        return floor
    values, _ = quadratic_spectrum(design.risk)
    return max(float(values[-1]), floor) if len(values) == design.span else floor


def _smoothness(design: Design, curvature: float, ridge: float) -> tuple[float, float]:
    """delta_ms and delta_risk."""
    if not curvature:
        return ridge, ridge
    delta_risk = _largest(_weighted_gram(design, lambda weight, _: curvature * weight, ridge))
    if design.penalised.all():
        gram = _weighted_gram(
            design, lambda weight, square: curvature * weight * (2 * ridge + curvature * weight * square)
        )
        return math.sqrt(ridge * ridge + _largest(gram)), delta_risk
    # The penalty skips the intercept, so it does not commute with h h': the two parts are bounded apart.
    gram = _weighted_gram(design, lambda weight, square: (curvature * weight) ** 2 * square)
    return ridge + math.sqrt(_largest(gram)), delta_risk


@np.errstate(over="ignore", invalid="ignore")
def linear_constants(risk: LinearRisk) -> Constants:
    """The constants of a linear risk, from a few passes over its rows."""
    spec, design, ridge = risk._spec, Design(risk), 2 * risk.l2
    if spec.curvature == math.inf:
        raise ValueError(f'the "{risk.loss}" loss has no Lipschitz constants: its curvature grows without limit')
    heaviest = longest = mean_square = 0.0
    for rows in design.blocks():
        weights = design.weights(rows)
        weighted = weights * squared_lengths(design, rows)
        heaviest = max(heaviest, float(weighted.max()))
        longest = max(longest, float(np.max(weights * weighted)))
        mean_square += float(np.sum(weights * weighted)) / risk.n
    delta, signs = ridge + spec.curvature * heaviest, 2 * risk.l1 * math.sqrt(design.penalised.sum())
    if not math.isfinite(delta * delta + mean_square + signs * signs):
        raise ValueError("the constants overflow float64; rescale X or the penalty")
    delta2, delta2_ms = (spec.jump * math.sqrt(square) + signs for square in (longest, min(mean_square, longest)))
    # Other losses flatten out, so only the penalty counts, and it leaves the intercept free.
    nu = _quadratic_convexity(design, spec.curvature, ridge) if spec.affine else 0.0 if risk.intercept else ridge
    delta_ms, delta_risk = _smoothness(design, spec.curvature, ridge)
    # Rounding must not upset the order nu <= delta_risk <= delta_ms <= delta.
    delta_risk = min(delta_risk, delta)
    return Constants(min(nu, delta_risk), delta, delta2, min(max(delta_ms, delta_risk), delta), delta2_ms, delta_risk)
