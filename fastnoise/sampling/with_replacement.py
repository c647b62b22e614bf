"""Independent uniform rows."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from .._core.random.schemes import Independent
from .._core.runtime.aliases import Seed
from .._core.runtime.arguments import as_integer
from ..gradients.lazy import Gradients
from ..gradients.statistics import Moments
from .bound_law import CENTRED_FOURTH, Premises, Row, Weighting, batch_fourth_factor, uniform_bounds
from .noise_law import Noise, batch_mean_noise
from .sampler import Sampler, combinations_within

# Longer batches are not enumerated, even of one row.
LONGEST_ENUMERATED = 100


def independent_factor(n: int, b: int) -> float:
    """The covariance of the mean of b independent draws, over that of one."""
    return 1 / b


def independent_noise(draw: Moments, batch_size: int, covariance: bool, fourth: bool) -> Noise:
    """The noise of the mean of independent draws, each with these moments."""
    fourth_factors = (1 / batch_size**3, (batch_size - 1) / batch_size**3)
    return batch_mean_noise(draw, 1 / batch_size, fourth_factors, covariance, fourth)


def independent_outcomes(chances: Mapping[int, float], batch_size: int) -> Iterable[tuple[Sequence[int], float]]:
    """Every multiset of independent draws, with its multinomial probability."""
    for batch in itertools.combinations_with_replacement(chances, batch_size):
        terms = (chances[row] ** times / math.factorial(times) for row, times in Counter(batch).items())
        yield batch, math.factorial(batch_size) * math.prod(terms)


def few_multisets(n: int, batch_size: int, limit: int) -> bool:
    return batch_size <= LONGEST_ENUMERATED and bool(combinations_within(n + batch_size - 1, batch_size, limit))


class WithReplacement(Sampler):
    """Batches of `batch_size` independent, uniform rows out of `n`."""

    name = "with-replacement"
    replaces = True

    def __init__(self, n: int, batch_size: int, *, rng: Seed = None) -> None:
        batch_size = as_integer(batch_size, "batch_size", 1)
        super().__init__(Independent(as_integer(n, "n", 1), batch_size), batch_size, rng)

    @property
    def variance_factor(self) -> float:
        """The noise's covariance over that of one gradient: 1 / batch_size."""
        return independent_factor(self.n, self.batch_size)

    def noise_from_moments(self, known: Moments, covariance: bool, fourth: bool) -> Noise:
        return independent_noise(known, self.batch_size, covariance, fourth)

    def noise_bounds(self, premises: Premises) -> tuple[Row, Row | None]:
        return uniform_bounds(premises, self.variance_factor)

    def fourth_terms(self, g: Gradients) -> tuple[float, float]:
        return CENTRED_FOURTH * batch_fourth_factor(self.batch_size), self.noise(g, False, True).fourth_moment or 0.0

    def weighting(self) -> Weighting:
        return Weighting(self.variance_factor / self.n, self.variance_factor)

    def enumerate(self, limit: int) -> Iterable[tuple[Sequence[int], float]] | None:
        if not few_multisets(self.n, self.batch_size, limit):
            return None
        return independent_outcomes(dict.fromkeys(range(self.n), 1 / self.n), self.batch_size)
