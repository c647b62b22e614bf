"""Resumes from Lightning's and Accelerate's checkpoints, which by themselves leave a batch sampler out."""

from __future__ import annotations

import copy
import math
import weakref
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

_joined = weakref.WeakSet[object]()


class Progress(NamedTuple):
    passes: int  # that are over
    batches: int  # of the pass that is under way
    is_resuming: bool
    setup: object  # changes whenever Lightning sets up its loaders


def trains_on(fit_loop: Any, source: object) -> bool:
    loaders = () if fit_loop._combined_loader is None else fit_loop._combined_loader.flattened
    return any(getattr(loader, "batch_sampler", None) is source for loader in loaders)


def _pending(fit_loop: Any) -> Any:
    """The loop's part of a checkpoint that is not restored yet, as under `estimated_stepping_batches`."""
    return fit_loop.trainer._checkpoint_connector._loaded_checkpoint.get("loops", {}).get("fit_loop")


def progress_of(fit_loop: Any, length: int) -> Progress:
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


def unloaded_state(fit_loop: Any, source: object) -> Any:
    """`source`'s part of a StatefulDataLoader's state. At an epoch's end Lightning saves one, but does not load it."""
    stateful = [loader for loader in fit_loop._combined_loader.flattened if hasattr(loader, "load_state_dict")]
    saved = _pending(fit_loop)
    states = saved["state_dict"].get("combined_loader", ()) if saved else fit_loop._combined_loader_states_to_load
    for loader, state in zip(stateful, states, strict=False):
        if getattr(loader, "batch_sampler", None) is source:
            return state.get("_snapshot", {}).get("_main_snapshot", state).get("_index_sampler_state")
    return None


def join_checkpoints(accelerator: Any, kind: type) -> None:
    """Have Accelerate save and load its loaders' batch samplers of class `kind`.

    Each gets a file of its own. A registered object would have to be there whenever the checkpoint is loaded.
    """
    if not accelerator.use_stateful_dataloader and accelerator not in _joined:
        _joined.add(accelerator)
        accelerator.register_save_state_pre_hook(partial(_save, accelerator, kind))
        accelerator.register_load_state_pre_hook(partial(_load, accelerator, kind))


def _files(accelerator: Any, kind: type, folder: str) -> list[tuple[Any, Path]]:
    sources = (loader.batch_sampler for loader in accelerator._dataloaders)
    inner = (source if isinstance(source, kind) else getattr(source, "batch_sampler", None) for source in sources)
    ours = enumerate(source for source in inner if isinstance(source, kind))
    return [(b, Path(folder, f"fastnoise_batches_{i}.pt")) for i, b in ours if b not in accelerator._custom_objects]


def _save(accelerator: Any, kind: type, models: object, weights: object, folder: str) -> None:
    for batches, file in _files(accelerator, kind, folder):
        accelerator.save(batches.state_dict(), file)


def _load(accelerator: Any, kind: type, models: object, folder: str) -> None:
    remedy = "to load the rest of the checkpoint, first call the BatchSampler's set_epoch or load_state_dict"
    for batches, file in _files(accelerator, kind, folder):
        if batches._is_chosen:
            continue
        if not file.exists():
            raise ValueError(f"{folder} holds no state for the BatchSampler of {batches.sampler!r}: {remedy}")
        try:
            batches.load_state_dict(torch.load(file, weights_only=True))
        except ValueError as error:
            raise ValueError(
                f"{file} does not fit the BatchSampler of {batches.sampler!r} ({error}): {remedy}"
            ) from None
        batches._is_chosen = False
