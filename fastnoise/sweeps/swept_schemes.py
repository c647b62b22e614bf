"""How a noise sweep builds each scheme's sampler, and finds its noise at every batch size at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._core.random.grouping import group_rows
from .._core.runtime.aliases import Array, Seed
from .._core.simd.small_sums import squared_norm
from ..analysis.exact import noise
from ..analysis.variance_reduction import optimal_weights
from ..gradients.lazy import Gradients
from ..gradients.statistics import Moments, measure
from ..inputs.labels import encode_labels
from ..sampling.importance import Importance
from ..sampling.poisson import Poisson, poisson_factor
from ..sampling.registry import SAMPLERS
from ..sampling.reshuffling import Reshuffling
from ..sampling.sampler import Sampler
from ..sampling.stratified import Stratified, apportion
from ..sampling.with_replacement import WithReplacement, independent_factor
from ..sampling.without_replacement import WithoutReplacement, subset_factor

# The share of uniform probabilities in importance sampling, unless the user gives another.
DEFAULT_MIX = 0.1

# The few numbers about one point's gradients that give a scheme's noise at any batch size.
Summary = dict[str, Any]


class SchemeOptions(NamedTuple):
    """What the schemes that are not uniform are built from."""

    mix: float = DEFAULT_MIX
    strata: Array | None = None


def moments_summary(known: Moments) -> Summary:
    return {"variance": known.variance, "squared_mean": squared_norm(known.mean)}


@dataclass(frozen=True)
class SweptScheme:
    """A scheme whose noise is `factor(n, batch_size)` times a spread that is the same at all batch sizes."""

    kind: Callable[..., Sampler]
    factor: Callable[[int, int], float]
    replaces: bool = False
    # The entries of a summary that add up to the spread.
    spread: tuple[str, ...] = ("variance",)
    # Whether the summary of the moments serves, which all such schemes share.
    is_uniform = True
    needs_strata = False

    def sampler(self, g: Gradients, batch_size: int, options: SchemeOptions, rng: Seed) -> Sampler:
        return self.kind(g.shape[0], batch_size, rng=rng)

    def summary(self, g: Gradients, options: SchemeOptions) -> Summary:
        return moments_summary(measure(g))

    def curve(self, summary: Summary, n: int, batch_sizes: list[int]) -> dict[int, float]:
        """The second moment of the noise, at those batch sizes that can be drawn from n rows."""
        if not math.isfinite(spread := sum(summary[name] for name in self.spread)):
            raise ValueError("the noise overflows float64; rescale the gradients")
        return {b: self.factor(n, b) * spread for b in batch_sizes if self.replaces or b <= n}


class _Importance(SweptScheme):
    is_uniform = False

    def sampler(self, g: Gradients, batch_size: int, options: SchemeOptions, rng: Seed) -> Sampler:
        return self.kind(optimal_weights(g, mix=options.mix), batch_size, rng=rng)

    def summary(self, g: Gradients, options: SchemeOptions) -> Summary:
        # Only rows without a gradient can have weight zero, so a draw has no bias.
        return {"variance": noise(g, self.sampler(g, 1, options, 0)).second_moment}


class _Stratified(SweptScheme):
    is_uniform, needs_strata = False, True

    def sampler(self, g: Gradients, batch_size: int, options: SchemeOptions, rng: Seed) -> Sampler:
        return self.kind(options.strata, batch_size, rng=rng)

    def summary(self, g: Gradients, options: SchemeOptions) -> Summary:
        strata, codes = encode_labels(options.strata, "strata")
        members, bounds = group_rows(codes, len(strata))
        groups = [measure(g, rows) for rows in np.split(members, bounds[1:-1])]
        return {"sizes": [known.n for known in groups], "variances": [known.variance for known in groups]}

    def curve(self, summary: Summary, n: int, batch_sizes: list[int]) -> dict[int, float]:
        sizes = np.array(summary["sizes"])
        spreads = (sizes / n) ** 2 * summary["variances"]
        counts = ((b, apportion(sizes, b).tolist()) for b in batch_sizes if len(sizes) <= b <= n)
        return {b: float(np.sum(spreads * list(map(self.factor, summary["sizes"], row)))) for b, row in counts}


_SWEPT = (
    SweptScheme(WithReplacement, independent_factor, replaces=True),
    SweptScheme(WithoutReplacement, subset_factor),
    SweptScheme(Reshuffling, subset_factor),
    SweptScheme(Poisson, poisson_factor, spread=("variance", "squared_mean")),
    _Importance(Importance, independent_factor, replaces=True),
    _Stratified(Stratified, subset_factor),
)
SWEPT = {name: scheme for name, kind in SAMPLERS.items() for scheme in _SWEPT if scheme.kind is kind}
SCHEMES = tuple(SWEPT)
