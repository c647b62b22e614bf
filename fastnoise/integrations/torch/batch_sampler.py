"""Where each pass over a sampler begins, and the state that resumes it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import Sampler as TorchSampler

from ..._core.runtime.arguments import as_integer
from ...sampling.importance import Importance
from ...sampling.sampler import Sampler
from ...sampling.streaming import Streaming
from .checkpoints import Progress, join_checkpoints, progress_of, unloaded_state
from .passes import Batch, Drawn, Pass
from .ranks import check_agreement, check_group, check_shares
from .readers import FRAMEWORKS, Reader, called_by_torchdata, epoch_setter, preparing_accelerator, shard_of
from .states import DeferredState, drawn_fields, drawn_in


def _batches_to_cover(sampler: Sampler) -> int:
    """`ceil(n / batch_size)`, where a fractional size that divides `n` but for rounding counts as doing so."""
    n, size, limit = sampler.n, sampler.batch_size, sampler.scheme.limit
    count = -(-n // int(size)) if size == int(size) else math.ceil(min(n / size, limit) * (1 - 1e-14))
    return min(count, limit)


class _LentSetEpoch(weakref.WeakValueDictionary[int, "BatchSampler"]):
    """The `set_epoch` of a sampler's latest BatchSampler that is still alive."""

    def __call__(self, epoch: int) -> None:
        for owner in list(self.values())[-1:]:
            owner.set_epoch(epoch)


