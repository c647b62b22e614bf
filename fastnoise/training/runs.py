"""What runs of SGD leave: their iterates, and the curves of their errors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .._core.runtime.aliases import Array, Floats, Indices
from ..results import Result
from ..sampling.sampler import read_only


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
    # Why there are no distances, if the iterates were not kept.
    _refusal: str | None = None

    @cached_property
    def _minimizer(self) -> Floats:
        best: Floats = self._risk.minimize()
        return best

    @cached_property
    def _distances(self) -> Floats:
        if self._iterates is None:
            raise ValueError(self._refusal)
        measure = _measure(self._risk, self._minimizer, self._iterates)
        return read_only(_distances(measure, self._iterates))

    @property
    def msd(self) -> Floats:
        """The mean over runs of ‖w - w*‖², at each recorded step. Of many minimisers, w* is the nearest to w."""
        return self._distances[0, :]

    @property
    def msd_error(self) -> Floats:
        """The standard error of `msd`; infinite for one run."""
        return self._distances[1, :]

    @cached_property
    def excess_risk(self) -> Floats:
        """The mean over runs of the risk less its minimum, at each recorded step."""
        return read_only(self._excess_risk_at(np.arange(len(self.steps))))

    def _excess_risk_at(self, records: Indices) -> Floats:
        """Each record costs a reading of the data for each run, unless the curve is known already."""
        if self._iterates is None:
            return self.excess_risk[records]
        return _excess_risks(self._risk, self._minimizer, self._iterates[:, records])


def _value_or_infinity(risk: Any, w: Floats) -> float:
    try:
        return float(risk.value(w))
    except ValueError:
        return math.inf


def _measure(risk: Any, best: Floats, iterates: Floats) -> Callable[[Floats], Floats]:
    from ..solvers.minimizer_set import distances_to_minimizers

    return distances_to_minimizers(risk, best, iterates[0, 0])


@np.errstate(over="ignore", invalid="ignore")
def _distances(measure: Callable[[Floats], Floats], iterates: Floats) -> Floats:
    """The MSD and its error, from iterates with shape (runs, records, M)."""
    squares = measure(iterates.reshape(-1, iterates.shape[2])).reshape(iterates.shape[:2])
    spread = squares.std(0, ddof=1) if len(squares) > 1 else np.full(squares.shape[1], np.inf)
    return without_nan(np.array([squares.mean(0), spread / math.sqrt(len(squares))]))


@np.errstate(over="ignore", invalid="ignore")
def _excess_risks(risk: Any, best: Floats, iterates: Floats) -> Floats:
    values = np.array([[_value_or_infinity(risk, w) for w in run] for run in iterates])
    return without_nan(np.maximum(values.mean(0) - risk.value(best), 0))


def curves_of_blocks(risk: Any, blocks: Iterator[Floats]) -> dict[str, Any]:
    """What `Runs` would compute from the iterates, from blocks of them that are not kept."""
    best, first = risk.minimize(), next(blocks)
    curves: dict[str, Any] = {}
    try:
        measure = _measure(risk, best, first)
    except ValueError as error:
        # The runs are worth having without their distances.
        measure, curves["_refusal"] = None, str(error)
    distances, excess_risks = [], []
    for block in itertools.chain([first], blocks):
        excess_risks.append(_excess_risks(risk, best, block))
        if measure:
            distances.append(_distances(measure, block))
    if distances:
        curves["_distances"] = read_only(np.concatenate(distances, axis=1))
    return curves | {"excess_risk": read_only(np.concatenate(excess_risks))}


def without_nan(values: Floats) -> Floats:
    values[np.isnan(values)] = np.inf
    return values
