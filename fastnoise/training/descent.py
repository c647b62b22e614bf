"""Runs of stochastic gradient descent."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._core.matrix.gaussian import GaussianRows
from .._core.optim.called_steps import descend
from .._core.optim.steps import Descent
from .._core.passes.model import Model
from .._core.passes.walk import copy_of_rows
from .._core.runtime.aliases import ArrayLike, Floats, Indices
from .._core.runtime.arguments import as_integer
from .._core.runtime.resources import require_memory
from ..analysis.exact import require_sampler
from ..sampling.sampler import RUN_STREAM, Sampler, as_batches
from ..sampling.streaming import STREAM_ROWS
from .divergence import have_diverged
from .runs import Runs, curves_of_blocks, without_nan
from .schedules import EpochDoubling, Schedule, step_sizes

BLOCK_NUMBERS = 1 << 22
MOST_BLOCK_STEPS = 1 << 17
# Threads meet this often, so that Ctrl-C is answered whichever of them is slowest.
BLOCK_NANOSECONDS = 2e8
# A batch is worth sharing among threads if it has so many entries, and so many for each weight.
SHARED_BATCH_ENTRIES, SHARED_ENTRIES_PER_WEIGHT = 1 << 17, 32
# Up to this size, a product with a quadratic risk's Hessian is quicker than its gradient.
HESSIAN_SIZE = 256
GROUP_NUMBERS = 512
FEW_SUSPECTS = 32


class _CalledDescent:
    """`Descent` for steps that each ask the risk for a gradient. Groups of runs take turns."""

    def __init__(self, risk: Any, keys: list[int], w0: Floats, grouped: int) -> None:
        self.risk, self.keys, self.grouped, self.w = risk, keys, grouped, np.tile(w0.ravel(), (len(keys), 1))
        # A block's path is held whole, so this estimate also bounds the memory.
        self.iterate_sums, self.step_nanoseconds = np.zeros_like(self.w), 500.0 * w0.size * min(grouped, len(keys))

    def path(self, key: int, w: Floats, first: int, sizes: Floats) -> Floats:
        raise NotImplementedError

    @np.errstate(over="ignore", invalid="ignore")
    def advance(self, first: int, sizes: Floats, record_every: int) -> Floats:
        records = []
        for run in range(0, len(self.keys), self.grouped):
            w = self.w[run : run + self.grouped]
            path = self.path(self.keys[run], w, first, sizes)
            self.iterate_sums[run : run + self.grouped] += w + np.einsum("trm->rm", path[:-1])
            w[:] = path[-1]
            records.append(path[record_every - 1 :: record_every].swapaxes(0, 1).copy())
        return np.concatenate(records)


class _LargeBatchDescent(_CalledDescent):
    """All threads work on each batch."""

    def __init__(self, risk: Any, sampler: Sampler, keys: list[int], w0: Floats) -> None:
        super().__init__(risk, keys, w0, 1)
        require_memory(2.0 * sampler.batch_size, "one batch")
        self.sampler = sampler.__copy__()

    def path(self, key: int, w: Floats, first: int, sizes: Floats) -> Floats:
        sampler = self.sampler.replica(key, first)

        def estimate(point: Floats) -> Any:
            rows = sampler.draw()
            return self.risk.gradient(point, rows, correction=sampler.correction(rows))

        return descend(estimate, None, w, None, sizes)


class _AdditiveDescent(_CalledDescent):
    """For a risk whose draws are its full gradient plus normal noise. One generated row serves a group's step."""

    def __init__(self, risk: Any, sampler: Sampler, keys: list[int], w0: Floats) -> None:
        super().__init__(risk.risk, keys, w0, max(GROUP_NUMBERS // w0.size, 1))
        is_small_quadratic = risk._is_quadratic and w0.size <= HESSIAN_SIZE
        self.hessian = np.ascontiguousarray(risk.hessian_matrix(w0)) if is_small_quadratic else None
        # A batch's mean noise is normal too, so a step takes one draw whatever the batch size.
        self.spread = risk.noise_std / math.sqrt(sampler.batch_size)

    def path(self, key: int, w: Floats, first: int, sizes: Floats) -> Floats:
        rows = GaussianRows(key, first, STREAM_ROWS - first, np.full(w.size, self.spread), np.zeros(w.size), 0.0)
        return descend(self.risk.gradient, self.hessian, w, copy_of_rows(Model(rows), range(len(sizes)))[0], sizes)


def _has_large_batches(model: Model, sampler: Sampler) -> bool:
    entries = sampler.batch_size * model.classes * (model.rows.entries_per_row + 1)
    return bool(entries >= max(SHARED_BATCH_ENTRIES, SHARED_ENTRIES_PER_WEIGHT * model.n_params))


class SGDDriver:
    """Cuts the steps into blocks that end at records and at epochs."""

    def __init__(self, risk: Any, w0: Floats, sampler: Sampler, step: float | Schedule, runs: int) -> None:
        keys = [sampler.key, *sampler.derived_keys(RUN_STREAM, 0, runs - 1)]
        self.step, self.first, self.done, self.travel = step, sampler.position, 0, 0.0
        self.epochs = step if isinstance(step, EpochDoubling) else None
        self.risk, self.sampler, self.keys = risk, sampler, keys
        self.averages: list[Floats] = []
        self.descent: Descent | _CalledDescent
        if hasattr(risk, "risk"):
            self.descent = _AdditiveDescent(risk, sampler, keys, w0)
        elif _has_large_batches(risk.model, sampler):
            self.descent = _LargeBatchDescent(risk, sampler, keys, w0)
        else:
            self.descent = Descent(risk.model, sampler.scheme, keys, w0, self.epochs is not None)

    def records(self, steps: int, every: int) -> Iterator[Floats]:
        """Blocks of the iterates at the start, after every `every` steps, and at the end."""
        descent = self.descent
        yield descent.w[:, None].copy()
        longest = int(min(max(BLOCK_NANOSECONDS / descent.step_nanoseconds, 1), MOST_BLOCK_STEPS))
        longest = min(longest, every * max(BLOCK_NUMBERS // descent.w.size, 1))
        while self.done < steps:
            epoch_end = self.epochs.steps_for(len(self.averages) + 1) if self.epochs else steps
            count, into = min(longest, steps - self.done, epoch_end - self.done), self.done % every
            count = min(count, every - into) if into else count
            sizes = step_sizes(self.step, self.done, self.done + count)
            block = descent.advance(self.first + self.done, sizes, every - into)
            self.done += count
            with np.errstate(over="ignore"):
                self.travel += float(sizes.sum())
            if self.epochs and self.done == epoch_end:
                self.averages.append(descent.iterate_sums / (self.epochs.first_epoch << len(self.averages)))
                descent.iterate_sums[:] = 0
            if block.size:
                yield block
        if steps % every:
            yield descent.w[:, None].copy()

    def suspects(self, run: int) -> Indices | None:
        """If a slope can grow without limit, one rare row can blow up alone, so any that was drawn is suspect."""
        risk, size = self.risk, self.sampler.batch_size
        if risk.X is None or risk.loss_function.bounded_slope:
            return np.arange(min(risk.n, FEW_SUSPECTS))
        if self.done * size > min(risk.n / 4, BLOCK_NUMBERS):
            return None
        rows = as_batches(self.sampler.replica(self.keys[run], self.first).draw(self.done)).indices
        return rows if len(rows) else None


def sgd(
    risk: Any,
    w0: ArrayLike,
    sampler: Sampler,
    step: float | Schedule,
    *,
    steps: int,
    runs: int = 1,
    record_every: int | None = None,
    record_path: bool = False,
) -> Runs:
    """Take `steps` steps of `w -= step * estimate` from `w0`, in `runs` independent runs. The sampler stays put.

    Run 0 follows the sampler's own next batches. `step` is a number, `Decaying`, `EpochDoubling`, or any
    function from an array of step numbers to their sizes. The start and the end are recorded, and so is every
    `record_every`-th step; `record_path` keeps the iterates there, by default at every step. A run has diverged
    if it overflowed; if it went ‖w0‖ plus 10,000 times further than gradients as large as those at `w0` could carry
    it; or if its gradients grew 1000 times and its weights 100 times.

    A step on sparse rows costs their stored entries, unless the risk has an `l1` penalty.
    """
    if not hasattr(risk, "gradients"):
        raise TypeError(f"risk must be one of fastnoise's risks, not {type(risk).__name__}")
    require_sampler(sampler, risk.n, risk.axes.rows)
    start = getattr(risk, "risk", risk).model.checked(w0, True, "w0")
    steps = as_integer(steps, "steps", 0, sampler.scheme.limit - sampler.position)
    runs = as_integer(runs, "runs", 1)
    every = (
        as_integer(record_every, "record_every", 1) if record_every is not None else 1 if record_path else steps or 1
    )
    keep = record_path or record_every is None or (steps // every + 2) * runs * start.size <= BLOCK_NUMBERS
    step_sizes(step, 0, 1)
    require_memory(runs * (4.0 * start.size + 64), f"{runs} runs")
    require_memory(steps / every * (2 * runs * start.size if keep else 8), f"{steps // every} records")

    journey = SGDDriver(risk, start, sampler, step, runs)
    blocks = journey.records(steps, every)
    iterates = without_nan(np.concatenate(list(blocks), axis=1)) if keep else None
    curves = {} if keep else curves_of_blocks(risk, blocks)
    w = without_nan(journey.descent.w.copy())
    averages = None
    if journey.epochs:
        averages = without_nan(np.array(journey.averages).reshape(-1, runs, *start.shape).swapaxes(0, 1).copy())
    path = iterates.reshape(runs, -1, *start.shape) if record_path and iterates is not None else None
    recorded = np.append(np.arange(0, steps, every), steps)
    diverged = have_diverged(risk, start, w, journey.travel, journey.suspects)
    result = Runs(w.reshape(runs, *start.shape), diverged, recorded, path, averages, risk, iterates)
    vars(result).update(curves)
    return result
