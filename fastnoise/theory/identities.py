"""Results on batches of fixed gradients that no sampler computes for itself. `known` is `moments(g)`."""

import math
from collections.abc import Sequence

import numpy as np

from .._core.runtime.aliases import ArrayLike, Floats
from .._core.runtime.arguments import as_floats, as_integer
from .._core.simd.small_sums import squared_norm
from ..gradients.statistics import Moments
from ..sampling.noise_law import Noise
from ..sampling.without_replacement import as_subset_sizes, subset_factor


def estimate_second_moment(known: Moments, noise: Noise) -> float:
    """E‖estimate‖², for the batch whose noise this is."""
    return squared_norm(known.mean) + 2 * float(np.sum(known.mean * noise.mean)) + noise.second_moment


def sum_of_subset_means(known: Moments, batch_size: int) -> Floats:
    """The mean gradients of all subsets of `batch_size` rows, added up."""
    n, size = as_subset_sizes(known.n, batch_size)
    return math.comb(n - 1, size - 1) * n / size * known.mean


def weighted_draws_factor(n: int, weights: ArrayLike) -> float:
    """The covariance of `sum(weights[j] * draw j)`, without replacement from n rows, over that of one row."""
    a = as_floats(weights, "weights").ravel()
    n, size = as_integer(n, "n", 2), as_integer(len(a), "the number of weights", 1, n)
    # Unlike n sum(a²) - sum(a)², this does not cancel for nearly equal weights.
    return float(n * squared_norm(a - a.mean()) + (n - size) * size * a.mean() ** 2) / (n - 1)


def mean_square_bias(known: Moments, used: int) -> float:
    """The squared bias of a reshuffled batch after `used` rows of its epoch, averaged over which they are."""
    return subset_factor(known.n, known.n - as_integer(used, "used", 0, known.n - 1)) * known.variance


def least_importance_variance(known: Moments, norms: Floats) -> float:
    """The variance of one draw under `optimal_weights(g, mix=0)`, from `g.norms()`."""
    return max(float(norms.mean()) ** 2 - squared_norm(known.mean), 0.0)


def defensive_importance_bound(known: Moments, norms: Floats, mix: float) -> float:
    """The most that the variance of one draw under `optimal_weights(g, mix=mix)` can be, for 0 < mix < 1."""
    if not 0 < mix < 1:
        raise ValueError(f"mix must lie between 0 and 1, not {mix}")
    return float(min(norms.mean() ** 2 / (1 - mix), np.mean(norms**2) / mix)) - squared_norm(known.mean)


def neyman_variance(strata: Sequence[Moments], batch_size: float) -> float:
    """The least E‖noise‖² that real-valued counts can reach, drawing with replacement inside each stratum."""
    n = sum(stratum.n for stratum in strata)
    return sum(stratum.n / n * math.sqrt(stratum.variance) for stratum in strata) ** 2 / batch_size
