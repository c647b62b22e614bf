"""Checks a sampler's exact noise against its batches."""

import itertools
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._core.random.batches import Batches
from .._core.runtime.aliases import Array, ArrayLike, Floats
from .._core.runtime.arguments import as_integer
from .._core.simd.small_sums import squared_norm
from ..gradients.lazy import Gradients
from ..gradients.statistics import Moments, centred_rows, moments
from ..gradients.weighted_rows import WeightedRows
from ..sampling.sampler import Sampler, as_batches
from ..sampling.streaming import STREAM_ROWS
from .batch_noise import BLOCK_ROWS, BatchNoise, checked_repeats, largest_term
from .exact import checked_gradients
from .report import LOOSEST_TOLERANCE, Check, Report, judged
from .simulation import run_batches

MOST_ENUMERATED = 5000
# Correct code strays this many standard errors once in hundreds of millions of checks.
STANDARD_ERRORS = 6
AIMED_TOLERANCE, CONCLUSIVE_TOLERANCE = 0.04, 0.96 * LOOSEST_TOLERANCE
FEWEST_BATCHES, MOST_BATCHES = 200, 2_000_000
# In entries of X, and in multiplications for an exact fourth moment: about a second each.
SIMULATION_WORK, FOURTH_MOMENT_WORK = 2e9, 2e10
# A check that would be inconclusive may take this many times the work.
PATIENCE = 10
EPSILON = 2.0**-52


def norm(vector: Floats) -> float:
    return math.sqrt(squared_norm(vector))


class Observation(NamedTuple):
    method: str
    mean: Floats
    second_moment: float
    mean_tolerance: float = 0.0
    second_tolerance: float = 0.0


