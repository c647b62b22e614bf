"""A sampler of each scheme, with the parameters that the commands choose for it."""

from collections.abc import Iterator, Sequence

import numpy as np

from .._core.runtime.aliases import Array, Floats
from ..risks.linear import LinearRisk
from ..sampling.sampler import Sampler
from ..sweeps.swept_schemes import SCHEMES, SWEPT, SchemeOptions
from .output import Output


def strata_of(risk: LinearRisk) -> Array:
    """The classes, or else the quarters of the target."""
    y = np.asarray(risk.y)
    return y if risk.classes is not None else np.searchsorted(np.quantile(y, [0.25, 0.5, 0.75]), y)


def samplers(
    risk: LinearRisk, w: Floats, schemes: Sequence[str], sizes: Sequence[int], seed: int, output: Output
) -> Iterator[Sampler]:
    """Those that exist; `output` notes why the others do not. Importance sampling follows the gradients at `w`."""
    g, refusals = risk.gradients(w), []
    for scheme in schemes:
        options = SchemeOptions(strata=strata_of(risk) if SWEPT[scheme].needs_strata else None)
        for size in sizes:
            try:
                yield SWEPT[scheme].sampler(
                    g, size, options, np.random.default_rng([seed, SCHEMES.index(scheme), size])
                )
            except ValueError as error:
                refusals.append(f"no {scheme} batches: {error}")
                output.note(refusals[-1])
    if len(refusals) == len(schemes) * len(sizes):
        raise ValueError(refusals[0])
