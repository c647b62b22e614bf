"""The constants that say how fast a risk's gradients can change."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from .._core.passes import products
from .._core.runtime.aliases import Floats
from .._core.simd.small_sums import squared_norm
from ..results import Result
from ..solvers.curvature import Hessian
from ..solvers.design import Design, keeping_last
from ..solvers.krylov import Operator
from ..solvers.newton_steps import gram_cost
from ..solvers.spectra import DECOMPOSED_SIZE, iterated_norm, quadratic_extremes

if TYPE_CHECKING:
    from .linear import LinearRisk

# Up to this order, matrices are formed to find their eigenvalues.
FORMED_SIZE = 1024
# About how many products iterating takes.
LANCZOS_STEPS = 50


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


def _largest(gram: Hessian) -> float:
    design = gram.design
    times: Operator = gram.times
    if design.n_params <= DECOMPOSED_SIZE:
        return float(np.linalg.eigvalsh(gram.matrix())[-1])
    if design.n_params <= FORMED_SIZE and gram_cost(design) < LANCZOS_STEPS:
        times = partial(products.times, gram.matrix())
    return iterated_norm(times, design.n_params)


def _convexity_floor(design: Design, curvature: float, ridge: float) -> float:
    """A lower bound on the eigenvalues of a quadratic risk's Hessian."""
    if design.penalised.all():
        return ridge
    # Keep only the mean row's share of the data term, which leaves an eigenproblem of order 2.
    trace = ridge + curvature * squared_norm(design.combination(design.weights))
    return 2 * ridge * curvature / (trace + math.sqrt(max(trace * trace - 4 * ridge * curvature, 0)))


def _risk_curvatures(design: Design, curvature: float, ridge: float) -> tuple[float, float]:
    """nu and delta_risk."""
    steepest = Hessian(design, lambda rows: curvature * design.weights(rows), ridge * design.penalised)
    if not design.risk.loss_function.is_quadratic:
        # Other losses flatten out, so only the penalty counts, and it leaves the intercept free.
        return 0.0 if design.risk.intercept else ridge, _largest(steepest) if curvature else ridge
    floor = _convexity_floor(design, curvature, ridge)
    # With fewer rows than columns, some direction has only the penalty's curvature.
    if design.n_coef > FORMED_SIZE or (design.n < design.n_coef and design.penalised.all()):
        return floor, _largest(steepest)
    least, largest, rank = quadratic_extremes(design.risk, steepest.matrix())
    return max(least, floor) if rank == design.n_coef else floor, largest


def _times_shares(values: Floats, shares: Floats | None, rows: range) -> Floats:
    return values if shares is None else values * shares[rows.start : rows.stop]


def _delta_ms(design: Design, squared_lengths: Callable[[range], Floats], shares: Floats | None = None) -> float:
    """The root of the largest eigenvalue of the mean square of the rows' steepest Hessians."""
    curvature, ridge = design.risk.loss_function.max_curvature, 2 * design.risk.l2
    # The penalty skips an intercept, and then does not commute with x x': the two parts are bounded apart.
    together = 0.0 if design.risk.intercept else ridge

    def weights(rows: range) -> Floats:
        curvatures = curvature * design.weights(rows)
        return _times_shares(curvatures * (2 * together + curvatures * squared_lengths(rows)), shares, rows)

    largest = _largest(Hessian(design, weights, np.zeros(design.n_params))) if curvature else 0.0
    return ridge - together + math.sqrt(together * together + largest)


@np.errstate(over="ignore", invalid="ignore")
def row_constants(
    design: Design, squared_lengths: Callable[[range], Floats], shares: Floats | None = None
) -> tuple[float, float, float]:
    """delta, delta2 and delta2_ms, which need only the rows' lengths."""
    risk, spec = design.risk, design.risk.loss_function
    if spec.max_curvature == math.inf:
        raise ValueError(f'the "{risk.loss}" loss has no Lipschitz constants: its curvature grows without limit')
    heaviest = longest = mean_square = 0.0
    for rows in design.blocks():
        weights = design.weights(rows)
        squares = weights * squared_lengths(rows)
        heaviest = max(heaviest, float(squares.max()))
        squares *= weights
        longest = max(longest, float(squares.max()))
        mean_square += float(_times_shares(squares, shares, rows).sum()) / risk.n
    delta = 2 * risk.l2 + spec.max_curvature * heaviest
    signs = 2 * risk.l1 * math.sqrt(risk.model.classes * design.model.rows.n_features)
    if not math.isfinite(delta * delta + mean_square + signs * signs):
        raise ValueError("the constants overflow float64; rescale X or the penalty")
    return delta, spec.jump * math.sqrt(longest) + signs, spec.jump * math.sqrt(min(mean_square, longest)) + signs


@np.errstate(over="ignore", invalid="ignore")
def linear_constants(risk: LinearRisk) -> Constants:
    """The constants of a linear risk, from a few passes over its rows."""
    spec, design, ridge = risk.loss_function, Design(risk, one_class=True), 2 * risk.l2
    squared_lengths = keeping_last(design.squared_lengths)
    delta, delta2, delta2_ms = row_constants(design, squared_lengths)
    nu, delta_risk = _risk_curvatures(design, spec.max_curvature, ridge)
    delta_ms = _delta_ms(design, squared_lengths)
    # Rounding must not upset the order nu <= delta_risk <= delta_ms <= delta.
    delta_risk = min(delta_risk, delta)
    return Constants(min(nu, delta_risk), delta, delta2, min(max(delta_ms, delta_risk), delta), delta2_ms, delta_risk)


@np.errstate(over="ignore", invalid="ignore")
def reweighted_constants(risk: LinearRisk, shares: Floats) -> tuple[float, float]:
    """delta_ms and delta2_ms, if the mean over the rows weights them by `shares`, whose own mean is 1."""
    design = Design(risk, one_class=True)
    squared_lengths = keeping_last(design.squared_lengths)
    delta, _, delta2_ms = row_constants(design, squared_lengths, shares)
    return min(_delta_ms(design, squared_lengths, shares), delta), delta2_ms
