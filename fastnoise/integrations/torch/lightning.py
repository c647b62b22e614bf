"""How far a Lightning Trainer has got. It restores its own counters from a checkpoint, but not a plain DataLoader."""

from __future__ import annotations

import math
from typing import Any, NamedTuple


class Progress(NamedTuple):
    passes: int  # that are over
    batches: int  # of the pass that is under way
    is_resuming: bool


def progress_of(fit_loop: Any, length: int) -> Progress:
    """The Trainer's progress through a loader of `length` batches a pass."""
    counts, loaders = fit_loop.epoch_loop.batch_progress, fit_loop._combined_loader
    most = (min if loaders._mode == "min_size" else max)(loaders.limits)
    steps = max(int(most), 1) if math.isfinite(most) else length
    is_resuming = bool(getattr(fit_loop, "is_resuming", fit_loop.restarting))
    goes_on = is_resuming and fit_loop.epoch_loop.restarting and counts.current.processed < steps
    done = counts.current.processed if goes_on else 0
    # Lightning also counts an epoch that `max_steps` cut short and a resume finishes, so batches are the better guide.
    epochs, odd = divmod(counts.total.processed - done, steps)
    if odd:
        epochs = fit_loop.epoch_progress.current.processed
    # Beside a longer loader, an epoch takes several passes.
    return Progress(epochs * -(-steps // length) + done // length, done % length, is_resuming)


def unloaded_state(fit_loop: Any, source: object) -> Any:
    """`source`'s part of a StatefulDataLoader's state. At an epoch's end Lightning saves one, but does not load it."""
    stateful = [loader for loader in fit_loop._combined_loader.flattened if hasattr(loader, "load_state_dict")]
    for loader, state in zip(stateful, fit_loop._combined_loader_states_to_load, strict=False):
        if getattr(loader, "batch_sampler", None) is source:
            return state.get("_snapshot", {}).get("_main_snapshot", state).get("_index_sampler_state")
    return None
