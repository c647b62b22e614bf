"""The weights and prefetched batches in a BatchSampler's state."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
import torch

from ..._core.random.schemes import Scheme, Weighted
from ..._core.runtime.arguments import as_floats, as_indices
from ...api import SamplerHandle
from ...sampling.sampler import Sampler
from .passes import Drawn


def drawn_fields(drawn: Drawn, position: int) -> dict[str, Any]:
    """The batches from `position` on that have been drawn already."""
    batches = [drawn[t] for t in itertools.takewhile(drawn.__contains__, itertools.count(position))]
    columns = (torch.from_numpy(np.stack(column)) for column in zip(*batches, strict=True))
    return dict(zip(("drawn_rows", "drawn_corrections"), columns, strict=False))


def drawn_in(state: Mapping[str, Any], sampler: Sampler) -> Drawn:
    if "drawn_rows" not in state:
        return {}
    rows = as_indices(state["drawn_rows"], sampler.n, "state's drawn_rows").copy()
    corrections = as_floats(state.get("drawn_corrections"), "state's drawn_corrections", True)
    if rows.shape != corrections.shape or rows.shape[1:] != (sampler.batch_size,):
        raise ValueError(f"state's drawn_rows and drawn_corrections must each hold batches of {sampler.batch_size}")
    return dict(enumerate(zip(rows, corrections, strict=True), state["position"]))


class DeferredState(Mapping[str, Any]):
    """A state that copies the weights only if it is read or pickled.

    StatefulDataLoader asks for a state with each batch that it draws, and discards nearly all. One that it asks for
    ahead of the training loop follows the sampler until `settle`, at the end of that batch's step.
    """

    def __init__(self, fields: dict[str, Any], sampler: Sampler, drawn: Drawn) -> None:
        self.position: int = fields["position"]
        self._fields, self._sampler, self._drawn = fields, sampler, drawn
        self._settled: Scheme | None = None

    def settle(self) -> None:
        # While a handle lives, an update goes to a copy of the weights.
        self._handle, self._settled = SamplerHandle(self._sampler), self._sampler.scheme
        self._drawn = dict(self._drawn)

    def _small_fields(self) -> dict[str, Any]:
        return self._fields | drawn_fields(self._drawn, self.position)

    def __getitem__(self, name: str) -> Any:
        if name != "weights":
            return self._small_fields()[name]
        scheme = cast(Weighted, self._settled or self._sampler.scheme)
        return torch.from_numpy(scheme.read(lambda tree: tree.weights.copy()))

    def __iter__(self) -> Iterator[str]:
        return iter([*self._small_fields(), "weights"])

    def __len__(self) -> int:
        return len(self._small_fields()) + 1

    def __reduce__(self) -> tuple[Any, ...]:
        # The one mapping that `torch.load(weights_only=True)` will build.
        return OrderedDict, (), None, None, iter(self.items())
