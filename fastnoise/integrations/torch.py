"""Any sampler as the `batch_sampler` of a PyTorch DataLoader, on one rank or several."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate
from torch.utils.data import Sampler as TorchSampler

from .._core.aliases import Floats
from .._core.arguments import as_integer
from ..sampling.sampler import Sampler, as_batches

__all__ = ["Batch", "BatchSampler", "Corrected", "KeepEmpty"]

ROWS_AHEAD = 4096


class Batch(list[int]):
    """One rank's rows. The mean over ranks of `sum(corrections[b] * loss[b])` estimates the risk."""

    __slots__ = ("corrections",)

    def __init__(self, rows: Iterable[int], corrections: Floats) -> None:
        self.extend(rows)
        self.corrections = corrections


class BatchSampler(TorchSampler):  # type: ignore[misc]
    """Hands `sampler`'s batches to a DataLoader, and moves it along.

    One pass is `batches` batches, or by default an epoch: Reshuffling's own, otherwise `ceil(n / batch_size)`
    batches. Each pass is the next one without any call to `set_epoch`; the rest of an abandoned pass is skipped.

    `batch_size` is global. Every rank builds the same sampler from the same seed, and takes every
    `world_size`-th row of each batch, so all take equally many steps and no row is repeated as padding.
    """

    def __init__(self, sampler: Sampler, *, rank: int = 0, world_size: int = 1, batches: int | None = None) -> None:
        if not isinstance(sampler, Sampler):
            raise TypeError(f"sampler must be a fastnoise sampler, not {type(sampler).__name__}")
        self.sampler = sampler
        self.world_size = as_integer(world_size, "world_size", 1)
        self.rank = as_integer(rank, "rank", 0, self.world_size - 1)
        epoch: int | None = getattr(sampler, "batches_per_epoch", None)
        if self.world_size > 1:
            self._check_ranks(epoch)
        if batches is None:
            self._length = epoch or int(min(-(-sampler.n // sampler.batch_size), sampler._scheme.limit))
        else:
            self._length = as_integer(batches, "batches", 1)
        # Passes start at `_origin` and every `_length` batches from there.
        self._origin = 0 if epoch and batches is None else sampler.position
        self._running: _Pass | None = None
        self._parameters: tuple[object, dict[str, Any]] = None, {}

    def _check_ranks(self, epoch: int | None) -> None:
        sampler, ranks = self.sampler, self.world_size
        if not sampler._seeded:
            raise ValueError(f"{ranks} ranks need an explicit seed: give the sampler the same rng= on each")
        if min(sampler.batch_size, sampler._scheme.capacity) < ranks:
            raise ValueError(f"batch_size is global, and {sampler!r} cannot give a row to each of {ranks} ranks")
        tail = sampler.n - (epoch - 1) * sampler.batch_size if epoch else ranks
        if tail < ranks:
            raise ValueError(
                f"an epoch's last batch has {tail} rows, too few for {ranks} ranks: "
                "build the sampler with drop_last=True, or with another batch_size"
            )

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> _Pass:
        # A DataLoader makes iterators that it never reads, so nothing changes until the first batch.
        start = self.sampler.position
        if self._running and self._running.position == start:
            start = self._running.stop
        return _Pass(self, start, start + self._length - (start - self._origin) % self._length)

    def set_epoch(self, epoch: int) -> None:
        """Make pass number `epoch` the next one. A position just loaded inside that pass is kept."""
        start = self._origin + as_integer(epoch, "epoch") * self._length
        if self._running or not start <= self.sampler.position < start + self._length:
            self.sampler.seek(start)
        self._running = None

    def state_dict(self, *, consumed: int | None = None) -> dict[str, Any]:
        """What resumes the batches, on any number of ranks, as plain values and tensors for `torch.save`.

        A DataLoader with workers asks for batches ahead of the training loop. StatefulDataLoader allows for
        that. With a plain DataLoader, give as `consumed` the number of batches that this `for` loop has had.
        """
        # StatefulDataLoader asks at every step, so weights are copied only after they have changed.
        scheme = self.sampler._scheme.shared()
        if scheme is not self._parameters[0]:
            items = self.sampler.state_dict().items()
            self._parameters = scheme, {k: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for k, v in items}
        state = {**self._parameters[1], **self.sampler._counters()}
        if consumed is not None:
            start = self._running.start if self._running else self.sampler.position
            state["position"] = start + as_integer(consumed, "consumed", 0, self.sampler.position - start)
        return {**state, "pass_origin": self._origin, "pass_length": self._length}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the one that `state` was saved in."""
        if not isinstance(state, Mapping) or not {"pass_origin", "pass_length"} <= state.keys():
            raise ValueError("state must come from a BatchSampler's state_dict()")
        if state["pass_length"] != self._length:
            raise ValueError(f"state has {state['pass_length']} batches a pass, not {self._length}")
        origin = as_integer(state["pass_origin"], "state's pass_origin")
        # `torch.load(map_location=...)` may have moved the weights to a device.
        self.sampler.load_state_dict({k: v.cpu() if isinstance(v, torch.Tensor) else v for k, v in state.items()})
        self._origin, self._running = origin, None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_parameters": (None, {})}

    def _batches(self, start: int, stop: int) -> list[Batch]:
        """Batch `start` and, as one draw of many is much quicker, some of those that follow it before `stop`."""
        sampler, rank, ranks = self.sampler, self.rank, self.world_size
        count = min(int(ROWS_AHEAD / max(sampler.batch_size, 1)), min(stop, sampler._scheme.limit) - start)
        # New weights must reach the very next batch.
        if count < 2 or hasattr(sampler, "update"):
            rows = sampler.batch(start)
            corrections, offsets = sampler.correction(rows), [0, len(rows)]
        else:
            drawn = as_batches(sampler._copy(sampler._key, start).draw(count))
            rows, corrections, offsets = drawn.indices, sampler.correction(drawn), drawn.offsets.tolist()
        if ranks > 1:
            corrections *= ranks
        # Taking turns, and not halves, gives each rank some of every stratum.
        shares = (slice(first + rank, last, ranks) for first, last in itertools.pairwise(offsets))
        return [Batch(rows[share].tolist(), corrections[share]) for share in shares]


class _Pass:
    """Batches `start` to `stop`. Its state tells the end of one pass from the start of the next."""

    def __init__(self, owner: BatchSampler, start: int, stop: int) -> None:
        self.owner, self.start, self.position, self.stop = owner, start, start, stop
        # The next batches, last first, and the key of the sampler when it drew them.
        self._ahead: list[Batch] = []
        self._key = 0

    def __iter__(self) -> _Pass:
        return self

    def __next__(self) -> Batch:
        if self.position == self.stop:
            raise StopIteration
        owner, sampler = self.owner, self.owner.sampler
        if not self._ahead or self._key != sampler._key:
            self._ahead, self._key = owner._batches(self.position, self.stop)[::-1], sampler._key
        self.position += 1
        sampler.seek(self.position)
        owner._running = self
        return self._ahead.pop()

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position, "stop": self.stop}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.start = self.position = state["position"]
        self.stop, self._ahead = state["stop"], []


class Corrected(Dataset):  # type: ignore[misc]
    """`dataset` with each row's correction, so that a DataLoader on a `BatchSampler` yields `(batch, corrections)`.

    The corrections are those of the moment when the batch was drawn, even if weights were updated since.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> Any:
        raise TypeError("Corrected is read a batch at a time: give the DataLoader batch_sampler=BatchSampler(...)")

    def __getitems__(self, rows: Sequence[int]) -> list[tuple[Any, float]]:
        if not isinstance(rows, Batch):
            raise TypeError("these rows carry no corrections: give the DataLoader batch_sampler=BatchSampler(...)")
        fetch = getattr(self.dataset, "__getitems__", None)
        samples = fetch(rows) if fetch and rows else [self.dataset[row] for row in rows]
        return list(zip(samples, rows.corrections.tolist(), strict=True))


class KeepEmpty:
    """A `collate_fn` for Poisson sampling, which gives an empty batch as tensors of length 0.

    Their shapes and types are those of `dataset`'s first row, collated by `collate_fn`.
    """

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Any] = default_collate) -> None:
        self._collate = collate_fn
        self._first = (dataset.dataset[0], 0.0) if isinstance(dataset, Corrected) else dataset[0]

    def __call__(self, samples: list[Any]) -> Any:
        return self._collate(samples) if samples else _emptied(self._collate([self._first]))


def _emptied(batch: Any) -> Any:
    """A collated batch of one row, without that row."""
    if isinstance(batch, (torch.Tensor, np.ndarray)):
        return batch[:0]
    if isinstance(batch, Mapping):
        return {name: _emptied(field) for name, field in batch.items()}
    if not isinstance(batch, (list, tuple)):
        raise TypeError(f"KeepEmpty cannot make an empty batch of {type(batch).__name__}")
    # Text is collated into a sequence of the rows' strings; any other sequence holds fields.
    fields = [_emptied(field) for field in batch if not isinstance(field, (str, bytes))]
    return getattr(batch, "_make", type(batch))(fields)
