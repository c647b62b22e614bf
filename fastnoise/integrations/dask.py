"""Risks and gradients whose rows lie in Dask chunks. Workers reduce each chunk, and only the results travel.

The work runs on Dask's current scheduler: that of the latest `Client`, or else threads in this process.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import dask
import numpy as np

from .._core.aliases import Array, ArrayLike, Floats
from .._core.arguments import as_floats, as_integer
from .._core.resources import require_memory
from ..analysis.fingerprints import described, digest
from ..analysis.paths import moments_along
from ..gradients.cloud import require_covariance
from ..gradients.labels import as_labels, distinct_labels
from ..gradients.lazy import Gradients, as_gradients
from ..gradients.matrix import as_rows
from ..gradients.statistics import MERGED_FOURTH_WIDTH, Moments, measure
from ..risks.generated import GeneratedRisk
from ..risks.linear import LinearRisk
from ..risks.losses import loss_spec
from .dask_blocks import Part, blocks_of, fold, in_whole_rows, row_ranges, with_known_shape

__all__ = ["ChunkedGradients", "ChunkedRisk", "distribute"]

# A chunk of generated rows has about this many entries, unless that makes too many chunks.
CHUNK_NUMBERS = 1 << 27
DEFAULT_CHUNKS = 1 << 12
WORDS_PER_TASK = 1000.0


def _refuse(*args: Any, **options: Any) -> NoReturn:
    raise TypeError(
        "this needs the rows in one process, but they are in Dask chunks. On chunks there are `moments`, `noise` and "
        "`noise_sweep` for uniform schemes, `norms()`, and the full `value` and `gradient`; for the rest, use a "
        "memmap, an undivided generated risk, or `X.compute()`"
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

    _model = _point = _anchor = _penalty = _source = property(_refuse)
    toarray = _refuse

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

    def _moments(self, covariance: bool, fourth: bool) -> Moments:
        if fourth and not covariance and self._size > MERGED_FOURTH_WIDTH:
            raise ValueError("fourth moments of chunks this wide need their covariance: pass covariance=True")
        if covariance or fourth:
            require_covariance(self._size)
        total: Moments = fold(self._parts, partial(_measured, self._view, covariance or fourth, fourth), operator.add)
        return total if covariance else replace(total, covariance=None)


def _unchanged(block: Any) -> Any:
    return block


def _parts_of(ranges: list[tuple[int, int]], build: Callable[..., Any], *columns: list[Any]) -> list[Part]:
    return [Part(start, stop, build, tuple(blocks)) for (start, stop), *blocks in zip(ranges, *columns, strict=True)]


def gradients_of_array(g: Any) -> Gradients:
    """The rows of an N x M Dask array as gradients."""
    matrix = in_whole_rows(g, "g")
    return ChunkedGradients(_parts_of(row_ranges(matrix), _unchanged, blocks_of(matrix)), matrix.shape[1], as_gradients)


def _column_blocks(values: Any, name: str, matrix: Any) -> list[Any]:
    """One value for each row of the matrix, cut as the matrix is."""
    column: Any
    if not dask.is_dask_collection(values):
        column = as_labels(values, name)
    elif (column := with_known_shape(values)).shape[1:] == (1,):
        column = column.rechunk({1: -1})[:, 0]
    if column.shape != matrix.shape[:1]:
        raise ValueError(f"{name} has shape {column.shape}, but X has {matrix.shape[0]} rows")
    if dask.is_dask_collection(column):
        return blocks_of(column.rechunk(matrix.chunks[:1]))
    return [column[start:stop] for start, stop in row_ranges(matrix)]


def _labels_in(block: Any) -> Array:
    return distinct_labels(as_labels(block, "y"))


def _union(first: Array, second: Array) -> Array:
    # Chunks of text and chunks of numbers would be joined as text.
    if (first.dtype.kind in "SUT") != (second.dtype.kind in "SUT"):
        raise ValueError("y's labels must be all numbers or all text, none missing")
    return np.union1d(first, second)


def _weight_share(n: int, block: Any) -> float:
    """The block's term in the mean of all n weights."""
    weights = as_floats(block, "sample_weight")
    for row in np.flatnonzero(weights < 0)[:1]:
        raise ValueError(f"sample_weight[{row}] is negative: {weights[row]}")
    return float(np.sum(weights / n))


def _chunk_risk(options: dict[str, Any], classes: Any, mean_weight: float, X: Any, y: Any, weights: Any) -> LinearRisk:
    """A chunk's risk, whose classes and scale of weights are those of all rows."""
    matrix, rows = as_rows(X, "X")
    targets = loss_spec(options["loss"]).read_targets(y, classes)
    weights = None if weights is None else as_floats(weights, "sample_weight") / mean_weight
    if len(targets.encoded) != rows.n or (weights is not None and weights.shape != (rows.n,)):
        raise ValueError(f"a chunk of X has {rows.n} rows, but that of y or sample_weight has not")
    risk = LinearRisk.__new__(LinearRisk)
    risk._assemble(matrix, rows, targets, weights, **options)
    return risk


def _share(method: str, w: Floats, n: int, risk: LinearRisk) -> Any:
    """A chunk's term in a mean over all n rows."""
    return getattr(risk, method)(w) * (risk.n / n)


def _add_pointwise(first: list[Moments], second: list[Moments]) -> list[Moments]:
    return list(map(operator.add, first, second))


def _digests(risk: LinearRisk) -> list[str]:
    return [digest(described(risk))]


