"""Sums over the rows of a risk, in the eigenbasis of its Hessian at one point.

Row i has the Hessian A + D, where D is the penalty's. With one margin, A = ±a a' for the row's scaled features `a`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import cached_property

import numpy as np

from .._core.passes import products
from .._core.runtime.aliases import Floats, Indices
from .._core.runtime.config import threads
from .._core.runtime.resources import require_memory
from ..gradients.weighted_rows import PerRow, WeightedRows, part
from ..risks.linear import LinearRisk
from ..solvers.background import product
from ..solvers.curvature import loss_curvatures
from ..solvers.design import Design
from ..solvers.spectra import BLOCK_NUMBERS, Spectrum, dense_blocks, hessian_rows, is_well_conditioned

# Rotated rows are kept between iterations up to this many numbers, and are otherwise made again.
KEPT_NUMBERS = 1 << 24
# Up to this width the core multiplies dense rows faster than BLAS does, and rotating a matrix starts no threads.
NARROW = 60
# A pass of fewer products takes less time than our threads lose to those of BLAS, which spin after their work.
SHORT_PASS = 1 << 25


class RowSums(ABC):
    def __init__(self, design: Design, features: WeightedRows, basis: Floats, signs: Floats | None = None) -> None:
        """`signs` are those of the rows' curvatures, if some are negative."""
        self.design, self.features, self.basis, self.signs = design, features, basis, signs
        self.intercepts = basis[~self.design.penalised]

    def times_penalty(self, S: Floats) -> Floats:
        """S D."""
        return 2 * self.design.risk.l2 * (S - S @ self.intercepts.T @ self.intercepts)

    def penalty(self) -> Floats:
        return self.times_penalty(np.eye(self.basis.shape[1]))

    def _chosen(self, weights: PerRow, rows: Indices | None) -> WeightedRows:
        own = self.features.weight
        return WeightedRows(
            self.features.g, rows, weights * (own if rows is None or isinstance(own, float) else own[rows])
        )

    def hessian_sum(self, weights: PerRow, rows: Indices | None = None) -> Floats:
        """The weighted sum of A, over some or all rows."""
        if self.signs is None:
            return self.scatter(self._chosen(weights, rows))
        signs = self.signs if rows is None else self.signs[rows]
        up, down = (self.scatter(self._chosen(weights * (signs == side), rows)) for side in (1, -1))
        return up - down

    def scatter(self, cloud: WeightedRows) -> Floats:
        """That of any cloud as wide as w."""
        return product(self.basis.T, cloud.scatter(), self.basis)

    @abstractmethod
    def sandwich(self, S: Floats, weights: PerRow) -> Floats:
        """The weighted sum of A S A."""


class RotatedFirst(RowSums):
    """Rotating the rows before any product is formed keeps the digits of the flat directions."""

    def _rotated(self, cloud: WeightedRows) -> Iterable[tuple[slice, Floats]]:
        return ((place, product(block, self.basis)) for place, block in dense_blocks(cloud))

    @cached_property
    def _kept(self) -> list[tuple[slice, Floats]] | None:
        return list(self._rotated(self.features)) if self.design.n * self.basis.shape[1] <= KEPT_NUMBERS else None

    def scatter(self, cloud: WeightedRows) -> Floats:
        return sum((product(block.T, block) for _, block in self._rotated(cloud)), np.zeros(1))

    def sandwich(self, S: Floats, weights: PerRow) -> Floats:
        total = np.zeros_like(S)
        for place, a in self._kept or self._rotated(self.features):
            factors = part(weights, place) * np.einsum("ij,ij->i", product(a, S), a)
            total += product(a.T * factors, a)
        return total


