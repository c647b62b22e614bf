"""A linear risk whose rows lie in Dask chunks."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from .._core.runtime.aliases import Array, ArrayLike, Floats
from .._core.runtime.arguments import as_floats
from ..gradients.chunked import ChunkedGradients, needs_rows
from ..gradients.dask_blocks import Part, fold, parts_of
from ..gradients.lazy import Gradients
from ..gradients.statistics import Moments, moments_at
from ..inputs.axes import Axes, column_names, row_labels, same_rows
from ..inputs.labels import as_labels, distinct_labels
from ..inputs.matrix import as_rows
from ..losses.builtin import as_loss
from .dask_rows import paired_blocks
from .linear import LinearRisk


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


def _chunk_risk(
    options: dict[str, Any],
    classes: Any,
    mean_weight: float,
    X: Any,
    y: Any,
    weights: Any,
    names: list[Hashable] | None = None,
) -> LinearRisk:
    """A chunk's risk, whose classes and scale of weights are those of all rows."""
    same_rows(X=row_labels(X), y=row_labels(y), sample_weight=row_labels(weights))
    matrix, rows = as_rows(X, "X")
    rows.axes = Axes(columns=names)
    targets = as_loss(options["loss"]).read_targets(y, classes)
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


def _moments_at(points: Floats, risk: LinearRisk) -> list[Moments]:
    return moments_at([risk.gradients(w) for w in points])


def _listed(job: Callable[[LinearRisk], Any], risk: LinearRisk) -> list[Any]:
    return [job(risk)]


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
        has_classes = as_loss(loss).read_targets([1, 2], None).classes is not None
        matrix, blocks = paired_blocks(X, y=y, **({} if sample_weight is None else {"sample_weight": sample_weight}))
        (n, width), targets, names = matrix.shape, blocks["y"], column_names(X)
        labels = [0.0]
        if has_classes:
            labels = fold(parts_of(matrix, targets), _labels_in, _union) if classes is None else classes
        options: dict[str, Any] = {"loss": loss, "l2": l2, "l1": l1, "intercept": intercept, "huber_delta": huber_delta}
        # A row of zeros for each label checks the options, and knows the shape of w and the penalty.
        zeros = np.broadcast_to(0.0, (len(as_labels(labels, "classes")), width))
        template = LinearRisk(zeros, labels, classes=classes, **options)
        template.model.rows.axes = template.axes._replace(columns=names)
        weights = blocks.get("sample_weight", [None] * len(targets))
        mean_weight = 1.0
        if sample_weight is not None:
            mean_weight = fold(parts_of(matrix, weights), partial(_weight_share, n), operator.add)
            if not mean_weight:
                raise ValueError("sample_weight is all zero")
        build = partial(_chunk_risk, options, template.classes, mean_weight, names=names)
        self._join(template, parts_of(matrix, blocks["X"], targets, weights, build=build), matrix, y)

    def _join(self, template: LinearRisk, parts: list[Part], X: Any = None, y: Any = None) -> None:
        self._template, self._parts, self._X, self._y = template, parts, X, y

    model = targets = loss_function = sample_weight = property(needs_rows)
    derivatives = minimize = constants = hessian_matrix = needs_rows
    w_shape, loss, l2, l1, intercept, classes, axes = (
        property(operator.attrgetter(f"_template.{name}"))
        for name in ("w_shape", "loss", "l2", "l1", "intercept", "classes", "axes")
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
        n_features = self._template.model.rows.n_features
        return f"<ChunkedRisk: {self.n} x {n_features} in {len(self._parts)} chunks, {self.loss}>"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def _mean(self, method: str, w: ArrayLike) -> Any:
        return fold(self._parts, partial(_share, method, self._template.model.checked(w), self.n), operator.add)

    def value(self, w: ArrayLike) -> float:
        """The risk at `w`."""
        return float(self._mean("value", w))

    def gradient(
        self, w: ArrayLike, indices: ArrayLike = None, *, correction: ArrayLike = None, out: Floats | None = None
    ) -> Floats:
        """The mean gradient of all rows, shaped like `w`."""
        if indices is not None or correction is not None:
            needs_rows()
        # The gradient of no rows checks `out`, and is zero.
        self._template.gradient(w, [], out=None if out is None else np.empty_like(out))
        result: Floats = np.positive(self._mean("gradient", w), out=out)
        return result

    def gradients(self, w: ArrayLike) -> Gradients:
        """The per-sample gradients at a copy of `w`, which stay on the workers."""
        point = self._template.model.checked(w, True)
        return ChunkedGradients(self._parts, point.size, operator.methodcaller("gradients", point), of_risk=True)

    def moments_along(self, points: Floats) -> list[Moments]:
        found: list[Moments] = fold(self._parts, partial(_moments_at, points), _add_pointwise)
        return found

    def of_each_chunk(self, job: Callable[[LinearRisk], Any]) -> Any:
        return fold(self._parts, partial(_listed, job), operator.add)
