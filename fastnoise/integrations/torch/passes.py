"""One pass of a BatchSampler: the iterator that a loader reads."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._core.runtime.aliases import Floats, Indices
from ...sampling.sampler import as_batches
from .readers import Reader

if TYPE_CHECKING:
    from .batch_sampler import BatchSampler

ROWS_AHEAD = 4096
# Weighted batches kept beyond a loader's own, for a prefetcher that only `consumed=` accounts for.
SPARE_BATCHES = 16

# Whole batches by number, with their corrections.
Drawn = dict[int, tuple[Indices, Floats]]


class Batch(list[int]):
    """One rank's rows. The mean over ranks of `sum(corrections[b] * loss[b])` estimates the risk."""

    __slots__ = ("corrections",)

    def __init__(self, rows: Iterable[int], corrections: Floats) -> None:
        self.extend(rows)
        self.corrections = corrections


class Pass:
    """Batches `start` to `stop`. A DataLoader makes iterators that it never reads, so nothing happens until the first.

    Its state tells the end of one pass from the start of the next.
    """

    def __init__(self, owner: BatchSampler) -> None:
        self.owner = owner
        self.start = self.position = self.stop = -1
        self.is_open = self.must_not_update_first = False
        self.reader = Reader()
        self.rank, self.ranks = 0, 1
        # Weighted batches cannot be drawn again once the weights have changed.
        self.drawn: Drawn = {}
        self.updates = self._stand_ins = 0
        # The next batches, last first, and the key of the sampler when it drew them.
        self._ahead: list[Batch] = []
        self._key = 0
        # In a copy: the position that it was made at, and what `consumed` then gave.
        self._copied_at: dict[int, int | None] = {}

    def __iter__(self) -> Pass:
        return self

    def __next__(self) -> Batch:
        owner, sampler = self.owner, self.owner.sampler
        if not self.is_open:
            reader, fit_loop = Reader.of(owner)
            try:
                owner._open(self, reader, fit_loop)
            except ValueError:
                # An error while Lightning starts its workers is buried under one of its own. So they get stand-ins,
                # and the error comes just before the first would be delivered.
                if fit_loop is None or self._stand_ins >= reader.ahead:
                    raise
                self._stand_ins += 1
                return Batch([0], np.zeros(1))
        if owner._deferred:
            owner._settle(self.consumed())
        if sampler.updates != self.updates:
            self._check_updates()
        if self.position == self.stop:
            raise StopIteration
        if not self._ahead or self._key != sampler.key:
            self._ahead, self._key = self._draw()[::-1], sampler.key
        self.position += 1
        sampler.seek(self.position)
        owner._running = self
        return self._ahead.pop()

    def consumed(self) -> int | None:
        """The number of the next batch that the training loop will get, if that can be known."""
        if not self.reader.ahead:
            return self._copied_at.get(self.position, self.position)
        count = self.reader.consumed()
        return None if count is None else min(self.start + count, self.position)

    def _check_updates(self) -> None:
        if self.reader.snapshots_are_rare:
            raise ValueError("a resume would miss updates of the weights: leave snapshot_every_n_steps at 1")
        if self.must_not_update_first and self.reader.is_waiting():
            raise ValueError(
                "after a resume, Lightning's workers draw before on_train_epoch_start, and so have missed an update "
                "of the weights: update in on_train_epoch_end, or use num_workers=0"
            )

    def _draw(self) -> list[Batch]:
        """The next batch and, as one draw of many is much quicker, some of those that follow it."""
        sampler, t = self.owner.sampler, self.position
        # New weights must reach the very next batch.
        if hasattr(sampler, "update"):
            if t not in self.drawn:
                sampler.seek(t)
                rows = sampler.draw()
                self.drawn[t] = rows, sampler.correction(rows)
            self.drawn.pop(t - self.reader.ahead - SPARE_BATCHES, None)
            rows, corrections = self.drawn[t]
            offsets = [0, len(rows)]
        else:
            count = min(int(ROWS_AHEAD / max(sampler.batch_size, 1)), min(self.stop, sampler.scheme.limit) - t)
            drawn = as_batches(sampler.replica(sampler.key, t).draw(max(count, 1)))
            rows, corrections, offsets = drawn.indices, sampler.correction(drawn), drawn.offsets.tolist()
        corrections = corrections * self.ranks
        # Taking turns, and not halves, gives each rank some of every stratum.
        shares = (slice(first + self.rank, last, self.ranks) for first, last in itertools.pairwise(offsets))
        return [Batch(rows[share].tolist(), corrections[share]) for share in shares]

    def state_dict(self) -> dict[str, int]:
        position, stop = (self.position, self.stop) if self.stop >= 0 else self.owner._next_pass()
        return {"position": position, "stop": stop}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.start = self.position = state["position"]
        self.stop, self._ahead = state["stop"], []

    def __getstate__(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("owner", "start", "position", "stop")}
        return fields | {"_copied_at": {self.position: self.consumed()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Pass.__init__(self, state["owner"])
        vars(self).update(state, _ahead=[])
