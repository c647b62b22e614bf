"""Tests whether SGD stays where the gradients are about linear in the error, as a predicted steady state assumes.

The recursion at the minimiser knows nothing of rows that are flat there and steep nearby. Probes show what those do
at the predicted distance, however slowly runs would get there. Short real runs show the bursts that rare long rows set
off, which no normal probe meets.
"""

import math

import numpy as np

from .._core.aliases import Floats
from .._core.small_sums import squared_norm
from ..analysis.descent import sgd
from ..analysis.exact import noise
from ..risks.background import on_matrices, product
from ..risks.linear import LinearRisk
from ..risks.spectra import Spectrum
from ..sampling.sampler import Sampler
from .premises import Risk, undisturbed

# The factor by which probes or runs may contradict the prediction.
PROBED_FACTOR, RUN_FACTOR = 1.3, 1.5
# Runs at up to twice the step that stray this many times further have had a burst.
BURST_FACTOR = 20
PROBES = 16
# At this share of a probe's length, the gradients change linearly.
NEARBY = 1e-3
# An excess below this share of the risk's scale is lost in rounding.
RESOLVED = 1e-14
RUNS, RUN_KEY = 16, 0x13198A2E03707344
# A run takes as many steps as this work allows, in entries of X, but between 1 and 64 epochs' worth.
RUN_WORK, MOST_EPOCHS, FEWEST_STEPS, ENOUGH_STEPS = 2e7, 64, 30, 2000
# What a row costs besides its entries.
ROW_WORK = 20
RECORDED_NUMBERS = 1 << 21


def _normal_errors(covariance: Floats) -> Floats:
    scales = np.sqrt(np.maximum(covariance.diagonal(), 0))
    divisors = np.where(scales > 0, scales, 1)
    values, vectors = on_matrices(np.linalg.eigh, covariance / divisors / divisors[:, None])
    draws = np.random.default_rng(0).normal(size=(PROBES, len(values))) * np.sqrt(np.maximum(values, 0))
    return product(draws, vectors.T) * scales


@np.errstate(all="ignore")
def _probed_error(risk: Risk, sampler: Sampler, best: Floats, spectrum: Spectrum, S: Floats, gain: float) -> float:
    """About the logarithm of the factor by which the covariance S is off. The recursion amplifies errors by `gain`."""
    (curvatures, basis), errors, g = spectrum, _normal_errors(S), risk.gradients(best)
    moves = product(errors, basis.T).reshape(-1, *best.shape)
    try:
        ahead, behind = (
            product(np.array([risk.gradient(best + move).ravel() for move in side]), basis) for side in (moves, -moves)
        )
        real = np.mean([noise(risk.gradients(best + move), sampler).second_moment for move in (*moves, *-moves)])
    except ValueError:
        # The gradients overflow.
        return math.inf
    changes = [noise(risk.gradients(best + NEARBY * move) - g, sampler).second_moment for move in moves]
    linear = noise(g, sampler).second_moment + np.mean(changes) / NEARBY**2
    # The Newton steps from opposite probes are opposite too, but for a drift of the runs' centre.
    pulls = (ahead - behind) / 2 / curvatures
    drifts = ((ahead + behind) / 2 - risk.gradient(best).ravel() @ basis) / curvatures
    # Products of different probes' drifts leave their scatter out of the squared mean.
    shifts = (drifts.sum(0) ** 2 - np.sum(drifts**2, axis=0)) / (PROBES * (PROBES - 1))
    worst = 0.0
    for metric in (np.ones(len(curvatures)), curvatures):
        pull = np.sum(metric * errors * pulls) / np.sum(metric * errors * errors)
        shift = max(metric @ shifts, 0) / (metric @ S.diagonal())
        worst = np.max([worst, gain * abs(np.log(real / linear / pull)) + np.log1p(shift)])
    return math.inf if np.isnan(worst) else float(worst)


def _run_length(risk: Risk, sampler: Sampler) -> int:
    plain = undisturbed(risk)
    rows = plain.n if plain is not risk and isinstance(plain, LinearRisk) else sampler.batch_size
    work = max(rows, 1) * plain._model.classes * (plain._model.rows.entries_per_row + ROW_WORK)
    # Outside a linear risk, no row is rare. An exact gradient of a stream takes a quadrature.
    if not isinstance(risk, LinearRisk):
        is_dear = plain is not risk and not isinstance(plain, LinearRisk)
        return FEWEST_STEPS if is_dear else int(np.clip(RUN_WORK / work, FEWEST_STEPS, ENOUGH_STEPS / 10))
    epoch = risk.n / sampler.batch_size
    return int(max(min(RUN_WORK / work, max(MOST_EPOCHS * epoch, ENOUGH_STEPS)), min(epoch, risk.n), FEWEST_STEPS))


@np.errstate(over="ignore", invalid="ignore")
def _run_ratio(risk: Risk, sampler: Sampler, step: float, best: Floats, spectrum: Spectrum, S: Floats) -> float:
    """The mean MSD or excess risk of short runs from the minimiser over the predicted one, whichever is larger."""
    (curvatures, basis), steps = spectrum, _run_length(risk, sampler)
    every = math.ceil(steps * RUNS * best.size / RECORDED_NUMBERS)
    runs = sgd(
        risk, best, sampler._copy(RUN_KEY, 0), step, steps=steps, runs=RUNS, record_every=every, record_path=True
    )
    if runs.diverged.any():
        return math.inf
    seen = np.mean(product((np.asarray(runs.path) - best).reshape(-1, best.size), basis) ** 2, axis=0)
    return float(max(seen.sum() / S.trace(), curvatures @ seen / (curvatures @ S.diagonal())))


def _diverges_from_zero(risk: Risk, sampler: Sampler, step: float) -> bool:
    if undisturbed(risk)._spec.bounded_slope:
        return False
    steps = _run_length(risk, sampler)
    runs = sgd(risk, np.zeros(risk.w_shape), sampler._copy(RUN_KEY, 0), step, steps=steps, runs=RUNS)
    return bool(runs.diverged.any())


def objection(
    risk: Risk, sampler: Sampler, step: float, max_step: float, best: Floats, spectrum: Spectrum, S: Floats
) -> str | None:
    """Why runs would not settle at the error covariance S of the linearised recursion; None if they should."""
    curvatures, basis = spectrum
    scale = abs(risk.value(best)) + squared_norm(np.sqrt(curvatures) * (best.ravel() @ basis))
    if curvatures @ S.diagonal() > RESOLVED * scale:
        if _probed_error(risk, sampler, best, spectrum, S, 1 / (1 - step / max_step)) > math.log(PROBED_FACTOR):
            return "the loss is far from quadratic at the distance where runs would hover"
        if not _run_ratio(risk, sampler, step, best, spectrum, S) <= RUN_FACTOR:
            return "trial runs stray much further than the curvature at the minimiser explains"
        # A burst too rare for short runs can still dominate the mean. A longer step makes it far more frequent.
        longer = min(2 * step, (3 * step + max_step) / 4)
        if not _run_ratio(risk, sampler, longer, best, spectrum, S) <= BURST_FACTOR:
            return "trial runs with a slightly longer step stray very far, so rare bursts are likely"
    return "trial runs from w = 0 diverge" if _diverges_from_zero(risk, sampler, step) else None
