"""The matrix X of a linear risk, for any layout and a bounded number of rows at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from .._core.passes import products
from .._core.passes.model import Model
from .._core.passes.walk import copy_of_rows
from .._core.runtime.aliases import Array, Floats
from .._core.runtime.resources import require_memory
from ..gradients.lazy import Gradients
from ..gradients.weighted_rows import WeightedRows
from ..inputs.matrix import as_rows

if TYPE_CHECKING:
    from ..risks.linear import LinearRisk

# The most per-row numbers that are held at once.
HELD_NUMBERS = 1 << 22
# Making them takes longer than a pass over so few rows.
FEW_ONES = np.ones(256)
FEW_ONES.setflags(write=False)


def keeping_last(per_row: Callable[[range], Floats]) -> Callable[[range], Floats]:
    """Most data is one block, which is then computed once. Setting up an `lru_cache` takes longer than a small pass."""
    kept: dict[range, Floats] = {}

    def lookup(rows: range) -> Floats:
        if rows not in kept:
            kept.clear()
            kept[rows] = per_row(rows)
        return kept[rows]

    return lookup


def row_products(X: Any) -> Floats:
    """X X'."""
    columns = Model(as_rows(X.T, "X")[1])
    kernel: Floats = products.Grams(columns, None, None, np.ones(columns.rows.n)).matrices()[0]
    return kernel


class _Rows:
    def __init__(self, X: Any, model: Model) -> None:
        self.X, self.model = X, model

    def difference(self, w: Floats, anchor: Floats) -> NoReturn:
        raise ValueError("the rows of X have no points to subtract")


class Design:
    """X, with a column of ones for the intercept.

    Vectors are flattened like w, and per-row numbers have the shape (classes, rows). With `one_class`, a risk with
    several classes is seen as if it had one.
    """

    def __init__(self, risk: LinearRisk, one_class: bool = False) -> None:
        self.risk, self.X, self.n = risk, risk.X, risk.n
        # Its rows pass for gradients, so that clouds can weight them.
        self.plain = _Rows(risk.X, Model(risk.model.rows, intercept=risk.intercept))
        self.model = self.plain.model if one_class else risk.model
        self.classes, self.n_coef, self.n_params = self.model.classes, self.model.n_coef, self.model.n_params

    @cached_property
    def penalised(self) -> Array:
        """Which entries of a vector are not intercepts."""
        return self.for_each_class(np.arange(self.n_coef) < self.model.rows.n_features)

    def for_each_class(self, per_column: Array) -> Array:
        return per_column if self.classes == 1 else np.tile(per_column, self.classes)

    def blocks(self, numbers_per_row: int = 1) -> Iterator[range]:
        height = max(1, HELD_NUMBERS // (self.classes * numbers_per_row))
        if self.n <= height:
            return iter([range(self.n)])
        return (range(start, min(start + height, self.n)) for start in range(0, self.n, height))

    def mean(self, block_sum: Callable[[range], Floats]) -> Floats:
        """The mean over all rows, from a function that gives a new array of sums over a block of them."""
        blocks = self.blocks()
        total = block_sum(next(blocks))
        for rows in blocks:
            total += block_sum(rows)
        total *= 1 / self.n
        return total

    def weights(self, rows: range) -> Floats:
        """Read-only."""
        if (weights := self.risk._weights) is not None:
            return weights[rows.start : rows.stop]
        return FEW_ONES[: len(rows)] if len(rows) <= len(FEW_ONES) else np.ones(len(rows))

    def targets(self) -> Floats:
        """The targets as the loss reads them; generated rows have to be made for that."""
        if self.risk.targets:
            return self.risk.targets.encoded
        require_memory(8.0 * self.n, f"the labels and multipliers of {self.n} rows")
        return np.concatenate([copy_of_rows(self.risk.model, rows)[1] for rows in self.blocks(self.n_coef)])

    def margins(self, w: Floats, rows: range) -> Floats:
        """X w."""
        return products.Margins(self.model, rows, w).per_row()

    def combination(self, factors: Callable[[range], Floats]) -> Floats:
        """X' factors / n."""
        return self.mean(lambda rows: products.Combination(self.model, rows, None, factors(rows)).sums())

    def column_squares(self, factors: Callable[[range], Floats]) -> Floats:
        """The same with each entry of X squared."""
        return self.mean(lambda rows: products.ColumnSquares(self.model, rows, None, factors(rows)).sums())

    def kernel(self) -> Floats:
        """X X', without the column of ones."""
        return row_products(self.explicit() if self.X is None else self.X)

    def cloud(self, rows: range | None = None, weight: float | Floats = 1.0) -> WeightedRows:
        return WeightedRows(Gradients(self.plain, None, None), rows, weight)

    def squared_lengths(self, rows: range) -> Floats:
        """Each row's ‖x‖²."""
        try:
            return self.cloud(rows).squares()
        except ValueError:
            # The risk's own gradients name the bad row as one of X.
            self.risk.gradients(np.zeros(self.risk.w_shape)).raise_non_finite(rows)

    def explicit(self) -> Any:
        """A float64 copy, sparse if X is."""
        cloud = self.cloud()
        return cloud.g.sparse_terms(None, np.ones(self.n)) if self.model.rows.sparse else cloud.matrix()