class Experiment:
    """One sampler on one set of gradients: the theory, and what its batches show."""

    def __init__(self, g: Gradients, known: Moments, sampler: Sampler, batches: int | None) -> None:
        # Theory and experiment must see the same state, whatever other threads do to the sampler.
        sampler = sampler.__copy__()
        self.g, self.known, self.sampler, self.batches = g, known, sampler, batches
        self.exact = sampler.law().noise(g, False, False)
        outcomes = sampler.law().enumerate(MOST_ENUMERATED)
        self.outcomes = None if outcomes is None else list(outcomes)

    def listed(self, start: int, stop: int) -> tuple[Batches, Floats]:
        batches, chances = zip(*(self.outcomes or [])[start:stop], strict=True)
        indices = np.fromiter(itertools.chain(*batches), np.int64)
        return Batches(indices, np.cumsum([0, *map(len, batches)])), np.array(chances)

    @cached_property
    def rounding(self) -> float:
        """How far rounding alone can move one batch's noise."""
        shift, drift, penalty = self.known.split_mean()
        size = norm(shift + drift) + math.sqrt(self.known.variance) + math.sqrt(self.exact.second_moment)
        if penalty is not None and not self.sampler.law().is_balanced:
            size += norm(penalty)
        return float(EPSILON * (50 + min(self.sampler.batch_size, 1e6)) * size)

    @cached_property
    def observed(self) -> Observation:
        return self._simulate() if self.outcomes is None else self._enumerate(len(self.outcomes))

    def _enumerate(self, count: int) -> Observation:
        noises = BatchNoise(self.g, self.known, self.sampler)
        mean, second = np.zeros(self.g.shape[1]), 0.0
        for start in range(0, count, noises.batches_per_block):
            batches, chances = self.listed(start, start + noises.batches_per_block)
            sums = noises.of(batches)._replace(weight=chances).sums()
            mean, second = mean + sums[0], second + sums[1]
        return Observation(f"enumeration of {count} batches", mean, second)

    def _exact_spread(self) -> float | None:
        """The standard deviation of the squared noise, if its exact value is cheap and within float64's range."""
        if not 1e-140 < (self.exact.second_moment or 1) < 1e140:
            return None
        rows, size = self.g.model.rows, self.g.shape[1]
        width = 20 * rows.entries_per_row * self.g.model.classes if WeightedRows(self.g).is_mostly_zero() else size
        if self.g.shape[0] != STREAM_ROWS and rows.n * width * min(rows.n, width) > FOURTH_MOMENT_WORK:
            return None
        fourth, second = self.sampler.law().noise(self.g, False, True).fourth_moment or 0.0, self.exact.second_moment
        return math.sqrt(max(fourth - second * second, 0))

    def _tolerances(self, count: int, spread: float, jump: float) -> tuple[float, float]:
        """For the mean and the second moment of `count` batches."""
        second = self.exact.second_moment
        if not second:
            return 0.0, 0.0
        # Bernstein's inequality: a rare large term is not covered by the standard error, so it counts in full.
        rare = STANDARD_ERRORS**2 / 3 / count
        return (
            STANDARD_ERRORS * math.sqrt(second / count) + rare * math.sqrt(jump),
            STANDARD_ERRORS * spread / math.sqrt(count) + rare * max(jump, 2 * spread),
        )

    def _enough_batches(self, spread: float, jump: float) -> int:
        second = self.exact.second_moment
        allowed = AIMED_TOLERANCE * second or math.inf
        wanted = max((STANDARD_ERRORS * spread / allowed) ** 2, 50 * jump / allowed, 5000)
        affordable = SIMULATION_WORK / BatchNoise(self.g, self.known, self.sampler).work_per_batch
        usual = max(min(wanted, affordable, MOST_BATCHES), FEWEST_BATCHES)
        most = max(min(PATIENCE * affordable, 5 * PATIENCE * MOST_BATCHES), usual)
        # More batches are drawn only if they settle something: the second moment, or else the mean.
        for which, scale in ((1, second), (0, 2 * math.sqrt(second))):
            count = usual
            while count <= most:
                if self._tolerances(int(count), spread, jump)[which] <= CONCLUSIVE_TOLERANCE * scale:
                    return int(count)
                count *= 1.25
        return int(usual)

    def _simulate(self) -> Observation:
        spread, jump = self._exact_spread(), largest_term(self.g, self.known, self.sampler)
        count = self.batches or self._enough_batches(2 * self.exact.second_moment if spread is None else spread, jump)
        found = run_batches(self.g, self.known, self.sampler, count)
        if spread is None:
            spread = found.second_moment_error * math.sqrt(count)
            is_loose = self._tolerances(count, spread, jump)[1] > LOOSEST_TOLERANCE * self.exact.second_moment
            if is_loose and not self.batches and (needed := self._enough_batches(spread, jump)) > count:
                count, found = needed, run_batches(self.g, self.known, self.sampler, needed)
                spread = found.second_moment_error * math.sqrt(count)
        tolerances = self._tolerances(count, spread, jump)
        return Observation(f"simulation of {count} batches", found.mean, found.second_moment, *tolerances)

    def mean_check(self, name: str, expected: Floats) -> Check:
        seen, scale = self.observed, math.sqrt(self.exact.second_moment)
        tolerance, difference = seen.mean_tolerance + self.rounding + 1e-11 * scale, norm(seen.mean - expected)
        # Beside the noise itself, a mean is pinned down much sooner than a second moment.
        return judged(
            name, norm(expected), norm(seen.mean), seen.method, tolerance, difference=difference, scale=2 * scale
        )

    def second_moment_check(self, name: str, expected: float, times: float = 1.0) -> Check:
        """Compare `expected` with `times` the observed second moment."""
        seen, second = self.observed, self.exact.second_moment
        tolerance = seen.second_tolerance + self.rounding * (self.rounding + 2 * math.sqrt(second)) + 1e-10 * second
        return judged(name, expected, times * seen.second_moment, seen.method, times * tolerance)

    def law_check(self, count: int) -> Check:
        """Enumeration takes the law on trust, so a chi-square test shows that real draws follow it."""
        listed, chances = self.listed(0, count)
        draws = int(max(min(50_000, 4e6 / self.sampler.batch_size), 1))
        order = np.argsort(known := _fingerprints(listed))
        seen = _fingerprints(as_batches(self.sampler.law().repeats().draw(draws)))
        places = order[np.minimum(np.searchsorted(known[order], seen), count - 1)]
        # Outcomes are pooled, rarest first, until each pool expects enough draws.
        by_chance = np.argsort(chances)
        before = np.cumsum(chances[by_chance]) - chances[by_chance]
        pools = np.empty(count, np.int64)
        pools[by_chance] = np.unique(np.minimum(before * draws // 50, max(draws // 50 - 2, 0)), return_inverse=True)[1]
        expected = np.bincount(pools, chances) * draws
        statistic = float(np.sum((np.bincount(pools[places], minlength=len(expected)) - expected) ** 2 / expected))
        freedom = len(expected) - 1
        tolerance = STANDARD_ERRORS * math.sqrt(2 * freedom) + STANDARD_ERRORS**2
        observed = statistic if (known[places] == seen).all() else math.inf
        return judged("draws-follow-the-law", freedom, observed, f"chi-square of {draws} draws", tolerance, scale=0)

    def repeats_check(self) -> Check:
        """Among many rows, a few repeats change the noise too little to measure, so they are counted."""
        sampler = self.sampler
        draws = int(max(min(BLOCK_ROWS / max(sampler.batch_size, 1), 2**62 // sampler.n), 1))
        drawn = as_batches(sampler.law().repeats().draw(draws))
        apart = np.sort(drawn.indices + np.repeat(np.arange(draws) * sampler.n, np.diff(drawn.offsets)))
        repeats = int(np.count_nonzero(apart[1:] == apart[:-1]))
        return judged("no-row-twice", 0, repeats, f"{draws} real batches", 0)


def _fingerprints(batches: Batches) -> Array:
    """A hash of each batch that ignores its order."""
    mixed = batches.indices.astype(np.uint64) + np.uint64(1)
    for _ in range(2):
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(29)
    return np.diff(np.concatenate([np.zeros(1, np.uint64), np.cumsum(mixed)])[batches.offsets])


def _lemma(name: str, experiment: Experiment) -> Check:
    """E‖sum of B centred gradients‖² = B (N - B) / (N (N - 1)) * sum ‖z‖²."""
    n, size = experiment.known.n, experiment.sampler.batch_size
    _, squares = centred_rows(experiment.g, None, experiment.known)._replace(weight=1.0).sums()
    factor = size * (n - size) / (n * (n - 1)) if size < n and experiment.known.variance else 0.0
    return experiment.second_moment_check(name, factor * squares, size * size)


def _epoch_start(name: str, experiment: Experiment) -> Check:
    sampler: Any = experiment.sampler
    start = sampler._at_epoch_start()
    if start.position != sampler.position:
        experiment = Experiment(experiment.g, experiment.known, start, experiment.batches)
    return experiment.mean_check(name, np.zeros(experiment.g.shape[1]))


def _epoch_sum(name: str, experiment: Experiment) -> Check:
    sampler: Any = experiment.sampler
    g, known = experiment.g, experiment.known
    total = sum(centred_rows(g, rows, known).sums()[0] for rows in sampler._whole_epoch())
    shift, drift, _ = known.split_mean()
    tolerance = 1e-12 * math.sqrt(known.variance) + 4 * EPSILON * norm(shift + drift)
    return judged(name, 0.0, norm(np.asarray(total)), "one real epoch", tolerance)


IDENTITIES: dict[str, Callable[[str, Experiment], Check]] = {
    "without-replacement-lemma": _lemma,
    "epoch-start-unbiased": _epoch_start,
    "epoch-sum-zero": _epoch_sum,
}


def checks_of(experiment: Experiment) -> Report:
    sampler, exact = experiment.sampler, experiment.exact
    mean_name, second_name = sampler.law().check_names()
    if mean_name == "unbiased" and exact.mean.any():
        mean_name = "bias-of-undrawable-rows"
    checks = [
        experiment.mean_check(mean_name, exact.mean),
        experiment.second_moment_check(second_name, exact.second_moment),
    ]
    checks += [IDENTITIES[name](name, experiment) for name in sampler.law().identities]
    if experiment.outcomes is not None:
        checks.append(experiment.law_check(len(experiment.outcomes)))
    elif not sampler.law().replaces:
        checks.append(experiment.repeats_check())
    return Report(tuple(checks))


def verify(g: Gradients | ArrayLike, sampler: Sampler, *, batches: int | None = None) -> Report:
    """Check the exact noise of the sampler's next batch, and its scheme's identities. The sampler stays put.

    If there are at most 5000 possible batches, all are listed, and real draws are tested against their
    probabilities. Otherwise `batches` real batches are drawn: by default enough to notice an error of 4%, within
    about a second. A check is inconclusive if it could overlook an error of 25%, as when rare rows dominate.
    By default up to ten times the work is spent where that avoids it. A report that settles nothing has not passed.
    """
    gradients = checked_gradients(g, sampler)
    count = None if batches is None else as_integer(batches, "batches", 2)
    checked_repeats(sampler, count or 0)
    return checks_of(Experiment(gradients, moments(gradients), sampler, count))
