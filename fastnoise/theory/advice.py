"""Which step to take at each batch size, and for how long.

The forecast splits the excess risk in two. One part is what gradient flow would leave at the time step * steps,
followed on the risk itself. The other is the noise that builds up along each eigenvector of the Hessian at the
minimiser, fed by the noise there and by the excess risk so far.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from .._core.aliases import ArrayLike, Floats
from .._core.arguments import as_integer, as_real
from .._core.small_sums import squared_norm
from ..analysis.table import Table
from ..gradients.statistics import moments
from ..risks.constants import FORMED_SIZE, Constants
from ..risks.curvature import Design
from ..risks.linear import LinearRisk
from ..risks.spectra import dense_blocks, hessian_rows
from .premises import Risk, as_point, hessian_spectrum, is_quadratic, require_smooth

# The forecast aims at this share of the target, and follows the flow down to the next.
AIM, FLOW_END = 0.8, 0.02
# Below this share of the least risk, an excess is lost in rounding.
RESOLVED = 1e-12
MOST_FLOW_STEPS = 500
STEP_SHARES = np.geomspace(1, 0.05, 32)
LARGEST_DEFAULT_BATCH = 1024


class Landscape(NamedTuple):
    """A risk near its minimiser, as modes: the `curvatures`, and one draw's noise `variances` along them."""

    curvatures: Floats
    variances: Floats
    # The mean of ‖q(w) - q(w*)‖² over the rows is at most this times G(w)·(w - w*).
    row_smoothness: float


def _quadratic_row_smoothness(risk: LinearRisk, curvatures: Floats, basis: Floats) -> float:
    """The least r with mean(H_i²) <= r H, which an outlying row raises far less than it raises delta."""
    whitening, data = basis / np.sqrt(curvatures), np.zeros(1)
    for _, a in dense_blocks(hessian_rows(risk)):
        scaled = np.linalg.norm(a, axis=1, keepdims=True) * (a @ whitening)
        data = data + scaled.T @ scaled / risk.n
    # With D the penalty's Hessian, the rest of mean(H_i²) is H D + D H - D².
    ridged = 2 * risk.l2 * Design(risk).penalised[:, None] * whitening
    cross = (basis * np.sqrt(curvatures)).T @ ridged
    return float(np.linalg.eigvalsh(data + cross + cross.T - ridged.T @ ridged)[-1])


def _global_row_smoothness(constants: Constants) -> float:
    # Normal rows have no longest one, but their Hessians' mean square shares its eigenvectors with H.
    return constants.delta if math.isfinite(constants.delta) else constants.delta_ms**2 / constants.delta_risk


def _landscape(risk: Risk, constants: Constants, best: Floats) -> Landscape:
    curvatures, basis = hessian_spectrum(risk, best) if best.size <= FORMED_SIZE else (np.empty(0),) * 2
    if not len(curvatures):
        variance = moments(risk.gradients(best)).variance
        return Landscape(np.array([constants.delta_risk]), np.array([variance]), _global_row_smoothness(constants))
    covariance = np.asarray(moments(risk.gradients(best), covariance=True).covariance)
    variances = np.maximum(np.einsum("ij,ij->j", basis, covariance @ basis), 0)
    # Noise along flat directions is charged too.
    variances[0] += max(np.trace(covariance) - variances.sum(), 0)
    smoothness = _global_row_smoothness(constants)
    if is_quadratic(risk):
        smoothness = min(smoothness, _quadratic_row_smoothness(risk, curvatures, basis))
    return Landscape(curvatures, variances, smoothness)


def _followed_flow(risk: Risk, w: Floats, least: float, first: float, end: float) -> tuple[Floats, Floats]:
    """Times and the excess risk of gradient flow at them. Each stride is exact for the local quadratic model."""
    times, excesses, stride = [0.0], [risk.value(w) - least], first
    spectrum = hessian_spectrum(risk, w)
    for _ in range(MOST_FLOW_STEPS):
        if excesses[-1] <= end:
            return np.array(times), np.array(excesses)
        (curvatures, basis), gradient = spectrum, risk.gradient(w).ravel()
        along = gradient @ basis
        flat = gradient - basis @ along if len(curvatures) < w.size and not is_quadratic(risk) else 0 * gradient
        move = basis @ (along * np.expm1(-stride * curvatures) / curvatures) - stride * flat
        promised = np.sum(along**2 * -np.expm1(-2 * stride * curvatures) / curvatures) / 2 + stride * squared_norm(flat)
        excess = risk.value(w + move.reshape(w.shape)) - least
        if excesses[-1] - excess < promised / 2 - RESOLVED / 100 * (excesses[-1] + abs(least)):
            stride /= 4
            continue
        w = w + move.reshape(w.shape)
        times.append(times[-1] + stride)
        excesses.append(excess)
        stride = min(2 * stride, max(times[-1] / 2, first))
        spectrum = spectrum if is_quadratic(risk) else hessian_spectrum(risk, w)
    raise ValueError(f"excess_risk is out of reach: gradient descent stalls at {excesses[-1]:.3g}")