class BatchSampler(TorchSampler):  # type: ignore[misc]
    """Hands `sampler`'s batches to a DataLoader, and moves it along.

    One pass is `batches` batches, or by default an epoch: Reshuffling's own, otherwise `ceil(n / batch_size)`
    batches. Each pass is the next one without any call to `set_epoch`; the rest of an abandoned pass is skipped.

    `batch_size` is global. Every rank builds the same sampler from the same seed, and takes every
    `world_size`-th row of each batch, so all take equally many steps and no row is repeated as padding.
    In a process group `world_size` is required, except under Accelerate, which supplies it.
    """

    def __init__(
        self, sampler: Sampler, *, rank: int = 0, world_size: int | None = None, batches: int | None = None
    ) -> None:
        if not isinstance(sampler, Sampler):
            raise TypeError(f"sampler must be a fastnoise sampler, not {type(sampler).__name__}")
        self.world_size = 1 if world_size is None else as_integer(world_size, "world_size", 1)
        self.rank = as_integer(rank, "rank", 0, self.world_size - 1)
        check_shares(sampler, self.world_size)
        epoch: int | None = getattr(sampler, "batches_per_epoch", None)
        self._length = (epoch or _batches_to_cover(sampler)) if batches is None else as_integer(batches, "batches", 1)
        # Passes start at `_origin` and every `_length` batches from there.
        self._origin = 0 if epoch and batches is None else sampler.position
        self._knows_ranks = world_size is not None
        self._attach(sampler)

    @property
    def sampler(self) -> Sampler:
        # Reading this is all that Accelerate does with a batch sampler before it can be asked to load a checkpoint.
        if accelerator := preparing_accelerator():
            join_checkpoints(accelerator, BatchSampler)
        return cast(Sampler, self.__dict__["sampler"])

    def _attach(self, sampler: Sampler) -> None:
        """Set up what a pickle may not hold."""
        self.__dict__["sampler"] = sampler
        self._running: Pass | None = None
        # Whether a state or an epoch was given; whether a state was; and the prefetched batches that came with it.
        self._placed = self._restored = self._is_chosen = False
        self._loaded: Drawn = {}
        self._parameters: tuple[object, dict[str, Any]] = None, {}
        self._deferred = weakref.WeakValueDictionary[int, DeferredState]()
        self._setup: object = None
        # Frameworks look for `set_epoch` on `batch_sampler.sampler`.
        vars(sampler).setdefault("set_epoch", _LentSetEpoch())[id(self)] = self

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_parameters", "_deferred", "_setup")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._attach(state["sampler"])
        self.__dict__.update({"_knows_ranks": state["world_size"] > 1} | state)

    def __len__(self) -> int:
        shard = shard_of(self)
        return self._length * (1 if shard is None else int(shard.num_processes))

    def __iter__(self) -> Iterator[Batch]:
        if self._running:
            # The loader is about to forget its count.
            self._running.reader.yielded()
        # Accelerate takes one batch in every `num_processes` for this rank.
        shard, batches = shard_of(self), Pass(self)
        return batches if shard is None else (batch for batch in batches for _ in range(shard.num_processes))

    def _pass_start(self, position: int) -> int:
        return position - (position - self._origin) % self._length

    def _rest_from(self, position: int) -> tuple[int, int]:
        return position, self._pass_start(position) + self._length

    def _current(self) -> Pass | None:
        """The latest pass, unless the sampler has been moved since."""
        return self._running if self._running and self._running.position == self.sampler.position else None

    def _next_pass(self) -> tuple[int, int]:
        if running := self._current():
            return self._rest_from(running.start if running.reader.gave_nothing() else running.stop)
        return self._rest_from(self.sampler.position)

    def _open(self, new: Pass, reader: Reader, fit_loop: Any) -> None:
        """Fit a pass to what is reading it, or refuse."""
        sampler = self.sampler
        if reader.rows not in (None, sampler.n) and not isinstance(sampler, Streaming):
            raise ValueError(
                f"the sampler has {sampler.n} rows but the dataset has {reader.rows}: "
                "build the sampler with n=len(dataset), or take a Subset of the dataset"
            )
        rank, ranks = reader.shard or (self.rank, self.world_size)
        if self.world_size not in (1, ranks):
            raise ValueError(f"world_size is {self.world_size}, but Accelerate has {ranks} ranks: leave it out")
        progress = fit_loop and progress_of(fit_loop, self._length)
        progress = progress if progress and progress.setup != self._setup else None
        needs_state = progress and progress.is_resuming and (self._running or not self._restored)
        if needs_state and (state := unloaded_state(fit_loop, self)):
            self._running = None
            self.load_state_dict(state)
        check_shares(sampler, ranks)
        is_shared = check_group(rank, ranks if self._knows_ranks or reader.shard else None)
        start, stop = (new.position, new.stop) if new.stop >= 0 else self._next_pass()
        running = self._current()
        if progress:
            start, stop = self._rest_from(self._start_under_lightning(start, progress, reader))
            is_between_epochs = progress.passes > 0 and not progress.batches
            self._setup, new.must_not_update_first = progress.setup, progress.is_resuming and is_between_epochs
        elif reader.skipped or (reader.epoch and not self._placed and not self._running):
            start, stop = self._rest_from(self._start_under_accelerate(start, reader))
        if is_shared and not running:
            check_agreement(sampler, start)
        sampler.seek(start)
        self._settle()
        new.drawn = running.drawn if running and running.start == start else self._loaded
        new.start, new.position, new.stop = min(start + reader.skipped, stop), start, stop
        new.reader, new.rank, new.ranks, new.updates, new.is_open = reader, rank, ranks, sampler.updates, True
        self._running, self._loaded, self._is_chosen = new, {}, False

    def _require_counts_suffice(self, resumer: str, other_remedy: str = "", was_moved: bool = False) -> None:
        """Refuse a resume from a count of batches, unless any run that has taken as many must be in the same state."""
        if was_moved or not self.sampler.is_seeded or hasattr(self.sampler, "update"):
            raise ValueError(
                f"{resumer} is resuming, but has not restored {self.sampler!r}. A count of batches suffices only for a "
                "seeded sampler that starts at batch 0 and has no weights. Save the BatchSampler's state_dict with "
                f"each checkpoint, and call its load_state_dict before resuming{other_remedy}"
            )

    def _start_under_lightning(self, start: int, progress: Progress, reader: Reader) -> int:
        """Where the first pass begins after Lightning has set up its loaders."""
        if reader.snapshots_are_rare:
            raise ValueError("under Lightning, a resume needs every snapshot: leave snapshot_every_n_steps at 1")
        counted = self._origin + progress.passes * self._length + progress.batches
        was_moved = not self._running and start != 0
        if not progress.is_resuming:
            if self._placed or was_moved:
                return start
            return max(start, counted) if progress.passes else counted
        # The Tuner ends by restoring a checkpoint of no batches.
        if counted == self._origin and was_moved and not self._placed:
            raise ValueError("the Tuner has moved the sampler: build it in train_dataloader, and do not call its seek")
        if counted > self._origin and (not self._restored or self._running):
            remedy = "; or train from the start with torchdata's StatefulDataLoader"
            self._require_counts_suffice("Lightning", remedy, was_moved and not self._placed)
        elif was_moved:
            # Lightning leaves a pass before its end is reached, so the state is still that of the pass before.
            return self._pass_start(start - 1) + (progress.batches or self._length)
        return counted

    def _start_under_accelerate(self, start: int, reader: Reader) -> int:
        """Where a pass begins that `skip_first_batches` shortens, or that only the loader was told the epoch of."""
        if reader.skipped and not (self._restored or self._running):
            self._require_counts_suffice("skip_first_batches")
        if not self._placed and not self._running and reader.epoch:
            return self._origin + reader.epoch * self._length
        # A loaded state has skipped the same batches already.
        back = start - reader.skipped
        if self._restored and not self._running and self._origin <= back == self._pass_start(start - 1):
            return back
        if start != self._pass_start(start):
            raise ValueError(
                f"skip_first_batches skips {reader.skipped} batches, but the BatchSampler is already "
                f"{start - self._pass_start(start)} into its pass: it resumes by itself, so skip none"
            )
        return start

    def _refuse_if_prefetched(self, call: str) -> None:
        if self._running and self._running.reader.is_waiting():
            raise ValueError(f"the loader's workers have drawn batches already: call {call} before iterating over it")

    def set_epoch(self, epoch: int) -> None:
        """Make pass number `epoch` the next one. A position just loaded inside that pass is kept."""
        start = self._origin + as_integer(epoch, "epoch") * self._length
        running, setter = self._current(), epoch_setter()
        is_drawn = running and running.reader.is_waiting() and running.stop == start + self._length
        # Most frameworks count from 0 again after a resume.
        if is_drawn or setter.startswith(FRAMEWORKS):
            return
        self._refuse_if_prefetched("set_epoch")
        if self._running or self._pass_start(self.sampler.position) != start:
            if setter.startswith("transformers.") and not self._running:
                self._require_counts_suffice("The Trainer")
            self.sampler.seek(start)
            self._loaded, self._restored = {}, False
        self._settle()
        self._running, self._placed, self._is_chosen = None, True, True

    def state_dict(self, *, consumed: int | None = None) -> Mapping[str, Any]:
        """What resumes after the last batch that the training loop has had, on any number of ranks.

        It holds plain values and tensors for `torch.save`. The batches that a DataLoader or Accelerate has drawn ahead
        are allowed for. With a prefetcher of your own, give as `consumed` the batches that this `for` loop has had.
        """
        sampler, running = self.sampler, self._current()
        drawn = running.drawn if running else self._loaded
        # StatefulDataLoader asks as it draws, and itself picks the state of the last batch consumed.
        is_snapshot = consumed is None and called_by_torchdata()
        position = sampler.position if is_snapshot else self._position_after(consumed)
        fields = {**sampler.counters(), "position": position, "pass_origin": self._origin, "pass_length": self._length}
        if is_snapshot and type(sampler).state_dict is Importance.state_dict:
            state = DeferredState(Sampler.state_dict(sampler) | fields, sampler, drawn)
            if running and running.reader.ahead:
                self._deferred[id(state)] = state
            else:
                state.settle()
            return state
        # Weights are copied only after they have changed.
        if (version := (sampler.scheme, sampler.updates)) != self._parameters[0]:
            items = sampler.state_dict().items()
            self._parameters = version, {k: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for k, v in items}
        return self._parameters[1] | fields | drawn_fields(drawn, position)

    def _position_after(self, consumed: int | None) -> int:
        sampler, running = self.sampler, self._running
        if consumed is None:
            if (position := running.consumed() if running and self._current() else sampler.position) is None:
                raise ValueError(
                    "the loader draws ahead, out of order or through a wrapper, so the batches consumed are not known: "
                    "leave in_order=True, and pass consumed=, the number that this for loop has had"
                )
            return position
        start = running.start if running else sampler.position
        position = start + as_integer(consumed, "consumed", 0, sampler.position - start)
        is_lost = running and running.updates != sampler.updates and position not in running.drawn
        if is_lost and position < sampler.position:
            raise ValueError(f"batch {position} was drawn too long ago, with other weights: prefetch fewer batches")
        return position

    def _settle(self, consumed: int | None = None) -> None:
        """Fix the deferred states of the steps before batch `consumed`, or else all."""
        for key, state in list(self._deferred.items()):
            if consumed is None or state.position <= consumed:
                self._deferred.pop(key).settle()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the one that `state` was saved in."""
        if not called_by_torchdata():
            self._refuse_if_prefetched("load_state_dict")
        if not isinstance(state, Mapping) or not all(name in state for name in ("pass_origin", "pass_length")):
            raise ValueError("state must come from a BatchSampler's state_dict()")
        length, sampler = as_integer(state["pass_length"], "state's pass_length"), self.sampler
        # In stored states, rounding may have added a batch to an epoch.
        is_rounded_up = self._length == _batches_to_cover(sampler) and length == -(-sampler.n // sampler.batch_size)
        if length != self._length and not is_rounded_up:
            raise ValueError(f"state has {length} batches a pass, not {self._length}")
        origin = as_integer(state["pass_origin"], "state's pass_origin")
        # `torch.load(map_location=...)` may have moved the weights to a device.
        state = {k: v.cpu() if isinstance(v, torch.Tensor) else v for k, v in state.items()}
        drawn = drawn_in(state, sampler)
        self._settle()
        sampler.load_state_dict(state)
        self._origin, self._length, self._running, self._loaded = origin, length, None, drawn
        self._placed = self._restored = self._is_chosen = True
