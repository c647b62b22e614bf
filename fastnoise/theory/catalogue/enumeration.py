"""Every batch of a scheme with its probability, written from the scheme's definition and not from its sampler."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..._core.runtime.aliases import Array, Floats
from ...sampling.importance import Importance
from ...sampling.poisson import Poisson
from ...sampling.sampler import Sampler
from ...sampling.stratified import Stratified
from ...sampling.with_replacement import WithReplacement
from ...sampling.without_replacement import WithoutReplacement


class Law(NamedTuple):
    """With the probability `probabilities[k]`, the estimate is `factors[k] @ q` for the gradients q."""

    probabilities: Floats
    factors: Floats

    def average(self, values: Floats) -> Floats:
        """The expectation of what has one value for each batch."""
        mean: Floats = np.tensordot(self.probabilities, values, 1)
        return mean

    def noises(self, q: Floats) -> Floats:
        noises: Floats = self.factors @ q - q.mean(0)
        return noises

    def moment(self, q: Floats, power: int = 2) -> float:
        """E‖noise‖ to this power."""
        return float(self.probabilities @ np.linalg.norm(self.noises(q), axis=1) ** power)

    def products(self, q: Floats) -> Floats:
        """E noise noise'."""
        noises = self.noises(q)
        return noises.T * self.probabilities @ noises


def summed(parts: Iterable[Law]) -> Law:
    """The sum of independent estimates."""
    total, *others = parts
    for part in others:
        factors = (total.factors[:, None] + part.factors).reshape(-1, part.factors.shape[1])
        total = Law(np.outer(total.probabilities, part.probabilities).ravel(), factors)
    return total


def subsets(n: int, size: int, rows: Iterable[int] | None = None, weight: float = 1.0) -> Law:
    """`weight` times the mean of a uniform subset of `rows`, or of all n rows."""
    members = np.array(list(itertools.combinations(range(n) if rows is None else rows, size)))
    return Law(np.full(len(members), 1 / len(members)), np.eye(n)[members].mean(1) * weight)


def strata_with_replacement(labels: Array, counts: Sequence[int]) -> Law:
    n, groups = len(labels), [np.flatnonzero(labels == label) for label in np.unique(labels)]
    draws = [[subsets(n, 1, rows, len(rows) / n / k)] * k for rows, k in zip(groups, counts, strict=True)]
    return summed(itertools.chain(*draws))


class Scheme(NamedTuple):
    """The library's sampler, and the law that it is meant to have."""

    sampler: Sampler
    law: Law


def with_replacement(n: int, size: int) -> Scheme:
    return Scheme(WithReplacement(n, size, rng=0), summed([subsets(n, 1, weight=1 / size)] * size))


def without_replacement(n: int, size: int) -> Scheme:
    return Scheme(WithoutReplacement(n, size, rng=0), subsets(n, size))


def importance(weights: Floats, size: int) -> Scheme:
    n, rows = len(weights), np.flatnonzero(weights)
    p = weights[rows] / weights.sum()
    return Scheme(Importance(weights, size, rng=0), summed([Law(p, np.eye(n)[rows] / (size * n * p[:, None]))] * size))


def poisson(pi: Floats) -> Scheme:
    n = len(pi)
    coins = (
        Law(np.array([1 - pi[i], pi[i]]), np.outer([0, 1 / (n * pi[i])], np.eye(n)[i])) for i in np.flatnonzero(pi)
    )
    return Scheme(Poisson.from_probabilities(pi, rng=0), summed(coins))


def uniform_poisson(n: int, size: float) -> Scheme:
    return Scheme(Poisson(n, size, rng=0), poisson(np.full(n, size / n)).law)


def stratified(labels: Array, counts: Sequence[int]) -> Scheme:
    n, groups = len(labels), [np.flatnonzero(labels == label) for label in np.unique(labels)]
    law = summed(subsets(n, k, rows, len(rows) / n) for rows, k in zip(groups, counts, strict=True))
    return Scheme(Stratified(labels, sum(counts), allocation=counts, rng=0), law)
