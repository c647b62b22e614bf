"""Sums over the rows of a quadratic risk, in the eigenbasis of its Hessian.

Row i has the Hessian a a' + D, with `a` its scaled features and D the penalty's.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import nullcontext
from functools import cached_property

import numpy as np

from .._core import products
from .._core.aliases import Floats
from .._core.config import threads
from ..gradients.cloud import Cloud, PerRow, part
from ..risks.background import product
from ..risks.design import Design
from ..risks.linear import LinearRisk
from ..risks.spectra import Spectrum, dense_blocks, hessian_rows, is_well_conditioned

# Rotated rows are kept between iterations up to this many numbers, and are otherwise made again.
KEPT_NUMBERS = 1 << 24
# Up to this width the core multiplies dense rows faster than BLAS does, and rotating a matrix starts no threads.
NARROW = 60
# A pass of fewer products takes less time than our threads lose to those of BLAS, which spin after their work.
SHORT_PASS = 1 << 25


class RowSums(ABC):
    def __init__(self, risk: LinearRisk, basis: Floats) -> None:
        self.design, self.features, self.basis = Design(risk), hessian_rows(risk), basis
        self.intercepts = basis[~self.design.penalised]

    def times_penalty(self, S: Floats) -> Floats:
        """S D."""
        return 2 * self.design.risk.l2 * (S - S @ self.intercepts.T @ self.intercepts)

    def penalty(self) -> Floats:
        return self.times_penalty(np.eye(self.basis.shape[1]))

    def outer_products(self, weights: PerRow) -> Floats:
        """The weighted sum of a a'."""
        return self.scatter(self.features._replace(weight=self.features.weight * weights))

    @abstractmethod
    def scatter(self, cloud: Cloud) -> Floats:
        """That of any cloud of the same width."""

    @abstractmethod
    def sandwich(self, S: Floats, weights: PerRow) -> Floats:
        """The weighted sum of a a' S a a'."""


class RotatedFirst(RowSums):
    """Rotating the rows before any product is formed keeps the digits of the flat directions."""

    def _rotated(self, cloud: Cloud) -> Iterable[tuple[slice, Floats]]:
        return ((place, product(block, self.basis)) for place, block in dense_blocks(cloud))

    @cached_property
    def _kept(self) -> list[tuple[slice, Floats]] | None:
        return list(self._rotated(self.features)) if self.design.n * self.basis.shape[1] <= KEPT_NUMBERS else None

    def scatter(self, cloud: Cloud) -> Floats:
        return sum((product(block.T, block) for _, block in self._rotated(cloud)), np.zeros(1))

    def sandwich(self, S: Floats, weights: PerRow) -> Floats:
        total = np.zeros_like(S)
        for place, a in self._kept or self._rotated(self.features):
            factors = part(weights, place) * np.einsum("ij,ij->i", product(a, S), a)
            total += product(a.T * factors, a)
        return total


class RotatedLast(RowSums):
    """The core sums the rows where they lie, sparse ones by their stored entries. It loses the condition number."""

    def scatter(self, cloud: Cloud) -> Floats:
        return product(self.basis.T, cloud.scatter(), self.basis)

    def sandwich(self, S: Floats, weights: PerRow) -> Floats:
        design, unrotated = self.design, product(self.basis, S, self.basis.T)
        weights = weights * self.features.weight**2

        def block_sum(rows: range) -> Floats:
            factors = products.QuadraticForms(design.model, rows).of(unrotated)
            factors *= part(weights, slice(rows.start, rows.stop))
            return products.Grams(design.model, rows, None, factors).matrices()

        is_short = design.n * design.model.rows.entries_per_row**2 < SHORT_PASS
        with threads(1) if is_short and design.span > NARROW else nullcontext():
            gram = design.n * design.mean(block_sum)[0]
        return product(self.basis.T, gram, self.basis)


def row_sums(risk: LinearRisk, spectrum: Spectrum) -> RowSums:
    span = len(spectrum.basis)
    suits_core = span <= NARROW or products.is_mostly_zero(risk._model)
    # Rotating a matrix there and back costs as much as two rows for each column.
    last = suits_core and risk.n > 2 * span and is_well_conditioned(spectrum.values)
    return (RotatedLast if last else RotatedFirst)(risk, spectrum.basis)
