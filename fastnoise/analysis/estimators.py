"""The noise scale, estimated from part of the data, with a confidence interval."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from .._core.aliases import ArrayLike, Floats, Indices
from .._core.arguments import as_integer, as_real
from .._core.resources import require_memory
from .._core.results import Result
from .._core.small_sums import squared_norm
from ..gradients.lazy import BLOCK_NUMBERS, Gradients, as_gradients, blocks
from ..gradients.statistics import Moments, _is_chunked, measure
from ..sampling.without_replacement import subset_factor

# The jackknife leaves out one of this many groups of rows at a time.
GROUPS = 32
FEWEST_ROWS = 4


@dataclass(frozen=True, eq=False, repr=False)
class NoiseScaleEstimate(Result):
    """An estimate of variance / ‖mean‖², which lies between `low` and `high` with a probability of about `level`.

    `variance` and `squared_mean` are unbiased, so the second can be negative. Then `value` is infinite, and `high`
    is infinite whenever the mean cannot be told from 0. `count` is the number of rows or updates used.
    """

    value: float
    low: float
    high: float
    level: float
    variance: float
    squared_mean: float
    count: int


def _as_level(level: float) -> float:
    if as_real(level, "level", True) >= 1:
        raise ValueError(f"level must lie between 0 and 1, not {level}")
    return float(level)


def _ratio(variance: float, squared_mean: float) -> float:
    return 0.0 if variance <= 0 else variance / squared_mean if squared_mean > 0 else math.inf


def _factor(population: int | None, size: int) -> float:
    return 1 / size if population is None else subset_factor(population, size)


def _student(degrees: float, level: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees, (1 + level) / 2))


def _measure(g: Gradients, rows: Indices) -> Moments:
    try:
        return measure(g, rows)
    except ValueError:
        # An earlier row may be bad too.
        g._blame(None)


def _group_moments(chunks: ArrayLike) -> list[Moments]:
    """The moments of random groups of rows, which do not depend on how the rows are cut into chunks."""
    groups: dict[int, Moments] = {}
    rng, seen = np.random.default_rng(0), 0
    for number, chunk in enumerate(chunks):
        if tuple(getattr(chunk, "shape", ()))[:1] == (0,):
            continue
        try:
            g = as_gradients(chunk)
            if hasattr(g, "_moments"):
                raise TypeError("these gradients are a whole population; `moments(g).noise_scale` is exact for them")
            require_memory((GROUPS + 8.0) * g.shape[1], f"the means of {GROUPS} groups of gradients")
            if groups and groups[0].mean.size != g.shape[1]:
                raise ValueError(f"the gradients have {g.shape[1]} entries, but earlier ones had {groups[0].mean.size}")
            for place, rows in blocks(None, g.shape[0], BLOCK_NUMBERS):
                # Random groups, since the rows may be sorted; but first one row for each.
                counted = seen + np.arange(len(rows))
                homes = np.where(counted < GROUPS, counted, rng.random(len(rows)) * GROUPS).astype(np.int8)
                for home in np.unique(homes).tolist():
                    found = _measure(g, place.start + np.flatnonzero(homes == home))
                    groups[home] = replace(groups[home] + found if home in groups else found, _parts=None)
                seen += len(rows)
        except (TypeError, ValueError) as error:
            raise type(error)(f"in chunk {number}: {error}") from None
    return list(groups.values())


def _unbiased(n: int, mean: Floats, scatter: float, population: int | None) -> tuple[float, float]:
    """The population's variance and ‖mean‖², from a subsample's mean and its sum of squared deviations."""
    variance = max(scatter, 0) / (n - 1) * (1 if population is None else (population - 1) / population)
    return variance, squared_norm(mean) - _factor(population, n) * variance


def _signal_interval(observed: float, floor: float, spread: float, tail: float) -> tuple[float, float]:
    """Bounds on s, if `observed` is `spread` times a noncentral chi-square whose mean is (floor + s) / spread."""
    from scipy.optimize import brentq
    from scipy.special import chndtr, ndtr

    x, degrees = observed / spread, floor / spread

    def chance_below(signal: float) -> float:
        # SciPy's series is slow for large arguments, where the law is normal.
        if x > 1e6:
            return float(ndtr((x - degrees - signal) / math.sqrt(2 * degrees + 4 * signal + 1)))
        return float(chndtr(x, degrees, signal))

    def solve(chance: float) -> float:
        if chance_below(0) <= chance:
            return 0.0
        return spread * float(brentq(lambda signal: chance_below(signal) - chance, 0, (math.sqrt(x) + 40) ** 2))

    return solve(1 - tail), solve(tail)


def estimate_noise_scale(
    chunks: Gradients | ArrayLike, *, population: int | None = None, level: float = 0.95
) -> NoiseScaleEstimate:
    """The noise scale of a population, from the per-sample gradients of a random subsample.

    `chunks` is an array of gradients or an iterable of such arrays, which is read once. Its rows were drawn
    independently, or without replacement from `population` rows. The interval comes from a jackknife, so it
    knows nothing of rare huge gradients that the subsample missed.
    """
    from scipy.special import ndtr

    level = _as_level(level)
    population = None if population is None else as_integer(population, "population", 1)
    groups = _group_moments(chunks if _is_chunked(chunks) else [chunks])
    n = sum(group.n for group in groups)
    if population is not None and n > population:
        raise ValueError(f"chunks has {n} rows, more than the population of {population} that they were drawn from")
    if n < FEWEST_ROWS and n != population:
        raise ValueError(f"chunks has {n} rows, but an estimate needs at least {FEWEST_ROWS}")
    total = sum(groups[1:], groups[0])
    if n == population or total.variance == 0:
        exact = total.noise_scale
        return NoiseScaleEstimate(exact, exact, exact, level, total.variance, squared_norm(total.mean), n)
    variance, squared_mean = _unbiased(n, total.mean, n * total.variance, population)
    if not math.isfinite(squared_mean):
        raise ValueError("the squared mean of the gradients overflows float64; rescale them")

    # The reciprocal, signal = ‖mean‖² / variance, stays finite when the mean vanishes.
    signal, floor = max(squared_mean / variance, 0), _factor(population, n)
    influences = []
    for group in groups:
        rest, gap = n - group.n, group.mean - total.mean
        scatter = n * total.variance - group.n * (group.variance + n / rest * squared_norm(gap))
        without = _unbiased(rest, total.mean - group.n / rest * gap, scatter, population)
        influences.append(rest / n * ((without[1] - squared_mean) - signal * (without[0] - variance)) / variance)
    error = float(np.var(influences, ddof=1)) * len(groups) * (1 if population is None else 1 - n / population)
    # Evenly spread noise is the least that the error can be, whatever the jackknife happened to see.
    spread = max(error / (2 * floor + 4 * signal), floor / total.mean.size)
    tail = max(float(ndtr(-_student(len(groups) - 1, level))), 1e-15)
    least, most = _signal_interval(squared_norm(total.mean) / variance, floor, spread, tail)
    value = _ratio(variance, squared_mean)
    # A mean that is shorter than noise alone explains must not rule out every finite scale.
    most = max(most, _signal_interval(floor, floor, spread, tail)[1])
    low, high = min(_ratio(1, most), value), max(_ratio(1, least), value)
    return NoiseScaleEstimate(value, low, high, level, variance, squared_mean, n)


class NoiseScaleEstimator:
    """Estimates the noise scale inside a training loop, from the squared norms of two batch sizes' mean gradients.

    At each step, pass both norms at the same weights to `update`. The small batch may be part of the big one, as
    with gradient accumulation or several devices. Rows are drawn independently, or without replacement from
    `population` rows. With `half_life`, an update's weight halves after that many more, which tracks a model
    that is still changing.
    """

    def __init__(
        self,
        small_batch: int,
        big_batch: int,
        *,
        population: int | None = None,
        level: float = 0.95,
        half_life: float | None = None,
    ) -> None:
        small = as_integer(small_batch, "small_batch", 1)
        big = as_integer(big_batch, "big_batch", small + 1)
        population = None if population is None else as_integer(population, "population", big)
        self._factors = _factor(population, small), _factor(population, big)
        self._level = _as_level(level)
        self._decay = 1.0 if half_life is None else 0.5 ** (1 / as_real(half_life, "half_life", True))
        if self._decay < 0.5:
            raise ValueError(f"half_life must be at least 1, not {half_life}")
        self._count, self._weight, self._squared_weight = 0, 0.0, 0.0
        # Of the pairs (variance, squared mean), in units of the first norm so that their squares stay in range.
        self._unit, self._mean, self._scatter = 0.0, np.zeros(2), np.zeros((2, 2))

    def update(self, small_squared_norm: float, big_squared_norm: float) -> None:
        """Add one step. With several small batches, pass the mean of their squared norms."""
        small, big = as_real(small_squared_norm, "small_squared_norm"), as_real(big_squared_norm, "big_squared_norm")
        (first, second), unit = self._factors, self._unit or max(small, big)
        weight = self._decay * self._weight + 1
        with np.errstate(over="ignore", invalid="ignore"):
            gap = np.array([small - big, first * big - second * small]) / (unit or 1) / (first - second) - self._mean
            scatter = self._decay * self._scatter + (1 - 1 / weight) * np.outer(gap, gap)
        if not np.isfinite(scatter).all():
            raise ValueError(f"the squared norms {small} and {big} are so far above the first that float64 overflows")
        self._unit, self._mean, self._scatter = unit, self._mean + gap / weight, scatter
        self._count, self._weight = self._count + 1, weight
        self._squared_weight = self._decay**2 * self._squared_weight + 1

    def estimate(self) -> NoiseScaleEstimate:
        """The ratio of the averages so far, with Fieller's interval. After one update that is 0 to infinity."""
        if not self._count:
            raise ValueError("there is nothing to estimate from before the first update")
        variance, squared_mean = self._mean.tolist()
        value, low, high = _ratio(variance, squared_mean), 0.0, math.inf
        if self._count > 1:
            degrees = self._weight**2 / self._squared_weight - 1
            errors = self._scatter / (self._weight * degrees) * _student(degrees, self._level) ** 2
            # The scales S at which variance - S * squared_mean is within its error of 0: c - 2 b S + a S² <= 0.
            (c, b), (_, a) = (np.outer(self._mean, self._mean) - errors).tolist()
            root = b + math.sqrt(max(b * b - a * c, 0))
            low = min(_ratio(c, root), value)
            high = max(_ratio(root, a), value) if a > 0 and squared_mean > 0 else math.inf
        return NoiseScaleEstimate(
            value, low, high, self._level, variance * self._unit, squared_mean * self._unit, self._count
        )
