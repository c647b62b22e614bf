"""Which step to take at each batch size, and for how long.

The forecast splits the excess risk in two. One part is what gradient flow would leave at the time step * steps,
followed on the risk itself. The other is the noise that builds up along each eigenvector of the Hessian at the
minimiser, fed by the noise there and by the excess risk so far.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .._core.runtime.aliases import ArrayLike, Floats
from .._core.runtime.arguments import as_integer, as_real
from .._core.simd.small_sums import squared_norm
from ..analysis.table import Table
from ..gradients.statistics import moments
from ..risks.base import Risk
from ..risks.constants import FORMED_SIZE, Constants
from ..risks.linear import LinearRisk
from ..solvers.background import on_matrices
from ..solvers.spectra import Spectrum
from .premises import constants_of, hessian_spectrum, is_quadratic, minimizer_of, require_convex, require_smooth
from .row_sums import row_sums

# The forecast aims at this share of the target, and follows the flow down to the next.
AIM, FLOW_END = 0.8, 0.02
# Below this share of the least risk, an excess is lost in rounding.
RESOLVED = 1e-12
MOST_FLOW_STEPS = 1000
# An earlier Hessian serves while it predicts a stride's gain to this share.
MODEL_ERROR = 0.02
# The steps that are tried, as shares of the longest.
STEP_SHARES = np.geomspace(1, 0.05, 32)
LARGEST_DEFAULT_BATCH = 1024
# The grids of times: the points of a guaranteed flow, and those of a forecast while the time grows by a factor e.
GUARANTEED_TIMES, TIMES_PER_E_FOLD = 200, 40
# So many time constants leave only rounding of a transient.
DECAY_TIMES = 40
# Excesses are interpolated by their logarithms, so those below this share of the aim are raised to it.
VANISHED = 1e-9


class Flow(NamedTuple):
    """The excess risk of gradient flow at some times."""

    times: Floats
    excesses: Floats


class Landscape(NamedTuple):
    """A risk near its minimiser, as modes: the `curvatures`, and one draw's noise `variances` along them."""

    curvatures: Floats
    variances: Floats
    # The mean of ‖q(w) - q(w*)‖² over the rows is at most this times G(w)·(w - w*).
    row_smoothness: float


def _quadratic_row_smoothness(risk: LinearRisk, best: Floats, spectrum: Spectrum) -> float:
    """The least r with mean(H_i²) <= r H, which an outlying row raises far less than it raises delta."""
    sums, curvatures = row_sums(risk, best, spectrum), spectrum.values
    # A row's A² is c ‖x‖² A.
    lengths = np.concatenate([sums.design.squared_lengths(rows) for rows in sums.design.blocks()])
    squares = sums.hessian_sum(sums.curvatures[0] * lengths / risk.n)
    # With D the penalty's Hessian, the rest of mean(H_i²) is H D + D H - D².
    squares += sums.penalty() * (curvatures + curvatures[:, None] - 2 * risk.l2)
    roots = np.sqrt(curvatures)
    return float(on_matrices(np.linalg.eigvalsh, squares / roots / roots[:, None])[-1])


def _global_row_smoothness(constants: Constants) -> float:
    # Normal rows have no longest one, but their Hessians' mean square shares its eigenvectors with H.
    return constants.delta if math.isfinite(constants.delta) else constants.delta_ms**2 / constants.delta_risk


def _landscape(risk: Risk, constants: Constants, best: Floats, spectrum: Spectrum | None) -> Landscape:
    if spectrum is None or not len(spectrum.values):
        variance = moments(risk.checked_gradients(best)).variance
        return Landscape(np.array([constants.delta_risk]), np.array([variance]), _global_row_smoothness(constants))
    covariance = np.asarray(moments(risk.checked_gradients(best), covariance=True).covariance)
    variances = spectrum.diagonal_of(covariance)
    # Noise along flat directions is charged too.
    variances[0] += max(np.trace(covariance) - variances.sum(), 0)
    smoothness = _global_row_smoothness(constants)
    if is_quadratic(risk):
        smoothness = min(smoothness, _quadratic_row_smoothness(risk, best, spectrum))
    return Landscape(spectrum.values, variances, smoothness)


