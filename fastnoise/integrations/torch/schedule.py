"""Where each pass over a sampler begins, and the position that resumes it."""

from __future__ import annotations

import copy
import weakref
from dataclasses import dataclass, field

from ..._core.runtime.arguments import as_integer
from ...sampling.sampler import Sampler
from .lightning import Progress
from .readers import Reader
from .states import DeferredState, Drawn, State, has_own_state, is_adaptive, packed, unpacked


@dataclass(eq=False)
class Span:
    """A pass's batches, `start` to `stop`, of which those before `position` have been drawn."""

    start: int = -1
    position: int = -1
    stop: int = -1
    reader: Reader = field(default_factory=Reader)
    # An adaptive sampler's latest batches, which it may not be able to draw again, and its `updates` at the start.
    drawn: Drawn = field(default_factory=dict)
    updates: int = 0
    # In a copy: the position that it was made at, and what `consumed` then gave.
    copied_at: dict[int, int | None] = field(default_factory=dict)

    def consumed(self) -> int | None:
        """The number of the next batch that the training loop will get, if that can be known."""
        if not self.reader.ahead:
            return self.copied_at.get(self.position, self.position)
        count = self.reader.consumed()
        return None if count is None else min(self.start + count, self.position)


class Schedule:
    """Cuts `sampler`'s batches into passes, which start at `origin` and every `length` batches from there."""

    def __init__(self, sampler: Sampler, length: int, origin: int) -> None:
        self.sampler, self.length, self.origin = sampler, length, origin
        self.running: Span | None = None
        # Whether an epoch or a state was ever given; whether a state was; whether the user has since the last pass.
        self.is_placed = self.is_restored = self.is_chosen = False
        # The batches that a state had drawn ahead.
        self.loaded: Drawn = {}
        self.deferred = weakref.WeakValueDictionary[int, DeferredState]()
        self.lightning_setup: object = None

    def pass_start(self, position: int) -> int:
        return position - (position - self.origin) % self.length

    def rest_from(self, position: int) -> tuple[int, int]:
        return position, self.pass_start(position) + self.length

    def current(self) -> Span | None:
        """The latest pass, unless the sampler has been moved since."""
        return self.running if self.running and self.running.position == self.sampler.position else None

    def next_pass(self) -> tuple[int, int]:
        if running := self.current():
            return self.rest_from(running.start if running.reader.gave_nothing() else running.stop)
        return self.rest_from(self.sampler.position)

    def begin(self, new: Span, start: int, stop: int, reader: Reader) -> None:
        running, new.updates = self.current(), self.sampler.updates
        self.sampler.seek(start)
        self.settle()
        new.drawn = running.drawn if running and running.start == start else self.loaded
        new.start, new.position, new.stop, new.reader = min(start + reader.skipped, stop), start, stop, reader
        self.running, self.loaded, self.is_chosen = new, {}, False

    def require_counts_suffice(self, resumer: str, other_remedy: str = "", was_moved: bool = False) -> None:
        """Refuse a resume from a count of batches, unless any run that has taken as many must be in the same state."""
        if was_moved or not self.sampler.is_seeded or is_adaptive(self.sampler):
            raise ValueError(
                f"{resumer} is resuming, but has not restored {self.sampler!r}. A count of batches suffices only for a "
                "seeded sampler that starts at batch 0 and has no weights or other state. Save the BatchSampler's "
                f"state_dict with each checkpoint, and call its load_state_dict before resuming{other_remedy}"
            )

    def start_under_lightning(self, start: int, progress: Progress) -> int:
        """Where the first pass begins after Lightning has set up its loaders."""
        counted = self.origin + progress.passes * self.length + progress.batches
        was_moved = not self.running and start != 0
        if not progress.is_resuming:
            if self.is_placed or was_moved:
                return start
            return max(start, counted) if progress.passes else counted
        # The Tuner ends by restoring a checkpoint of no batches.
        if counted == self.origin and was_moved and not self.is_placed:
            raise ValueError("the Tuner has moved the sampler: build it in train_dataloader, and do not call its seek")
        if counted > self.origin and (not self.is_restored or self.running):
            remedy = "; or train from the start with torchdata's StatefulDataLoader"
            self.require_counts_suffice("Lightning", remedy, was_moved and not self.is_placed)
        elif was_moved:
            # Lightning leaves a pass before its end is reached, so the state is still that of the pass before.
            return self.pass_start(start - 1) + (progress.batches or self.length)
        return counted

    def start_under_accelerate(self, start: int, reader: Reader) -> int:
        """Where a pass begins that `skip_first_batches` shortens, or that only the loader was told the epoch of."""
        if reader.skipped and not (self.is_restored or self.running):
            self.require_counts_suffice("skip_first_batches")
        if reader.epoch and not (self.is_placed or self.running):
            return self.origin + reader.epoch * self.length
        # A loaded state has skipped the same batches already.
        back = start - reader.skipped
        if self.is_restored and not self.running and self.origin <= back == self.pass_start(start - 1):
            return back
        if start != self.pass_start(start):
            raise ValueError(
                f"skip_first_batches skips {reader.skipped} batches, but the BatchSampler is already "
                f"{start - self.pass_start(start)} into its pass: it resumes by itself, so skip none"
            )
        return start

    def refuse_if_prefetched(self, call: str) -> None:
        if self.running and self.running.reader.is_waiting():
            raise ValueError(f"the loader's workers have drawn batches already: call {call} before iterating over it")

    def set_epoch(self, epoch: int, by_trainer: bool) -> None:
        start, running = self.origin + epoch * self.length, self.current()
        if running and running.reader.is_waiting() and running.stop == start + self.length:
            return
        self.refuse_if_prefetched("set_epoch")
        if self.running or self.pass_start(self.sampler.position) != start:
            if by_trainer and not self.running:
                self.require_counts_suffice("The Trainer")
            self.sampler.seek(start)
            self.loaded, self.is_restored = {}, False
        self.settle()
        self.running, self.is_placed, self.is_chosen = None, True, True

    def position_after(self, consumed: int | None) -> int:
        """The next batch for a training loop that has had `consumed` of this pass, or as many as its loader says."""
        sampler, running = self.sampler, self.running
        if consumed is None:
            if (position := running.consumed() if running and self.current() else sampler.position) is None:
                raise ValueError(
                    "the loader draws ahead, out of order or through a wrapper, so the batches consumed are not known: "
                    "leave in_order=True, and pass consumed=, the number that this for loop has had"
                )
            return position
        start = running.start if running else sampler.position
        position = start + as_integer(consumed, "consumed", 0, sampler.position - start)
        is_lost = running and position not in running.drawn and position < sampler.position
        if running and is_lost and (has_own_state(sampler) or running.updates != sampler.updates):
            raise ValueError(f"batch {position} was drawn too long ago, with other weights: prefetch fewer batches")
        return position

    def _at(self, position: int) -> tuple[dict[str, int], Drawn]:
        fields, running = {"position": position, "pass_origin": self.origin, "pass_length": self.length}, self.current()
        return fields, running.drawn if running else self.loaded

    def state_at(self, position: int) -> State:
        fields, drawn = self._at(position)
        state = self.sampler.state_dict()
        return packed((copy.deepcopy(state) if has_own_state(self.sampler) else state) | fields, drawn)

    def snapshot(self) -> State | DeferredState:
        """The state for StatefulDataLoader, which asks as it draws, and picks that of the last batch consumed."""
        if has_own_state(self.sampler) or not is_adaptive(self.sampler):
            return self.state_at(self.sampler.position)
        state, running = DeferredState(self.sampler, *self._at(self.sampler.position)), self.current()
        if running and running.reader.ahead:
            self.deferred[id(state)] = state
        else:
            state.settle()
        return state

    def settle(self, consumed: int | None = None) -> None:
        """Fix the deferred states of the steps before batch `consumed`, or else all."""
        for key, state in list(self.deferred.items()):
            if consumed is None or state.position <= consumed:
                self.deferred.pop(key).settle()

    def load(self, state: State, length: int, origin: int) -> None:
        state, drawn = unpacked(state, self.sampler)
        self.settle()
        self.sampler.load_state_dict(state)
        self.length, self.origin, self.running, self.loaded = length, origin, None, drawn
        self.is_placed = self.is_restored = self.is_chosen = True