def _guaranteed_flow(constants: Constants, excess: float, distance2: float, end: float) -> tuple[Floats, Floats]:
    """Times, and the most that convexity lets the excess risk of gradient flow be at them."""
    if excess <= end:
        return np.zeros(1), np.array([excess])
    last = min(distance2 / (4 * end), math.log(excess / end) / (2 * constants.nu) if constants.nu else math.inf)
    times = np.geomspace(min(0.1 / constants.delta_risk, last), last, 200)
    excesses = np.minimum(distance2 / (4 * times), excess * np.exp(-2 * constants.nu * times))
    return np.append(0, times), np.append(excess, excesses)


def _forecast(
    landscape: Landscape, flow: tuple[Floats, Floats], top_curvature: float, batch_size: int, aim: float
) -> tuple[float, int]:
    """The safe step that gets below `aim` for good in the fewest steps, and their number."""
    (curvatures, variances, row_smoothness), (times, remainders), share = landscape, flow, 1 / batch_size
    # Twice this step would still be stable in the mean square.
    safe = 1 / ((1 - share) * top_curvature + share * row_smoothness)
    noise = share * variances.sum()
    steps = (min(safe, 4 * aim / noise) if noise else safe) * STEP_SHARES[:, None]
    gain = steps * share / (4 - 2 * steps * (1 - share) * curvatures)
    floor, feedback = gain * variances, gain * 2 * row_smoothness * curvatures / curvatures.sum()
    limits = (max(remainders[-1], 0) + floor.sum(1)) / (1 - feedback.sum(1))
    # The feedback at most halves the rate of decay, so this grid outlasts the transient.
    last = 8 * (times[-1] + safe) + 40 / curvatures[-1]
    grid = np.geomspace(steps[-1, 0], last, int(40 * math.log(last / steps[-1, 0])))
    curve = np.exp(np.interp(grid, times, np.log(np.maximum(remainders, 1e-9 * aim))))
    built_up, excess = np.zeros_like(floor), np.full(len(steps), remainders[0])
    arrival = np.zeros(len(steps))
    for time, stride, remainder in zip(grid, np.diff(grid, prepend=0), curve, strict=True):
        arrival[excess > aim] = time
        built_up -= np.expm1(-2 * stride * curvatures) * (floor + feedback * excess[:, None] - built_up)
        excess = remainder + built_up.sum(1)
    counts = np.where((excess <= aim) & (limits <= aim), np.ceil(arrival / steps[:, 0]), np.inf)
    chosen = np.argmin(counts)
    if not counts[chosen] * batch_size < 2**63:
        raise ValueError(f"excess_risk is out of reach at batch size {batch_size}: it needs over 2**63 gradients")
    return float(steps[chosen, 0]), int(counts[chosen])


def _batch_sizes(given: Any, n: int) -> list[int]:
    if given is None:
        return [1 << power for power in range(min(n, LARGEST_DEFAULT_BATCH).bit_length())]
    sizes = [as_integer(size, "batch_sizes", 1) for size in (given if isinstance(given, Iterable) else [given])]
    if not sizes:
        raise ValueError("batch_sizes is empty")
    return sizes


def recommend(
    risk: Risk, *, excess_risk: float, w0: ArrayLike = None, batch_sizes: Iterable[int] | None = None
) -> Table:
    """For each batch size, a constant step and the steps after which the expected excess risk stays below a target.

    The columns are `batch_size`, `step`, `steps` and `gradients`, which is steps * batch_size. Batches are uniform,
    with or without replacement; by default their sizes are the powers of 2 up to 1024. `w0` defaults to zeros. The
    risk must be smooth. No step exceeds half of one that is proved stable. The counts are forecasts that lean to
    the high side, and above 1024 weights they are worst-case counts.
    """
    require_smooth(risk, "recommend")
    target, sizes = as_real(excess_risk, "excess_risk", True), _batch_sizes(batch_sizes, risk.n)
    start = np.zeros(risk.w_shape) if w0 is None else as_point(risk, w0, "w0")
    constants, best = risk.constants(), risk.minimize()
    least, end = risk.value(best), FLOW_END * target
    if not constants.delta_risk:
        raise ValueError("the risk is constant, so no step changes it")
    if target < RESOLVED * abs(least):
        raise ValueError(f"excess_risk is {target}, which is lost in rounding beside the least risk, {least:.6g}")
    if best.size <= FORMED_SIZE:
        flow = _followed_flow(risk, start, least, 0.25 / constants.delta_risk, end)
    else:
        flow = _guaranteed_flow(constants, risk.value(start) - least, squared_norm(start - best), end)
    landscape = _landscape(risk, constants, best)
    plans = [_forecast(landscape, flow, constants.delta_risk, size, AIM * target) for size in sizes]
    return Table.from_rows(
        [
            {"batch_size": size, "step": step, "steps": count, "gradients": size * count}
            for size, (step, count) in zip(sizes, plans, strict=True)
        ]
    )