class ChunkedRisk(LinearRisk):
    """What `LinearRisk` gives for a Dask array or DataFrame X, and `distribute` for generated rows.

    `y` and `sample_weight` may be in memory or chunked in any way. It has the full `value` and `gradient`, and
    `gradients`, which serve `moments`, and `noise` for uniform schemes. What needs single rows raises a TypeError.
    """

    def __init__(
        self,
        X: ArrayLike,
        y: ArrayLike,
        loss: str,
        *,
        l2: float = 0.0,
        l1: float = 0.0,
        intercept: bool = False,
        sample_weight: ArrayLike = None,
        classes: ArrayLike = None,
        huber_delta: float = 1.0,
    ) -> None:
        has_classes = loss_spec(loss).read_targets([0, 1], None).classes is not None
        matrix = in_whole_rows(X, "X")
        (n, width), ranges, targets = matrix.shape, row_ranges(matrix), _column_blocks(y, "y", matrix)
        labels = [0.0]
        if has_classes:
            labels = fold(_parts_of(ranges, _unchanged, targets), _labels_in, _union) if classes is None else classes
        options: dict[str, Any] = {"loss": loss, "l2": l2, "l1": l1, "intercept": intercept, "huber_delta": huber_delta}
        # A row of zeros for each label checks the options, and knows the shape of w and the penalty.
        zeros = np.broadcast_to(0.0, (len(as_labels(labels, "classes")), width))
        template = LinearRisk(zeros, labels, classes=classes, **options)
        weights: list[Any] = [None] * len(ranges)
        mean_weight = 1.0
        if sample_weight is not None:
            weights = _column_blocks(sample_weight, "sample_weight", matrix)
            mean_weight = fold(_parts_of(ranges, _unchanged, weights), partial(_weight_share, n), operator.add)
            if not mean_weight:
                raise ValueError("sample_weight is all zero")
        build = partial(_chunk_risk, options, template.classes, mean_weight)
        self._join(template, _parts_of(ranges, build, blocks_of(matrix), targets, weights), matrix, y)

    def _join(self, template: LinearRisk, parts: list[Part], X: Any = None, y: Any = None) -> None:
        self._template, self._parts, self._X, self._y = template, parts, X, y

    _model = _targets = _spec = sample_weight = property(_refuse)
    derivatives = minimize = constants = _hessian = _refuse
    w_shape, loss, l2, l1, intercept, classes = (
        property(operator.attrgetter(f"_template.{name}"))
        for name in ("w_shape", "loss", "l2", "l1", "intercept", "classes")
    )

    @property
    def n(self) -> int:
        """The number of rows."""
        return self._parts[-1].stop

    @property
    def y(self) -> Any:
        """The targets or labels as they were given; None if the rows are generated."""
        return self._y

    def __repr__(self) -> str:
        return f"<ChunkedRisk: {self.n} x {self._template._model.rows.width} in {len(self._parts)} chunks, {self.loss}>"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def _mean(self, method: str, w: ArrayLike) -> Any:
        return fold(self._parts, partial(_share, method, self._template._model.checked(w), self.n), operator.add)

    def value(self, w: ArrayLike) -> float:
        """The risk at `w`."""
        return float(self._mean("value", w))

    def gradient(
        self, w: ArrayLike, indices: ArrayLike = None, *, correction: ArrayLike = None, out: Floats | None = None
    ) -> Floats:
        """The mean gradient of all rows, shaped like `w`."""
        if indices is not None or correction is not None:
            _refuse()
        # The gradient of no rows checks `out`, and is zero.
        self._template.gradient(w, [], out=None if out is None else np.empty_like(out))
        result: Floats = np.positive(self._mean("gradient", w), out=out)
        return result

    def gradients(self, w: ArrayLike) -> Gradients:
        """The per-sample gradients at a copy of `w`, which stay on the workers."""
        point = self._template._model.checked(w, True)
        return ChunkedGradients(self._parts, point.size, operator.methodcaller("gradients", point), of_risk=True)

    def _moments_along(self, points: Floats) -> list[Moments]:
        found: list[Moments] = fold(self._parts, partial(moments_along, points=points), _add_pointwise)
        return found

    def _fingerprint(self) -> Any:
        return fold(self._parts, _digests, operator.add)


def distribute(risk: LinearRisk, *, chunk_rows: int | None = None) -> ChunkedRisk:
    """Split a risk of generated rows, from `model.sample(n)`, into Dask tasks of `chunk_rows` rows each.

    Each worker generates its own rows. The default split depends only on the risk's shape, so the results are the
    same on any cluster.
    """
    if not isinstance(risk, GeneratedRisk):
        raise TypeError(
            f"risk must have generated rows, as from `GaussianRegression(...).sample(n)`, not {risk!r:.100}; "
            "for stored rows, give LinearRisk a Dask array"
        )
    if chunk_rows is None:
        chunk_rows = max(CHUNK_NUMBERS // math.prod(risk.w_shape), -(-risk.n // DEFAULT_CHUNKS))
    starts = range(0, risk.n, as_integer(chunk_rows, "chunk_rows", 1))
    require_memory(WORDS_PER_TASK * len(starts), f"{len(starts)} tasks of chunk_rows = {chunk_rows} rows")
    ranges = [(start, min(start + starts.step, risk.n)) for start in starts]
    chunked = object.__new__(ChunkedRisk)
    chunked._join(risk, [Part(*span, partial(risk._rows, *span)) for span in ranges])
    return chunked
