"""A weighted cloud of deviations, whose moments every scheme's noise is made of."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from operator import add
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._core.passes.dense_deviations import DenseDeviations
from .._core.passes.deviations import Deviations
from .._core.runtime.aliases import Floats, Indices
from .._core.runtime.resources import require_memory
from .._core.simd.small_sums import squared_norm
from .lazy import BLOCK_NUMBERS, Gradients, Selection, blocks

# One number for all chosen rows, or one for each.
PerRow: TypeAlias = float | Floats
# Up to this width the core's own kernel forms outer products; BLAS does above.
NARROW = 1536
# A matrix of this order is quick to form by any route.
SMALL_MATRIX = 320


def part(values: PerRow, place: slice) -> PerRow:
    return values if isinstance(values, float) else values[place]


def weighted_total(values: Floats, weights: PerRow) -> float:
    return float(values.sum()) * weights if isinstance(weights, float) else float((values * weights).sum())


class WeightedRows(NamedTuple):
    """The vectors `u[i] = data_coef[i] * data_term[i] + penalty_coef[i] * penalty_grad - center` of `rows`, with weights."""

    g: Gradients
    rows: Selection = None
    weight: PerRow = 1.0
    data_coef: PerRow = 1.0
    penalty_coef: PerRow = 0.0
    penalty_grad: Floats | None = None
    center: Floats | None = None

    @property
    def n_rows(self) -> int:
        return self.g.shape[0] if self.rows is None else len(self.rows)

    def _pass(self, kind: type[Deviations]) -> Any:
        g, rows, weight, data_coef, penalty_coef, penalty_grad, center = self
        return kind(g.model, g.point, g.anchor, rows, data_coef, penalty_coef, weight, penalty_grad).about(center)

    def pieces(self, height: int) -> Iterator[tuple[slice, WeightedRows]]:
        if self.n_rows <= height:
            yield slice(None), self
            return
        for place, rows in blocks(self.rows, self.g.shape[0], height):
            weight, data_coef, penalty_coef = (
                part(values, place) for values in (self.weight, self.data_coef, self.penalty_coef)
            )
            yield place, self._replace(rows=rows, weight=weight, data_coef=data_coef, penalty_coef=penalty_coef)

    def centred(self) -> tuple[WeightedRows, float]:
        """The cloud about its own weighted mean, and its variance. It must have no center yet."""
        ((center, drift, variance),) = self._pass(Deviations).mean_and_variance()
        self.g.require_finite(variance, self.rows)
        return WeightedRows(*self[:-1], center + drift), variance

    def sums(self) -> tuple[Floats, float]:
        """The weighted sums of u and of ‖u‖²."""
        total, squares = self._pass(Deviations).sums()
        self.g.require_finite(squares, self.rows)
        return total, squares

    def squares(self) -> Floats:
        """Each ‖u‖², unweighted."""
        squares: Floats = self._pass(Deviations).squares()
        return self.g.require_finite(squares, self.rows)

    def matrix(self, out: Floats | None = None) -> Floats:
        """The vectors as rows, each times the root of its weight."""
        matrix: Floats = self._pass(DenseDeviations).matrix(out)
        return matrix

    def fourth(self) -> float:
        """The weighted sum of ‖u‖⁴."""
        total = 0.0
        for _, piece in self.pieces(BLOCK_NUMBERS):
            squares = piece.squares()
            if isinstance(piece.weight, float):
                total += piece.weight * squared_norm(squares)
            else:
                with np.errstate(over="ignore", invalid="ignore"):
                    total += weighted_total(squares * squares, piece.weight)
        return self.g.require_finite(total, self.rows)

    def _moved(self, step: Floats) -> WeightedRows:
        """Every vector plus `step`. A large center would round the step, so the penalty_grad takes it where it can."""
        if self.penalty_grad is not None and isinstance(self.penalty_coef, float) and self.penalty_coef:
            return self._replace(penalty_grad=self.penalty_grad + step / self.penalty_coef)
        return self._replace(center=-step if self.center is None else self.center - step)

    def along(self, direction: Floats, third_weight: PerRow) -> tuple[float, float]:
        """With p = u·direction: the weighted sum of p², and the sum of `third_weight` * p * ‖u‖²."""
        second = third = 0.0
        for place, piece in self.pieces(BLOCK_NUMBERS):
            squares = piece.squares()
            # ‖u + d‖² - ‖u‖² gives u·d, without cancellation if d is about as long as u.
            typical = weighted_total(squares, piece.weight) / (weighted_total(squares * 0 + 1, piece.weight) or 1)
            if not typical:
                continue
            stretch = (typical / squared_norm(direction)) ** 0.5
            moved = piece._moved(stretch * direction).squares()
            # If u is itself only rounding, the difference is too, and can break Cauchy and Schwarz's bound.
            most = np.sqrt(squares * squared_norm(direction))
            projections = np.clip((moved - squares - typical) / (2 * stretch), -most, most)
            second += weighted_total(projections**2, piece.weight)
            third += weighted_total(projections * squares, part(third_weight, place))
        return second, third

    def scatter(self) -> Floats:
        """The weighted sum of u u'."""
        size = self.g.shape[1]
        require_covariance(size)
        if size <= NARROW and not self.is_mostly_zero():
            total: Floats = self._pass(DenseDeviations).scatter()
            return self.g.require_finite(total, self.rows)
        from .outer_products import wide_scatter

        with np.errstate(over="ignore", invalid="ignore"):
            return self.g.require_finite(wide_scatter(self), self.rows)

    def is_mostly_zero(self) -> bool:
        """Whether sparse products would beat dense ones."""
        rows = self.g.model.rows
        return rows.sparse and 16 * rows.entries_per_row < rows.n_features


def require_covariance(size: int) -> None:
    require_memory(3.0 * size * size, f"a {size} x {size} covariance and its working copies")


def squared_frobenius(clouds: list[WeightedRows]) -> float:
    """‖sum of the clouds' scatters‖², without forming that matrix if it is large."""
    g = clouds[0].g
    # The products of rows with each other have the same norm, and are fewer if the rows are.
    most = SMALL_MATRIX if clouds[0].is_mostly_zero() else max(SMALL_MATRIX, sum(cloud.n_rows for cloud in clouds))
    if g.shape[1] <= min(most, NARROW):
        return g.require_finite(squared_norm(reduce(add, (cloud.scatter() for cloud in clouds))), None)
    from .outer_products import wide_frobenius

    with np.errstate(over="ignore", invalid="ignore"):
        return g.require_finite(wide_frobenius(clouds), None)


def left_out(g: Gradients, rows: Indices) -> Floats:
    """The bias of an estimate that never draws `rows`."""
    if not len(rows):
        return np.zeros(g.shape[1])
    total, _ = WeightedRows(g, rows, penalty_coef=1.0, penalty_grad=g.penalty_grad).sums()
    return 0 - total / g.shape[0]
