"""How far a Lightning Trainer has got. It restores its own counters from a checkpoint, but not a plain DataLoader."""

from __future__ import annotations

import copy
import math
from typing import Any, NamedTuple


class Progress(NamedTuple):
    passes: int  # that are over
    batches: int  # of the pass that is under way
    is_resuming: bool


def _pending(fit_loop: Any) -> dict[str, Any] | None:
    """The loop's part of a checkpoint that is not restored yet, as under `estimated_stepping_batches`."""
    saved: dict[str, Any] = fit_loop.trainer._checkpoint_connector._loaded_checkpoint.get("loops", {})
    return saved.get("fit_loop")


def progress_of(fit_loop: Any, length: int) -> Progress:
    """The Trainer's progress through a loader of `length` batches a pass."""
    counts, epoch, loaders = fit_loop.epoch_loop.batch_progress, fit_loop.epoch_progress, fit_loop._combined_loader
    is_resuming = bool(getattr(fit_loop, "is_resuming", fit_loop.restarting))
    is_restarting = is_resuming and fit_loop.epoch_loop.restarting
    if saved := _pending(fit_loop):
        counts, epoch = (copy.deepcopy(progress) for progress in (counts, epoch))
        counts.load_state_dict(saved["epoch_loop.batch_progress"])
        epoch.load_state_dict(saved["epoch_progress"])
        is_resuming, is_restarting = True, fit_loop._iteration_based_training()
    most = (min if loaders._mode == "min_size" else max)(loaders.limits)
    steps = max(int(most), 1) if math.isfinite(most) else length
    # A validation that the checkpoint interrupted is finished first, and Lightning then forgets that it is restarting.
    is_within = epoch.current.started > epoch.current.processed and counts.current.processed > 0
    goes_on = (is_restarting or is_within) and counts.current.processed < steps
    done = counts.current.processed if goes_on else 0
    # Lightning also counts an epoch that `max_steps` cut short and a resume finishes, so batches are the better guide.
    epochs, odd = divmod(counts.total.processed - done, steps)
    if odd:
        epochs = epoch.current.processed
    # Beside a longer loader, an epoch takes several passes.
    return Progress(epochs * -(-steps // length) + done // length, done % length, is_resuming or goes_on)


def unloaded_state(fit_loop: Any, source: object) -> Any:
    """`source`'s part of a StatefulDataLoader's state. At an epoch's end Lightning saves one, but does not load it."""
    stateful = [loader for loader in fit_loop._combined_loader.flattened if hasattr(loader, "load_state_dict")]
    saved = _pending(fit_loop)
    states = saved["state_dict"].get("combined_loader", ()) if saved else fit_loop._combined_loader_states_to_load
    for loader, state in zip(stateful, states, strict=False):
        if getattr(loader, "batch_sampler", None) is source:
            return state.get("_snapshot", {}).get("_main_snapshot", state).get("_index_sampler_state")
    return None