def _stride(spectrum: Spectrum, gradient: Floats, time: float, may_be_flat: bool) -> tuple[Floats, float]:
    """Where gradient flow on the local quadratic model moves in this time, and what it gains there."""
    curvatures, basis = spectrum
    along = gradient @ basis
    flat = gradient - basis @ along if may_be_flat and len(curvatures) < len(gradient) else 0 * gradient
    move = basis @ (along * np.expm1(-time * curvatures) / curvatures) - time * flat
    return move, np.sum(along**2 * -np.expm1(-2 * time * curvatures) / curvatures) / 2 + time * squared_norm(flat)


def _followed_flow(risk: Risk, w: Floats, spectrum: Spectrum, least: float, first: float, end: float) -> Flow:
    """Gradient flow from w, where the Hessian has this spectrum. A stride lasts `first` at first, and then longer."""
    times, excesses, time, is_fresh = [0.0], [risk.value(w) - least], first, True
    for _ in range(MOST_FLOW_STEPS):
        if excesses[-1] <= end:
            return Flow(np.array(times), np.array(excesses))
        move, promised = _stride(spectrum, risk.gradient(w).ravel(), time, not is_quadratic(risk))
        excess = risk.value(w + move.reshape(w.shape)) - least
        gain, rounding = excesses[-1] - excess, RESOLVED / 100 * (excesses[-1] + abs(least))
        if not is_fresh and abs(gain - promised) > MODEL_ERROR * promised + rounding:
            spectrum, is_fresh = hessian_spectrum(risk, w), True
        elif gain < promised / 2 - rounding:
            time /= 4
        else:
            w, is_fresh = w + move.reshape(w.shape), is_quadratic(risk)
            times.append(times[-1] + time)
            excesses.append(excess)
            time = min(2 * time, max(times[-1] / 2, first))
    raise ValueError(f"excess_risk is out of reach: gradient descent stalls at {excesses[-1]:.3g}")


def _guaranteed_flow(constants: Constants, excess: float, distance2: float, end: float) -> Flow:
    """The most that convexity lets the excess risk be."""
    if excess <= end:
        return Flow(np.zeros(1), np.array([excess]))
    last = min(distance2 / (4 * end), math.log(excess / end) / (2 * constants.nu) if constants.nu else math.inf)
    times = np.geomspace(min(0.1 / constants.delta_risk, last), last, GUARANTEED_TIMES)
    excesses = np.minimum(distance2 / (4 * times), excess * np.exp(-2 * constants.nu * times))
    return Flow(np.append(0, times), np.append(excess, excesses))


def _excesses(grid: Floats, remainders: Floats, curvatures: Floats, floor: Floats, feedback: Floats) -> Floats:
    """The excess risk at each time of the grid, for each step. `remainders` are what the flow leaves at those times.

    For each step and mode, the noise relaxes towards `floor + feedback * excess`.
    """
    rates = -np.expm1(-2 * np.diff(grid)[:, None] * curvatures)
    built_up, excesses = np.zeros_like(floor), np.tile(remainders[:, None], len(floor))
    for rate, before, after in zip(rates, excesses[:-1, :, None], excesses[1:], strict=True):
        built_up += rate * (floor + feedback * before - built_up)
        after += built_up.sum(1)
    return excesses


