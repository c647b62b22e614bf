"""For each scheme that a noise sweep knows by name: its sampler, and its noise at every batch size at once."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._core.runtime.aliases import Array, Seed
from .._core.simd.small_sums import squared_norm
from ..analysis.exact import noise
from ..analysis.variance_reduction import optimal_weights
from ..gradients.lazy import Gradients
from ..gradients.statistics import Moments, measure
from ..sampling.importance import Importance
from ..sampling.poisson import Poisson, poisson_factor
from ..sampling.reshuffling import Reshuffling
from ..sampling.sampler import Sampler
from ..sampling.stratified import Stratified, apportion
from ..sampling.with_replacement import WithReplacement, independent_factor
from ..sampling.without_replacement import WithoutReplacement, subset_factor

# The share of uniform probabilities in importance sampling, unless the user gives another.
DEFAULT_MIX = 0.1

# The few numbers about one point's gradients that give a scheme's noise at any batch size.
Summary = dict[str, Any]
# Batch sizes, and the second moment of the noise at each.
Curve = tuple[list[int], list[float]]


class SchemeOptions(NamedTuple):
    """What the schemes that are not uniform are built from."""

    mix: float = DEFAULT_MIX
    strata: Array | None = None


class SweptScheme(NamedTuple):
    sampler: Callable[[Gradients, int, SchemeOptions, Seed], Sampler]
    # It leaves out the batch sizes that the scheme cannot draw from n rows.
    curve: Callable[[Summary, int, list[int]], Curve]
    # None if the summary of the moments serves, which all such schemes share.
    summary: Callable[[Gradients, SchemeOptions], Summary] | None = None
    needs_strata: bool = False


def moments_summary(known: Moments) -> Summary:
    return {"variance": known.variance, "squared_mean": squared_norm(known.mean)}


def _uniform(kind: Callable[..., Sampler]) -> Callable[[Gradients, int, SchemeOptions, Seed], Sampler]:
    return lambda g, batch_size, options, rng: kind(g.shape[0], batch_size, rng=rng)


def _scaled(factor: Callable[[int, int], float], spread: float, n: int, batch_sizes: list[int]) -> Curve:
    if not math.isfinite(spread):
        raise ValueError("the noise overflows float64; rescale the gradients")
    return batch_sizes, [factor(n, b) * spread for b in batch_sizes]


def _independent_curve(summary: Summary, n: int, batch_sizes: list[int]) -> Curve:
    return _scaled(independent_factor, summary["variance"], n, batch_sizes)


def _subset_curve(summary: Summary, n: int, batch_sizes: list[int]) -> Curve:
    return _scaled(subset_factor, summary["variance"], n, [b for b in batch_sizes if b <= n])


def _poisson_curve(summary: Summary, n: int, batch_sizes: list[int]) -> Curve:
    return _scaled(poisson_factor, summary["variance"] + summary["squared_mean"], n, [b for b in batch_sizes if b <= n])


def _importance(g: Gradients, batch_size: int, options: SchemeOptions, rng: Seed) -> Sampler:
    return Importance(optimal_weights(g, mix=options.mix), batch_size, rng=rng)


def _importance_summary(g: Gradients, options: SchemeOptions) -> Summary:
    # Only rows without a gradient can have weight zero, so a draw has no bias.
    return {"variance": noise(g, _importance(g, 1, options, 0)).second_moment}


def _stratified(g: Gradients, batch_size: int, options: SchemeOptions, rng: Seed) -> Sampler:
    return Stratified(options.strata, batch_size, rng=rng)


def _strata_summary(g: Gradients, options: SchemeOptions) -> Summary:
    groups = [measure(g, rows) for rows, _ in Stratified(options.strata, g.shape[0], rng=0)._groups()]
    return {"sizes": [known.n for known in groups], "variances": [known.variance for known in groups]}


def _stratified_curve(summary: Summary, n: int, batch_sizes: list[int]) -> Curve:
    sizes = np.array(summary["sizes"])
    spreads = (sizes / n) ** 2 * summary["variances"]
    possible = [b for b in batch_sizes if len(sizes) <= b <= n]
    factors = (list(map(subset_factor, summary["sizes"], apportion(sizes, b).tolist())) for b in possible)
    return possible, [float(np.sum(spreads * row)) for row in factors]


SWEPT = {
    "with-replacement": SweptScheme(_uniform(WithReplacement), _independent_curve),
    "without-replacement": SweptScheme(_uniform(WithoutReplacement), _subset_curve),
    "reshuffling": SweptScheme(_uniform(Reshuffling), _subset_curve),
    "poisson": SweptScheme(_uniform(Poisson), _poisson_curve),
    "importance": SweptScheme(_importance, _independent_curve, _importance_summary),
    "stratified": SweptScheme(_stratified, _stratified_curve, _strata_summary, needs_strata=True),
}
SCHEMES = tuple(SWEPT)
