"""The sampling parameters that give the least noise at one point."""

import math
from dataclasses import dataclass

import numpy as np

from .._core.aliases import ArrayLike, Floats, Indices
from .._core.arguments import as_integer, as_real
from .._core.results import Result
from ..gradients.cloud import Cloud
from ..gradients.labels import encode_labels
from ..gradients.lazy import BLOCK_NUMBERS, Gradients, as_gradients, blocks
from ..gradients.statistics import centred_cloud, measure, moments
from ..risks.curvature import Design
from ..risks.linear import LinearRisk


def as_mix(mix: float) -> float:
    if as_real(mix, "mix") > 1:
        raise ValueError(f"mix must be at most 1, not {mix}")
    return float(mix)


def optimal_weights(g: Gradients | ArrayLike, *, mix: float) -> Floats:
    """The probabilities for `Importance` with least variance, mixed with a share `mix` of uniform ones.

    They follow the gradients' norms. With `mix=0` a row whose gradient vanishes is never drawn, which is
    unbiased at this point only; any positive `mix` is safe everywhere.
    """
    mix, norms = as_mix(mix), as_gradients(g).norms()
    total = norms.sum()
    if not total:
        return np.full(len(norms), 1 / len(norms))
    norms *= (1 - mix) / total
    norms += mix / len(norms)
    return norms


def optimal_poisson(g: Gradients | ArrayLike, batch_size: float, *, mix: float) -> Floats:
    """The probabilities for `Poisson.from_probabilities` with least variance, mixed as in `optimal_weights`.

    They follow the gradients' norms up to a cap of 1, and add up to `batch_size`. If fewer rows than that have a
    gradient, all of those are kept and the other rows share the rest.
    """
    size, mix, g = as_real(batch_size, "batch_size", True), as_mix(mix), as_gradients(g)
    n = g.shape[0]
    if size > n:
        raise ValueError(f"batch_size is {batch_size}, but there are only {n} rows to draw from")
    norms = g.norms()
    active = int(np.count_nonzero(norms))
    if active <= size:
        best = np.where(norms > 0, 1, (size - active) / max(n - active, 1))
    else:
        # With the k largest rows capped, the others are scaled by (size - k) / (their total). The largest
        # of these candidates is the right one.
        totals = np.cumsum(np.sort(norms))[::-1][: math.ceil(size)]
        with np.errstate(over="ignore"):
            best = np.minimum(norms / np.min(totals / (size - np.arange(len(totals)))), 1)
    mixed: Floats = np.minimum((1 - mix) * best + mix * size / n, 1)
    return mixed


def neyman_allocation(g: Gradients | ArrayLike, labels: ArrayLike, batch_size: int) -> Indices:
    """The `allocation` for `Stratified` with least variance: a count for each label, in their sorted order.

    The counts follow each stratum's size times the root of its variance. Among whole numbers from 1 to the
    stratum's size, they are the exact optimum.
    """
    g, codes = as_gradients(g), encode_labels(labels, "labels")[1]
    if len(codes) != g.shape[0]:
        raise ValueError(f"labels has {len(codes)} entries, but there are {g.shape[0]} rows")
    sizes = np.bincount(codes)
    spare = as_integer(batch_size, "batch_size", len(sizes), len(codes)) - len(sizes)
    members = np.split(np.argsort(codes, kind="stable"), np.cumsum(sizes)[:-1])
    # A stratum adds cost / count, less a constant, to the variance; so each further row gains less than the last.
    costs = [measure(g, rows).variance * (len(rows) / len(codes)) ** 2 * len(rows) for rows in members]
    room = np.minimum(sizes - 1, spare)
    owners = np.repeat(np.arange(len(sizes)), room)
    held = 1.0 + np.arange(len(owners)) - (np.cumsum(room) - room)[owners]
    gains = (costs / np.maximum(sizes - 1, 1))[owners] / (held * (held + 1))
    # Among equal gains, as in strata without variance, the emptiest stratum goes first.
    chosen = np.lexsort((held / sizes[owners], -gains))[:spare]
    return 1 + np.bincount(owners[chosen], minlength=len(sizes))


@dataclass(frozen=True, eq=False, repr=False)
class ControlVariate(Result):
    """Variances of the rows of `g - c * anchor`. A uniform sampler's `variance_factor` turns each into E‖noise‖².

    `variance` is the least, reached at c = `coefficient`; `svrg_variance` has c = 1, and `plain_variance` c = 0.
    """

    coefficient: float
    variance: float
    svrg_variance: float
    plain_variance: float


def _variance_of_difference(g: Gradients, h: Gradients, factor: float) -> float:
    """The variance of the rows of g - factor * h."""
    if g._source is h._source and isinstance(g._source, LinearRisk):
        # Both are multiples of the same rows of X, which may be sparse.
        rows, residuals = Gradients(Design(g._source), None, None), g._residuals(None) - factor * h._residuals(None)
        return sum(Cloud(rows, None, 1 / len(r), np.ascontiguousarray(r)).centred()[1] for r in residuals.T)
    first, second = (centred_cloud(side, None, measure(side))._replace(weight=1.0) for side in (g, h))
    return moments(
        first._replace(rows=block).matrix() - factor * second._replace(rows=block).matrix()
        for _, block in blocks(None, g.shape[0], max(1, BLOCK_NUMBERS // g.shape[1]))
    ).variance


def control_variate(g: Gradients | ArrayLike, anchor: Gradients | ArrayLike) -> ControlVariate:
    """How much noise is saved by subtracting from `g` a multiple of the same rows' gradients at an anchor.

    The estimate `batch mean of (g - c * anchor) + c * (mean of anchor)` is unbiased for any c. SVRG takes c = 1.
    """
    g, h = as_gradients(g), as_gradients(anchor)
    if g.shape != h.shape:
        raise ValueError(f"anchor has shape {h.shape}, but g has {g.shape}")
    if hasattr(g, "_moments") or hasattr(h, "_moments"):
        raise TypeError("g and anchor must be arrays or the gradients of a LinearRisk whose rows are in this process")
    plain, anchored = measure(g).variance, measure(h).variance
    svrg = _variance_of_difference(g, h, 1.0)
    if not (plain and anchored):
        return ControlVariate(0.0, plain, svrg, plain)
    # At equal variances, the difference gives 1 - correlation without cancellation, however close it is to 0.
    balance = math.copysign(math.sqrt(plain) / math.sqrt(anchored), plain + anchored - svrg)
    shortfall = _variance_of_difference(g, h, balance) / (2 * plain)
    return ControlVariate(balance * (1 - shortfall), max(plain * shortfall * (2 - shortfall), 0.0), svrg, plain)
