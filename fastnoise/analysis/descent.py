"""Runs of stochastic gradient descent."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .._core.aliases import Array, ArrayLike, Floats, Indices
from .._core.arguments import as_integer
from .._core.gaussian import GaussianRows
from .._core.model import Model
from .._core.passes import copy_of_rows
from .._core.resources import require_memory
from .._core.results import Result
from .._core.small_sums import squared_norm
from .._core.steps import Descent, descend_with_noise
from ..gradients.cloud import Cloud
from ..gradients.statistics import moments
from ..sampling.sampler import RUN_STREAM, Sampler
from .exact import require_sampler
from .schedules import EpochDoubling, Schedule, step_sizes

BLOCK_NUMBERS = 1 << 22
MOST_BLOCK_STEPS = 1 << 17
# Threads meet this often, so that Ctrl-C is answered whichever of them is slowest.
BLOCK_NANOSECONDS = 2e8
# A run has diverged if its steps averaged this many times the length that the first gradients suggest.
RUNAWAY = 1e4
# So has one whose gradients and weights both grew this many times, however slowly.
GRADIENT_GROWTH, WEIGHT_GROWTH = 1e3, 1e2


@dataclass(frozen=True, eq=False, repr=False)
class Runs(Result):
    """The outcome of `sgd`: each run's last `w`, whether it `diverged`, and what was recorded after `steps`.

    `path` has the shape (runs, len(steps), M), and `averages`, under `EpochDoubling`, (runs, epochs, M). Weights
    that overflowed are infinite, never NaN. The curves need the risk's minimiser; where the iterates were kept,
    it is computed when a curve is first read.
    """

    w: Floats
    diverged: Array
    steps: Indices
    path: Floats | None = None
    averages: Floats | None = None
    _risk: Any = None
    _iterates: Floats | None = None

    @cached_property
    def _curves(self) -> Floats:
        return _curves(self._risk, [] if self._iterates is None else [self._iterates])

    @property
    def msd(self) -> Floats:
        """The mean over runs of ‖w - w*‖², at each recorded step."""
        return self._curves[0, :]

    @property
    def msd_error(self) -> Floats:
        """The standard error of `msd`; infinite for one run."""
        return self._curves[1, :]

    @property
    def excess_risk(self) -> Floats:
        """The mean over runs of the risk less its minimum, at each recorded step."""
        return self._curves[2, :]


def _value_or_infinity(risk: Any, w: Floats) -> float:
    try:
        return float(risk.value(w))
    except ValueError:
        return math.inf


@np.errstate(over="ignore", invalid="ignore")
def _curves(risk: Any, blocks: Iterable[Floats]) -> Floats:
    """The MSD, its error and the excess risk, from blocks of iterates with shape (runs, records, M)."""
    best = risk.minimize()
    least, pieces = risk.value(best), []
    for block in blocks:
        distances = np.sum((block - best.ravel()) ** 2, axis=2)
        spread = distances.std(0, ddof=1) if len(block) > 1 else np.full(block.shape[1], np.inf)
        values = np.array([[_value_or_infinity(risk, w) for w in run] for run in block]).reshape(distances.shape)
        pieces.append([distances.mean(0), spread / math.sqrt(len(block)), np.maximum(values.mean(0) - least, 0)])
    curves = _without_nan(np.concatenate(pieces, axis=1))
    curves.setflags(write=False)
    return curves


def _without_nan(values: Floats) -> Floats:
    values[np.isnan(values)] = np.inf
    return values


class _AdditiveDescent:
    """`Descent` for a risk whose draws are its full gradient plus normal noise."""

    def __init__(self, risk: Any, sampler: Sampler, keys: list[int], w0: Floats) -> None:
        self.gradient, self.w = risk.gradient, np.tile(w0.ravel(), (len(keys), 1))
        self.iterate_sums, self.step_nanoseconds = np.zeros_like(self.w), 500.0 * w0.size
        # A batch's mean noise is normal too, so a step takes one draw whatever the batch size.
        spread, zeros = np.full(w0.size, risk.noise_std / math.sqrt(sampler.batch_size)), np.zeros(w0.size)
        self.noises = [Model(GaussianRows(key, 0, 2**63 - 1, spread, zeros, 0.0)) for key in keys]

    @np.errstate(over="ignore", invalid="ignore")
    def advance(self, first: int, sizes: Floats, record_every: int) -> Floats:
        records = []
        for w, total, model in zip(self.w, self.iterate_sums, self.noises, strict=True):
            path = descend_with_noise(self.gradient, w, copy_of_rows(model, range(first, first + len(sizes)))[0], sizes)
            total += w + path[:-1].sum(0)
            w[:] = path[-1]
            records.append(path[record_every - 1 :: record_every].copy())
        return np.array(records)


class _Journey:
    """Cuts the steps into blocks that end at records and at epochs."""

    def __init__(self, risk: Any, w0: Floats, sampler: Sampler, step: float | Schedule, runs: int) -> None:
        keys = [sampler._key, *sampler._derived_keys(RUN_STREAM, 0, runs - 1)]
        self.step, self.first, self.done, self.travel = step, sampler.position, 0, 0.0
        self.epochs = step if isinstance(step, EpochDoubling) else None
        self.averages: list[Floats] = []
        self.descent: Descent | _AdditiveDescent
        if hasattr(risk, "risk"):
            self.descent = _AdditiveDescent(risk, sampler, keys, w0)
        else:
            self.descent = Descent(risk._model, sampler._scheme, keys, w0, self.epochs is not None)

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
            self.travel += float(sizes.sum())
            if self.epochs and self.done == epoch_end:
                self.averages.append(descent.iterate_sums / (self.epochs.first_epoch << len(self.averages)))
                descent.iterate_sums[:] = 0
            if block.size:
                yield block
        if steps % every:
            yield descent.w[:, None].copy()


def _mean_square(risk: Any, w: Floats, rows: Indices | None = None) -> float:
    """The mean of ‖gradient‖² over some or all rows; infinite if it overflows."""
    try:
        g = risk.gradients(w)
        if rows is not None:
            return Cloud(g, rows, 1 / len(rows), share=1.0, offset=g._penalty).sums()[1]
        known = moments(g)
    except ValueError:
        return math.inf
    return known.variance + squared_norm(known.mean)


@np.errstate(over="ignore", invalid="ignore")
def _blew_up(risk: Any, w0: Floats, w: Floats, settled: Array, rows_drawn: float) -> Array:
    """Which of the runs that seem `settled` ended among far larger gradients than they began with."""
    lengths = np.where(settled, np.einsum("ij,ij->i", w, w), 0)
    grown: Array = lengths > WEIGHT_GROWTH**2 * squared_norm(w0)
    if not grown.any():
        return grown
    # A share of the rows, at the longest w, settles the usual case for little beside the steps themselves.
    count = int(min(max(rows_drawn / 128, 32), 1 << 14, risk.n))
    rows = np.arange(count) * (risk.n // count)
    if _mean_square(risk, w[lengths.argmax()], rows) <= GRADIENT_GROWTH * _mean_square(risk, w0, rows):
        return np.zeros(len(w), bool)
    limit = GRADIENT_GROWTH**2 * _mean_square(risk, w0)
    grown[grown] = [_mean_square(risk, end) > limit for end in w[grown]]
    return grown


@np.errstate(over="ignore", invalid="ignore")
def _ran_away(risk: Any, w0: Floats, w: Floats, travel: float) -> Array:
    moves = w - w0.ravel()
    distances = np.sqrt(np.einsum("ij,ij->i", moves, moves))
    # Gradients at a good start can be nearly zero, so a move no longer than w0 itself shows nothing.
    distances -= math.sqrt(squared_norm(w0))
    g = risk.gradients(w0)
    # One row settles the usual case. The full pass also names a bad row of X, which is no divergence.
    if (distances <= RUNAWAY * travel * math.sqrt(squared_norm(g.toarray([0])))).all():
        return np.zeros(len(w), bool)
    start = moments(g)
    within: Array = distances <= RUNAWAY * travel * math.sqrt(start.variance + squared_norm(start.mean))
    return ~within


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
    require_sampler(sampler, risk.n)
    start = getattr(risk, "risk", risk)._model.checked(w0, True, "w0")
    steps = as_integer(steps, "steps", 0, sampler._scheme.limit - sampler.position)
    runs = as_integer(runs, "runs", 1)
    every = (
        as_integer(record_every, "record_every", 1) if record_every is not None else 1 if record_path else steps or 1
    )
    keep = record_path or record_every is None
    step_sizes(step, 0, 1)
    require_memory(runs * (4.0 * start.size + 64), f"{runs} runs")
    require_memory(steps / every * (2 * runs * start.size if keep else 8), f"{steps // every} records")

    journey = _Journey(risk, start, sampler, step, runs)
    blocks = journey.records(steps, every)
    iterates = _without_nan(np.concatenate(list(blocks), axis=1)) if keep else None
    curves = None if keep else _curves(risk, blocks)
    w = _without_nan(journey.descent.w.copy())
    averages = None
    if journey.epochs:
        averages = _without_nan(np.array(journey.averages).reshape(-1, runs, *start.shape).swapaxes(0, 1).copy())
    path = iterates.reshape(runs, -1, *start.shape) if record_path and iterates is not None else None
    recorded = np.append(np.arange(0, steps, every), steps)
    diverged = _ran_away(risk, start, w, journey.travel)
    diverged |= _blew_up(risk, start, w, ~diverged, steps * sampler.batch_size)
    result = Runs(w.reshape(runs, *start.shape), diverged, recorded, path, averages, risk, iterates)
    if curves is not None:
        vars(result)["_curves"] = curves
    return result
