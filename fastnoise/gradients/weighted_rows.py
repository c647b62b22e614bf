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


class Cloud(NamedTuple):
    """The vectors `u[i] = scale[i] * data_term[i] + share[i] * offset - shift` of `rows`, with weights."""

    g: Gradients
    rows: Selection = None
    weight: PerRow = 1.0
    scale: PerRow = 1.0
    share: PerRow = 0.0
    offset: Floats | None = None
    shift: Floats | None = None

    @property
    def height(self) -> int:
        return self.g.shape[0] if self.rows is None else len(self.rows)

    def _pass(self, kind: type[Deviations]) -> Any:
        g, rows, weight, scale, share, offset, shift = self
        return kind(g._model, g._point, g._anchor, rows, scale, share, weight, offset).about(shift)

    def pieces(self, height: int) -> Iterator[tuple[slice, Cloud]]:
        if self.height <= height:
            yield slice(None), self
            return
        for place, rows in blocks(self.rows, self.g.shape[0], height):
            weight, scale, share = (part(values, place) for values in (self.weight, self.scale, self.share))
            yield place, self._replace(rows=rows, weight=weight, scale=scale, share=share)

    def centred(self) -> tuple[Cloud, float]:
        """The cloud about its own weighted mean, and its variance. It must have no shift yet."""
        ((shift, drift, variance),) = self._pass(Deviations).spreads()
        self.g._finite(variance, self.rows)
        return Cloud(*self[:-1], shift + drift), variance

    def sums(self) -> tuple[Floats, float]:
        """The weighted sums of u and of ‖u‖²."""
        total, squares = self._pass(Deviations).sums()
        self.g._finite(squares, self.rows)
        return total, squares

    def squares(self) -> Floats:
        """Each ‖u‖², unweighted."""
        squares: Floats = self._pass(Deviations).squares()
        return self.g._finite(squares, self.rows)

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
        return self.g._finite(total, self.rows)

    def _moved(self, step: Floats) -> Cloud:
        """Every vector plus `step`. A large shift would round the step, so the offset takes it where it can."""
        if self.offset is not None and isinstance(self.share, float) and self.share:
            return self._replace(offset=self.offset + step / self.share)
        return self._replace(shift=-step if self.shift is None else self.shift - step)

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
            return self.g._finite(total, self.rows)
        from .outer_products import wide_scatter

        with np.errstate(over="ignore", invalid="ignore"):
            return self.g._finite(wide_scatter(self), self.rows)

    def is_mostly_zero(self) -> bool:
        """Whether sparse products would beat dense ones."""
        rows = self.g._model.rows
        return rows.sparse and 16 * rows.entries_per_row < rows.width


def require_covariance(size: int) -> None:
    require_memory(3.0 * size * size, f"a {size} x {size} covariance and its working copies")


def squared_frobenius(clouds: list[Cloud]) -> float:
    """‖sum of the clouds' scatters‖², without forming that matrix if it is large."""
    g = clouds[0].g
    # The products of rows with each other have the same norm, and are fewer if the rows are.
    most = SMALL_MATRIX if clouds[0].is_mostly_zero() else max(SMALL_MATRIX, sum(cloud.height for cloud in clouds))
    if g.shape[1] <= min(most, NARROW):
        return g._finite(squared_norm(reduce(add, (cloud.scatter() for cloud in clouds))), None)
    from .outer_products import wide_frobenius

    with np.errstate(over="ignore", invalid="ignore"):
        return g._finite(wide_frobenius(clouds), None)


def left_out(g: Gradients, rows: Indices) -> Floats:
    """The bias of an estimate that never draws `rows`."""
    if not len(rows):
        return np.zeros(g.shape[1])
    total, _ = Cloud(g, rows, share=1.0, offset=g._penalty).sums()
    return 0 - total / g.shape[0]
