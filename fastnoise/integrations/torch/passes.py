"""One pass of a BatchSampler: the iterator that a loader reads."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ..._core.random.batches import as_batches
from ..._core.runtime.aliases import Floats, Indices
from ...sampling.streaming import Streaming
from .lightning import Progress, progress_of, unloaded_state
from .ranks import check_agreement, check_group, check_shares
from .readers import Reader
from .schedule import Schedule, Span
from .states import is_adaptive, version

if TYPE_CHECKING:
    from lightning.pytorch.loops import _FitLoop

ROWS_AHEAD = 4096
# An adaptive sampler's batches that are kept beyond a loader's own, for a prefetcher that only `consumed=` tells of.
SPARE_BATCHES = 16


class Batch(list[int]):
    """One rank's rows. The mean over ranks of `sum(corrections[b] * loss[b])` estimates the risk."""

    __slots__ = ("corrections",)

    def __init__(self, rows: Iterable[int], corrections: Floats) -> None:
        self.extend(rows)
        self.corrections = corrections


class Owner(Protocol):
    """What a pass needs of its BatchSampler."""

    schedule: Schedule
    rank: int
    world_size: int
    has_world_size: bool

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Pass(Span):
    """A DataLoader makes iterators that it never reads, so nothing happens until the first batch.

    Its state tells the end of one pass from the start of the next.
    """

    def __init__(self, owner: Owner) -> None:
        super().__init__()
        self.owner = owner
        self._rank, self._ranks, self._stand_ins = 0, 1, 0
        self._is_open = self._follows_a_resume = False
        # The next batches, last first, and the key of the sampler when it drew them.
        self._ahead: list[Batch] = []
        self._key = 0

    def __iter__(self) -> Pass:
        return self

    def __next__(self) -> Batch:
        schedule, sampler = self.owner.schedule, self.owner.schedule.sampler
        if not self._is_open:
            reader, fit_loop = Reader.of(self.owner)
            try:
                self._open(reader, fit_loop)
            except ValueError:
                # An error while Lightning starts its workers is buried under one of its own. So they get stand-ins,
                # and the error comes just before the first would be delivered.
                if fit_loop is None or self._stand_ins >= reader.ahead:
                    raise
                self._stand_ins += 1
                return Batch([0], np.zeros(1))
        if schedule.deferred:
            schedule.settle(self.consumed())
        if self.reader.snapshots_are_rare or self._follows_a_resume:
            self._check_updates()
        if self.position == self.stop:
            raise StopIteration
        if not self._ahead or self._key != sampler.key:
            self._ahead, self._key = self._draw()[::-1], sampler.key
        self.position += 1
        sampler.seek(self.position)
        schedule.running = self
        return self._ahead.pop()

    def _open(self, reader: Reader, fit_loop: _FitLoop | None) -> None:
        """Fit the pass to what is reading it, or refuse."""
        owner, schedule, sampler = self.owner, self.owner.schedule, self.owner.schedule.sampler
        if reader.rows not in (None, sampler.n) and not isinstance(sampler, Streaming):
            raise ValueError(
                f"the sampler has {sampler.n} rows but the dataset has {reader.rows}: "
                "build the sampler with n=len(dataset), or take a Subset of the dataset"
            )
        rank, ranks = reader.shard or (owner.rank, owner.world_size)
        if owner.world_size not in (1, ranks):
            raise ValueError(f"world_size is {owner.world_size}, but Accelerate has {ranks} ranks: leave it out")
        progress = None if fit_loop is None else self._follow_lightning(reader, fit_loop)
        check_shares(sampler, ranks)
        is_shared = check_group(rank, ranks if owner.has_world_size or reader.shard else None)
        start, stop = self._rest()
        if progress:
            start, stop = schedule.rest_from(schedule.start_under_lightning(start, progress))
            self._follows_a_resume = progress.is_resuming and progress.passes > 0 and not progress.batches
            schedule.lightning_setup = progress.setup
        elif reader.skipped or (reader.epoch and not schedule.is_placed and not schedule.running):
            start, stop = schedule.rest_from(schedule.start_under_accelerate(start, reader))
        if is_shared and not schedule.current():
            check_agreement(sampler, start)
        schedule.begin(self, start, stop, reader)
        self._rank, self._ranks, self._is_open = rank, ranks, True

    def _follow_lightning(self, reader: Reader, fit_loop: _FitLoop) -> Progress | None:
        """Lightning's progress, if it has just set up its loaders. A state that it left unloaded is loaded."""
        schedule = self.owner.schedule
        if reader.is_hidden:
            if fit_loop.trainer.ckpt_path and not (schedule.is_placed or schedule.sampler.position):
                raise ValueError(
                    "Lightning cannot resume a BatchSampler inside another batch sampler: give the DataLoader the "
                    "BatchSampler itself or a subclass, or call its load_state_dict before resuming"
                )
            return None
        progress = progress_of(fit_loop, schedule.length)
        if progress.setup == schedule.lightning_setup:
            return None
        if reader.snapshots_are_rare:
            raise ValueError("under Lightning, a resume needs every snapshot: leave snapshot_every_n_steps at 1")
        needs_state = progress.is_resuming and (schedule.running or not schedule.is_restored)
        if needs_state and (state := unloaded_state(fit_loop, self.owner)):
            schedule.running = None
            self.owner.load_state_dict(state)
        return progress

    def _check_updates(self) -> None:
        is_rare = self.reader.snapshots_are_rare
        if (is_rare or self.reader.is_waiting()) and version(self.owner.schedule.sampler) != self.version:
            raise ValueError(
                "a resume would miss updates of the weights: leave snapshot_every_n_steps at 1"
                if is_rare
                else "after a resume, Lightning's workers draw before on_train_epoch_start, and so have missed an "
                "update of the weights: update in on_train_epoch_end, or use num_workers=0"
            )

    def _draw(self) -> list[Batch]:
        """The next batch and, where one draw of many is much quicker and gives the same, some that follow it."""
        sampler, t = self.owner.schedule.sampler, self.position
        if is_adaptive(sampler) or not sampler.is_compiled:
            rows, corrections = self.drawn[t] if t in self.drawn else self._draw_one()
            offsets = [0, len(rows)]
        else:
            count = min(int(ROWS_AHEAD / max(sampler.batch_size, 1)), min(self.stop, sampler.scheme.limit) - t)
            drawn = as_batches(sampler.replica(sampler.key, t).draw(max(count, 1)))
            rows, corrections, offsets = drawn.indices, sampler.correction(drawn), drawn.offsets.tolist()
        corrections = corrections * self._ranks
        # Taking turns, and not halves, gives each rank some of every stratum.
        shares = (slice(first + self._rank, last, self._ranks) for first, last in itertools.pairwise(offsets))
        return [Batch(rows[share].tolist(), corrections[share]) for share in shares]

    def _draw_one(self) -> tuple[Indices, Floats]:
        sampler, t = self.owner.schedule.sampler, self.position
        sampler.seek(t)
        try:
            rows = np.asarray(sampler.draw())
            batch = rows, sampler.correction(rows)
        finally:
            sampler.seek(t)
        if is_adaptive(sampler):
            self.drawn[t] = batch
            self.drawn.pop(t - self.reader.ahead - SPARE_BATCHES, None)
        return batch

    def _rest(self) -> tuple[int, int]:
        return (self.position, self.stop) if self.stop >= 0 else self.owner.schedule.next_pass()

    def state_dict(self) -> dict[str, int]:
        return dict(zip(("position", "stop"), self._rest(), strict=True))

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.start = self.position = state["position"]
        self.stop, self._ahead = state["stop"], []

    def __getstate__(self) -> dict[str, object]:
        fields = {name: getattr(self, name) for name in ("owner", "start", "position", "stop", "drawn")}
        return fields | {"copied_at": {self.position: self.consumed()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Pass.__init__(self, state["owner"])
        vars(self).update(state, _ahead=[])
