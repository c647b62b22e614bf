"""A BatchSampler's state: the sampler's own, and the batches that were drawn ahead with it."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import ItemsView, Iterator, Mapping
from typing import Any, cast

import numpy as np
import torch

from ..._core.random.schemes import Weighted
from ..._core.runtime.aliases import Floats, Indices
from ..._core.runtime.arguments import as_floats, as_indices
from ...api import SamplerHandle
from ...sampling.importance import Importance
from ...sampling.sampler import Sampler

State = dict[str, Any]
# Whole batches by number, with their corrections.
Drawn = dict[int, tuple[Indices, Floats]]
# The fields that a BatchSampler adds to its sampler's state.
OURS = ("pass_origin", "pass_length", "pass_arrays", "pass_drawn")


def is_adaptive(sampler: Sampler) -> bool:
    """Whether its state holds more than a seed and a position, so that a batch may differ if it is drawn again."""
    return type(sampler).state_dict is not Sampler.state_dict


def has_own_state(sampler: Sampler) -> bool:
    """Whether it adapts in a user's way, so that nothing tells when it does. `updates` counts changes of weights."""
    return is_adaptive(sampler) and not (type(sampler).state_dict is Importance.state_dict and sampler.is_compiled)


def packed(state: State, drawn: Drawn) -> State:
    """With the batches drawn from its position on, and without NumPy's types, which `weights_only` would refuse."""
    state = {name: value.item() if isinstance(value, np.generic) else value for name, value in state.items()}
    arrays = [name for name, value in state.items() if isinstance(value, np.ndarray) and value.dtype.kind in "biuf"]
    tensors = {name: torch.from_numpy(state[name]) for name in arrays}
    numbers = itertools.takewhile(drawn.__contains__, itertools.count(state["position"]))
    ahead = [[torch.tensor(array) for array in drawn[t]] for t in numbers]
    return state | tensors | {"pass_arrays": arrays, "pass_drawn": ahead}


def unpacked(state: State, sampler: Sampler) -> tuple[State, Drawn]:
    """What the sampler loads, and the batches that were drawn ahead. Tensors may have been moved to a device."""
    drawn = {}
    try:
        arrays = {name: state[name].cpu().numpy().copy() for name in state.get("pass_arrays", ())}
        for t, (rows, corrections) in enumerate(state.get("pass_drawn", ())):
            rows = as_indices(rows, sampler.n).copy()
            drawn[state["position"] + t] = rows, as_floats(corrections, "corrections", True).reshape(len(rows)).copy()
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"state's pass_arrays or pass_drawn are not this BatchSampler's: {error}") from None
    return {name: value for name, value in state.items() if name not in OURS} | arrays, drawn


class DeferredState(Mapping[str, object]):
    """The state of an Importance, for StatefulDataLoader.

    That asks for a state with each batch that it draws, and discards nearly all. One that it asks for ahead of the
    training loop follows the sampler until `settle`, at the end of that batch's step. Weights are copied only if read.
    """

    def __init__(self, sampler: Sampler, fields: dict[str, int], drawn: Drawn) -> None:
        self.position, self._fields, self._drawn = fields["position"], Sampler.state_dict(sampler) | fields, drawn
        self._sampler = sampler
        self._settled: Weighted | None = None

    def settle(self) -> None:
        # While a handle lives, an update goes to a copy of the weights.
        self._handle = SamplerHandle(self._sampler)
        self._settled, self._drawn = cast(Weighted, self._sampler.scheme), dict(self._drawn)

    def _whole(self) -> State:
        scheme = self._settled or cast(Weighted, self._sampler.scheme)
        return packed(self._fields | {"weights": scheme.read(lambda tree: tree.weights.copy())}, self._drawn)

    def __getitem__(self, name: str) -> object:
        return self._whole()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._whole())

    def __len__(self) -> int:
        return len(self._whole())

    def items(self) -> ItemsView[str, object]:
        return self._whole().items()

    def __reduce__(self) -> tuple[object, ...]:
        # The one mapping that `torch.load(weights_only=True)` will build.
        return OrderedDict, (), None, None, iter(self.items())