def _forecast(landscape: Landscape, flow: Flow, top_curvature: float, batch_size: int, aim: float) -> tuple[float, int]:
    """The safe step that gets below `aim` for good in the fewest steps, and their number."""
    (curvatures, variances, row_smoothness), share = landscape, 1 / batch_size
    # Twice this step would still be stable in the mean square.
    safe = 1 / ((1 - share) * top_curvature + share * row_smoothness)
    noise = share * variances.sum()
    steps = (min(safe, 4 * aim / noise) if noise else safe) * STEP_SHARES[:, None]
    gain = steps * share / (4 - 2 * steps * (1 - share) * curvatures)
    floor, feedback = gain * variances, gain * 2 * row_smoothness * curvatures / curvatures.sum()
    limits = (max(flow.excesses[-1], 0) + floor.sum(1)) / (1 - feedback.sum(1))
    # The feedback at most halves the rate of decay, so this grid outlasts the transient.
    first, last = steps[-1, 0], 8 * (flow.times[-1] + safe) + DECAY_TIMES / curvatures[-1]
    grid = np.append(0, np.geomspace(first, last, int(TIMES_PER_E_FOLD * math.log(last / first))))
    remainders = np.exp(np.interp(grid, flow.times, np.log(np.maximum(flow.excesses, VANISHED * aim))))
    above = _excesses(grid, remainders, curvatures, floor, feedback) > aim
    arrival = np.max(grid[1:, None] * above[:-1], axis=0)
    counts = np.where(~above[-1] & (limits <= aim), np.ceil(arrival / steps[:, 0]), np.inf)
    chosen = np.argmin(counts)
    if not counts[chosen] * batch_size < 2**63:
        raise ValueError(f"excess_risk is out of reach at batch size {batch_size}: it needs over 2**63 gradients")
    return float(steps[chosen, 0]), int(counts[chosen])


def _batch_sizes(given: Iterable[int] | int | None, n: int) -> list[int]:
    if given is None:
        return [1 << power for power in range(min(n, LARGEST_DEFAULT_BATCH).bit_length())]
    sizes = [as_integer(size, "batch_sizes", 1) for size in (given if np.iterable(given) else [given])]
    if not sizes:
        raise ValueError("batch_sizes is empty")
    return sizes


def recommend(
    risk: Risk, *, excess_risk: float, w0: ArrayLike = None, batch_sizes: Iterable[int] | None = None
) -> Table:
    """For each batch size, a constant step and the steps after which the expected excess risk stays below a target.

    The columns are `batch_size`, `step`, `steps` and `gradients`, which is steps * batch_size. Batches are uniform,
    with or without replacement; by default their sizes are the powers of 2 up to 1024. `w0` defaults to zeros. The
    rows' losses must be smooth and convex. No step exceeds half of one that is proved stable. The counts are forecasts
    that lean to the high side, and above 1024 weights they are worst-case counts.
    """
    require_smooth(risk, "recommend")
    target, sizes = as_real(excess_risk, "excess_risk", True), _batch_sizes(batch_sizes, risk.n)
    start = np.zeros(risk.w_shape) if w0 is None else risk.check_point(w0, "w0").reshape(risk.w_shape)
    constants = constants_of(risk)
    require_smooth(risk, "recommend", constants)
    require_convex(risk, "recommend", constants)
    best = minimizer_of(risk)
    least, end = risk.value(best), FLOW_END * target
    if not constants.delta_risk:
        raise ValueError("the risk is constant, so no step changes it")
    if target < RESOLVED * abs(least):
        raise ValueError(f"excess_risk is {target}, which is lost in rounding beside the least risk, {least:.6g}")
    spectrum = hessian_spectrum(risk, best) if best.size <= FORMED_SIZE else None
    if spectrum is None:
        flow = _guaranteed_flow(constants, risk.value(start) - least, squared_norm(start - best), end)
    else:
        at_start = spectrum if is_quadratic(risk) else hessian_spectrum(risk, start)
        flow = _followed_flow(risk, start, at_start, least, 0.25 / constants.delta_risk, end)
    landscape = _landscape(risk, constants, best, spectrum)
    plans = [_forecast(landscape, flow, constants.delta_risk, size, AIM * target) for size in sizes]
    return Table.from_rows(
        [
            {"batch_size": size, "step": step, "steps": count, "gradients": size * count}
            for size, (step, count) in zip(sizes, plans, strict=True)
        ]
    )