class RotatedLast(RowSums):
    """The core sums the rows where they lie, sparse ones by their stored entries. It loses the condition number."""

    def sandwich(self, S: Floats, weights: PerRow) -> Floats:
        design, unrotated = self.design, product(self.basis, S, self.basis.T)
        weights = weights * self.features.weight**2

        def block_sum(rows: range) -> Floats:
            factors = products.QuadraticForms(design.model, rows).of(unrotated)
            factors *= part(weights, slice(rows.start, rows.stop))
            return products.Grams(design.model, rows, None, factors).matrices()

        is_short = design.n * design.model.rows.entries_per_row**2 < SHORT_PASS
        with threads(1) if is_short and design.n_coef > NARROW else nullcontext():
            gram = design.n * design.mean(block_sum)[0]
        return product(self.basis.T, gram, self.basis)


class ClassSums(RowSums):
    """With several classes, A is the Kronecker product of diag(p) - p p' for the row's probabilities, and a a'."""

    def __init__(self, design: Design, features: WeightedRows, basis: Floats, probabilities: Floats) -> None:
        super().__init__(design, features, basis)
        self.probabilities = probabilities

    def _blocks(self, cloud: WeightedRows) -> Iterator[tuple[slice, Floats, Floats]]:
        """Each block's place, its vectors a, and its matrices over the classes."""
        classes, span = self.design.classes, self.design.n_coef
        chosen = self.probabilities if cloud.rows is None else self.probabilities[np.asarray(cloud.rows)]
        for place, piece in cloud.pieces(max(4 * BLOCK_NUMBERS // (classes * classes * span), span // classes, 1)):
            p, each = chosen[place], np.arange(classes)
            over_classes = -p[:, :, None] * p[:, None]
            # Summing the rivals keeps the digits of p (1 - p) where p is nearly 1.
            over_classes[:, each, each] = 0
            over_classes[:, each, each] = -over_classes.sum(2)
            with threads(1):
                a = piece.matrix()
            yield place, a, over_classes

    def _kronecker_sum(self, terms: Iterable[tuple[Floats, Floats]]) -> Floats:
        classes, span = self.design.classes, self.design.n_coef
        total = np.zeros((span, classes * classes * span))
        for a, over_classes in terms:
            total += product(a.T, (over_classes[..., None] * a[:, None, None]).reshape(len(a), -1))
        matrix = total.reshape(span, classes, classes * span).swapaxes(0, 1).reshape(classes * span, -1)
        return product(self.basis.T, matrix, self.basis)

    def hessian_sum(self, weights: PerRow, rows: Indices | None = None) -> Floats:
        return self._kronecker_sum((a, P) for _, a, P in self._blocks(self._chosen(weights, rows)))

    def sandwich(self, S: Floats, weights: PerRow) -> Floats:
        classes, span = self.design.classes, self.design.n_coef
        by_column = product(self.basis, S, self.basis.T).reshape(classes, span, -1).swapaxes(0, 1).reshape(span, -1)

        def terms() -> Iterator[tuple[Floats, Floats]]:
            for place, a, P in self._blocks(self.features):
                margins = np.einsum("ijkm,im->ijk", product(a, by_column).reshape(*P.shape, span), a)
                yield a, np.reshape(part(weights, place), (-1, 1, 1)) * (P @ margins @ P)

        return self._kronecker_sum(terms())


def row_sums(risk: LinearRisk, w: Floats, spectrum: Spectrum) -> RowSums:
    design, features, signs = Design(risk), hessian_rows(risk), None
    if not risk.loss_function.is_quadratic:
        require_memory(2.0 * design.classes * risk.n, "the curvatures of the rows")
        curvatures = np.hstack([loss_curvatures(design, w.ravel(), rows) for rows in design.blocks()])
        if design.classes > 1:
            weights = 1.0 if risk.sample_weight is None else risk.sample_weight
            return ClassSums(design, design.cloud(None, weights), spectrum.basis, curvatures.T)
        features = design.cloud(None, np.abs(curvatures[0]))
        signs = np.sign(curvatures[0]) if curvatures.min() < 0 else None
    suits_core = design.n_coef <= NARROW or products.is_mostly_zero(risk.model)
    # Rotating a matrix there and back costs as much as two rows for each column.
    last = suits_core and risk.n > 2 * design.n_coef and is_well_conditioned(spectrum.values)
    return (RotatedLast if last else RotatedFirst)(design, features, spectrum.basis, signs)
