"""How far Lightning has got. Its checkpoints count batches, but by themselves leave a batch sampler out."""

from __future__ import annotations

import copy
import math
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from lightning.pytorch.loops import _FitLoop


class Progress(NamedTuple):
    passes: int  # that are over
    batches: int  # of the pass that is under way
    is_resuming: bool
    setup: object  # changes whenever Lightning sets up its loaders


def trains_on(fit_loop: _FitLoop, source: object) -> bool:
    loaders = () if fit_loop._combined_loader is None else fit_loop._combined_loader.flattened
    return any(getattr(loader, "_index_sampler", None) is source for loader in loaders)


def _pending(fit_loop: _FitLoop) -> Mapping[str, Any] | None:
    """The loop's part of a checkpoint that is not restored yet, as under `estimated_stepping_batches`."""
    loops: Mapping[str, Mapping[str, Any]] = fit_loop.trainer._checkpoint_connector._loaded_checkpoint.get("loops", {})
    return loops.get("fit_loop")


def progress_of(fit_loop: _FitLoop, length: int) -> Progress:
    """Lightning's progress through a loader of `length` batches a pass."""
    counts, epoch, loaders = fit_loop.epoch_loop.batch_progress, fit_loop.epoch_progress, fit_loop._combined_loader
    if (is_resuming := getattr(fit_loop, "is_resuming", None)) is None and fit_loop.trainer.ckpt_path:
        raise ValueError("this Lightning does not say when it is resuming, so rows could repeat: install Lightning 2.6")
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
    epochs = epoch.current.processed if odd else epochs
    # Beside a longer loader, an epoch takes several passes.
    passes = epochs * -(-steps // length) + done // length
    return Progress(passes, done % length, bool(is_resuming or goes_on), weakref.ref(fit_loop._data_fetcher))


def unloaded_state(fit_loop: _FitLoop, source: object) -> Mapping[str, Any] | None:
    """`source`'s part of a StatefulDataLoader's state. At an epoch's end Lightning saves one, but does not load it."""
    stateful = [loader for loader in fit_loop._combined_loader.flattened if hasattr(loader, "load_state_dict")]
    saved = _pending(fit_loop)
    states = saved["state_dict"].get("combined_loader", ()) if saved else fit_loop._combined_loader_states_to_load
    for loader, state in zip(stateful, states, strict=False):
        if getattr(loader, "_index_sampler", None) is source:
            main: Mapping[str, Mapping[str, Any]] = state.get("_snapshot", {}).get("_main_snapshot", state)
            return main.get("_index_sampler_state")
    return None
