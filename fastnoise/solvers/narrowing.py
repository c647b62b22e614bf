"""The same risk on fewer columns, for wide data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from .._core.passes import products
from .._core.passes.model import Model
from .._core.runtime.aliases import Array, Floats
from ..inputs.matrix import as_rows
from ..risks.linear import LinearRisk
from .cholesky import Cholesky, cholesky
from .curvature import Hessian
from .design import Design
from .newton_steps import DENSE_PAIR_COST, DIRECT_SIZE, solve
from .rounding import EPSILON, ROUNDINGS

# Renumbering a stored entry costs about as much as carrying so many idle weights through a descent.
IDLE_WEIGHTS = 0.1
# A smaller share of idle weights is not worth a second set-up.
IDLE_SHARE = 0.25
# The most entries of X that are copied for a working set.
COPIED_NUMBERS = 1 << 24
# The relative accuracy of a step that only mends rounding.
REFINEMENT = 1e-3


class Narrowed(ABC):
    """`risk` has the rows of `wide` in the narrower matrix X, and otherwise the same targets and options."""

    def __init__(self, wide: LinearRisk, X: Any) -> None:
        self.wide, self.risk = wide, LinearRisk.__new__(LinearRisk)
        X, rows = as_rows(X, "X")
        self.risk._assemble(
            X,
            rows,
            wide.targets,
            wide.sample_weight,
            wide.loss,
            wide.l2,
            wide.l1,
            wide.intercept,
            wide.huber_delta,
            wide.offset,
        )

    @abstractmethod
    def _lift(self, weights: Floats) -> Floats:
        """The wide weights with the same margins and penalty: a row for each class, without the intercepts."""

    def widened(self, w: Floats) -> Floats:
        return _keeping_intercepts(self._lift, self.risk, w)


def _keeping_intercepts(change: Callable[[Floats], Floats], risk: LinearRisk, w: Floats) -> Floats:
    width, rows = risk.model.rows.n_features, w.reshape(risk.model.classes, -1)
    return np.hstack([change(rows[:, :width]), rows[:, width:]]).ravel()


class SomeColumns(Narrowed):
    """The risk with the weights of all columns but the `chosen` held at 0. X has only those."""

    def __init__(self, wide: LinearRisk, X: Any, chosen: Array) -> None:
        self.chosen = chosen
        super().__init__(wide, X)

    def _lift(self, weights: Floats) -> Floats:
        wide = np.zeros((len(weights), len(self.chosen)))
        wide[:, self.chosen] = weights
        return wide

    def narrowed(self, w: Floats) -> Floats:
        return _keeping_intercepts(lambda weights: weights[:, self.chosen], self.wide, w)


def without_empty_columns(risk: LinearRisk, lengths: Floats) -> SomeColumns | None:
    """None unless X is sparse and has enough of them, by the columns' `lengths`. Its values are not copied."""
    X, idle = risk.X, len(lengths) - np.count_nonzero(lengths)
    if not risk.model.rows.sparse or idle < max(IDLE_WEIGHTS * X.nnz, IDLE_SHARE * len(lengths)):
        return None
    stored, used = slice(X.indptr[0], X.indptr[-1]), np.zeros(X.shape[1], bool)
    # A risk needs at least one column.
    used[X.indices[stored]] = used[0] = True
    if used.all():
        return None
    numbers = np.cumsum(used, dtype=X.indices.dtype) - 1
    arrays = X.data[stored], numbers[X.indices[stored]], X.indptr - stored.start
    return SomeColumns(risk, type(X)(arrays, (risk.n, numbers[-1] + 1)), used)


def can_copy(risk: LinearRisk, columns: int) -> bool:
    return risk.X is not None and risk.n * min(columns, risk.model.rows.entries_per_row) <= COPIED_NUMBERS


def copied_columns(risk: LinearRisk, chosen: Array) -> SomeColumns | None:
    """None if they are most of X, or too many numbers to copy."""
    X, places = risk.X, np.flatnonzero(chosen)
    if 2 * len(places) > len(chosen) or not can_copy(risk, len(places)):
        return None
    # `take` is the faster by far on contiguous rows, but would first copy any other X whole.
    is_by_row = isinstance(X, np.ndarray) and X.flags.c_contiguous
    return SomeColumns(risk, X.take(places, axis=1) if is_by_row else X[:, places], chosen)


def row_space_cost(design: Design) -> float | None:
    """The passes that `RowSpace` takes; None unless X is dense and wide, and has few enough rows."""
    if not isinstance(design.X, np.ndarray) or design.n > min(DIRECT_SIZE, design.n_coef / 2):
        return None
    return DENSE_PAIR_COST * design.n / design.classes


class RowSpace(Narrowed):
    """A dense X in an orthonormal basis of its rows' span, where l2 keeps the weights. It has the rounding of X X'."""

    def __init__(self, wide: LinearRisk, factor: Cholesky) -> None:
        # With L L' = X X', the basis is the rows of inverse(L) X, and the rows' coordinates are L.
        self.factor, self.without_intercept = factor, Model(wide.model.rows, wide.model.loss)
        super().__init__(wide, factor.lower())

    @classmethod
    def of(cls, risk: LinearRisk) -> RowSpace | None:
        """None if X X' is 0 or overflows."""
        kernel = Design(risk).kernel()
        if not 0 < kernel.trace() < np.inf:
            return None
        if (factor := cholesky(kernel)) is None:
            # Dependent rows are parted by about as much as rounding has moved them.
            squares = kernel.diagonal()
            np.fill_diagonal(kernel, squares + ROUNDINGS * EPSILON * (risk.n * squares + squares.mean()))
            factor = cholesky(kernel)
        return cls(risk, factor) if factor else None

    def _lift(self, weights: Floats) -> Floats:
        shares = np.array([self.factor.divide(row, transposed=True) for row in weights])
        return products.Combination(self.without_intercept, None, None, shares).sums().reshape(len(weights), -1)

    def _project(self, weights: Floats) -> Floats:
        margins = products.Margins(self.without_intercept, None, weights).per_row()
        return np.array([self.factor.divide(row) for row in margins])

    def solve(self, hessian: Hessian, b: Floats) -> Floats:
        """x with H x = b for the wide risk, from the narrow one's Hessian. Outside the span, only l2 curves it."""
        inside, ridge = _keeping_intercepts(self._project, self.wide, b), 2 * self.wide.l2
        x = solve(hessian, inside, REFINEMENT).x
        penalised = Design(self.wide).penalised
        return self.widened(x - hessian.design.penalised * inside / ridge) + penalised * b / ridge
