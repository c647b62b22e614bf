"""A sampler of each scheme, with the parameters that the commands choose for it."""

from collections.abc import Iterator, Sequence
from functools import cached_property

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


class Samplers:
    """Importance sampling follows the gradients at `w`."""

    def __init__(self, risk: LinearRisk, w: Floats, seed: int) -> None:
        self.risk, self.g, self.seed = risk, risk.gradients(w), seed

    @cached_property
    def _strata(self) -> Array:
        return strata_of(self.risk)

    def _of(self, scheme: str, size: int) -> Sampler:
        options = SchemeOptions(strata=self._strata if SWEPT[scheme].needs_strata else None)
        rng = np.random.default_rng([self.seed, SCHEMES.index(scheme), size])
        return SWEPT[scheme].sampler(self.g, size, options, rng)

    def each(self, schemes: Sequence[str], sizes: Sequence[int], output: Output) -> Iterator[tuple[str, Sampler]]:
        """The samplers that exist. Why the others do not is noted in `output`."""
        refusals = []
        for scheme in schemes:
            for size in sizes:
                try:
                    sampler = self._of(scheme, size)
                except ValueError as error:
                    refusals.append(f"no {scheme} batches: {error}")
                    output.note(refusals[-1])
                else:
                    yield scheme, sampler
        if len(refusals) == len(schemes) * len(sizes):
            raise ValueError(refusals[0])
