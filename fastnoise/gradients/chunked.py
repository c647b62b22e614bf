"""Per-sample gradients whose rows lie in Dask chunks."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from .._core.runtime.aliases import Floats
from .._core.runtime.resources import require_memory
from ..inputs.axes import UNLABELLED, Axes, column_names
from .dask_blocks import Part, blocks_of, fold, in_whole_rows, parts_of
from .lazy import Gradients, as_gradients
from .statistics import MERGED_FOURTH_WIDTH, Moments, measure
from .weighted_rows import require_covariance


def needs_rows(*args: Any, **options: Any) -> NoReturn:
    raise TypeError(
        "this needs the rows in one process, but they are in Dask chunks. On chunks there are `moments`, `noise` and "
        "`noise_sweep` for uniform schemes, `norms()`, and the full `value` and `gradient`; for the rest, use a "
        "memmap, an undivided generated risk, or `dask.compute(X, y)`"
    )


def _measured(view: Callable[[Any], Gradients], covariance: bool, fourth: bool, held: Any) -> Moments:
    return measure(view(held), None, covariance, fourth)


def _norms(view: Callable[[Any], Gradients], held: Any) -> list[Floats]:
    return [view(held).norms()]


def _subtracted(first: Callable[[Any], Gradients], second: Callable[[Any], Gradients], held: Any) -> Gradients:
    return first(held) - second(held)


class ChunkedGradients(Gradients):
    """Per-sample gradients in Dask chunks. They have `shape`, `norms()` and `g - h`, and are never fetched."""

    def __init__(self, parts: list[Part], size: int, view: Callable[[Any], Gradients], of_risk: bool = False) -> None:
        # `view` turns what a part builds into its gradients.
        self._parts, self._size, self._view, self._of_risk = parts, size, view, of_risk

    model = point = anchor = penalty_grad = source = property(needs_rows)
    toarray = needs_rows
    axes = UNLABELLED

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkedGradients, (self._parts, self._size, self._view, self._of_risk)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows, and the length of one flattened gradient."""
        return self._parts[-1].stop, self._size

    def __sub__(self, other: Gradients) -> Gradients:
        if not isinstance(other, Gradients):
            return NotImplemented
        if not (isinstance(other, ChunkedGradients) and other._parts is self._parts and self._of_risk & other._of_risk):
            raise ValueError("only the gradients of one and the same risk can be subtracted, and only once")
        return ChunkedGradients(self._parts, self._size, partial(_subtracted, self._view, other._view))

    def norms(self) -> Floats:
        """The Euclidean norm of each gradient, penalty included, as a NumPy array."""
        require_memory(2.0 * self.shape[0], f"the norms of {self.shape[0]} gradients")
        return np.concatenate(fold(self._parts, partial(_norms, self._view), operator.add))

    def moments(self, covariance: bool, fourth: bool) -> Moments:
        if fourth and not covariance and self._size > MERGED_FOURTH_WIDTH:
            raise ValueError("fourth moments of chunks this wide need their covariance: pass covariance=True")
        if covariance or fourth:
            require_covariance(self._size)
        total: Moments = fold(self._parts, partial(_measured, self._view, covariance or fourth, fourth), operator.add)
        return total if covariance else replace(total, covariance=None)


def _named(names: list[Hashable] | None, block: Any) -> Gradients:
    g = as_gradients(block)
    g.model.rows.axes = Axes(columns=names)
    return g


def gradients_of_array(g: Any) -> Gradients:
    """The rows of an N x M Dask array as gradients."""
    matrix = in_whole_rows(g, "g")
    return ChunkedGradients(parts_of(matrix, blocks_of(matrix)), matrix.shape[1], partial(_named, column_names(g)))
