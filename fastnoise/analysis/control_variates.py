"""How much noise is saved by subtracting the same rows' gradients at another point, as SVRG does."""

import math
from dataclasses import dataclass

import numpy as np

from .._core.aliases import ArrayLike
from .._core.results import Result
from ..gradients.cloud import Cloud
from ..gradients.lazy import BLOCK_NUMBERS, Gradients, as_gradients, blocks
from ..gradients.statistics import centred_cloud, measure, moments
from ..risks.curvature import Design
from ..risks.linear import LinearRisk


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
