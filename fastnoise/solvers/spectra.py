"""Eigenvalues of positive semidefinite matrices that may be badly conditioned."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._core.runtime.aliases import Floats
from .._core.runtime.config import threads
from ..gradients.weighted_rows import WeightedRows
from .background import on_matrices, product
from .design import Design
from .problem import EPSILON, ROUNDING, Problem

# Eigenvalues at a unit diagonal, over the largest: below the first a Gram matrix has lost half of its digits, and
# below the second even a factor shows only rounding.
BLURRED, NULL = 1e-8, 1e-26
# Above this ratio of the least to the largest eigenvalue, a matrix needs no scaling.
WELL_CONDITIONED = 1e-6
# A block of rows that fits the cache.
BLOCK_NUMBERS = 1 << 18


class Spectrum(NamedTuple):
    """The eigenvalues that are not zero, largest first, and their eigenvectors as columns."""

    values: Floats
    basis: Floats

    def diagonal_of(self, matrix: Floats) -> Floats:
        """That of another positive semidefinite matrix, in this basis."""
        diagonal: Floats = np.maximum(np.einsum("ij,ij->j", self.basis, product(matrix, self.basis)), 0)
        return diagonal


def is_well_conditioned(values: Floats) -> bool:
    return bool(values.min() > WELL_CONDITIONED * values.max())


class Extremes(NamedTuple):
    """Of the eigenvalues that are not zero: the least, the largest and their number."""

    least: float
    largest: float
    rank: int

    @classmethod
    def of(cls, values: Floats) -> Extremes:
        return cls(float(values.min()), float(values.max()), len(values)) if len(values) else cls(0.0, 0.0, 0)


def plain_extremes(matrix: Floats) -> Extremes | None:
    """None if the least eigenvalue would lose digits."""
    if not is_well_conditioned(matrix.diagonal()):
        return None
    values = on_matrices(np.linalg.eigvalsh, matrix)
    return Extremes.of(values) if is_well_conditioned(values) else None


def plain_spectrum(matrix: Floats) -> Spectrum | None:
    """None if the small eigenvalues would lose digits."""
    if not is_well_conditioned(matrix.diagonal()):
        return None
    values, vectors = on_matrices(np.linalg.eigh, matrix)
    return Spectrum(values[::-1].copy(), vectors[:, ::-1].copy()) if is_well_conditioned(values) else None


def spectrum_of_factor(factor: Floats) -> Spectrum:
    """That of `factor @ factor.T`. Squared singular values keep their digits, and cannot round below zero."""
    basis, roots, _ = on_matrices(np.linalg.svd, factor, full_matrices=False)
    return Spectrum(roots**2, basis)


def _unscaled(scales: Floats, values: Floats, vectors: Floats, null: float) -> Spectrum:
    """The spectrum of a matrix, from that of the matrix scaled to a unit diagonal."""
    kept = values > null * values.max()
    return spectrum_of_factor(scales[:, None] * vectors[:, kept] * np.sqrt(values[kept]))


def positive_spectrum(matrix: Floats, null: float = 0.0) -> Spectrum:
    """The rank is judged at a unit diagonal, so the features may have very different scales."""
    if plain := plain_spectrum(matrix):
        return plain
    scales = np.sqrt(matrix.diagonal())
    divisors = np.where(scales > 0, scales, 1)
    values, vectors = on_matrices(np.linalg.eigh, matrix / divisors / divisors[:, None])
    return _unscaled(scales, values, vectors, max(null, ROUNDING + len(values) * EPSILON))


def dense_blocks(vectors: WeightedRows, copies: int = 1) -> Iterator[tuple[slice, Floats]]:
    """Their matrix in blocks of rows, each with its place. The caller may hold so many copies of a block."""
    width = vectors.g.shape[1]
    for place, piece in vectors.pieces(max(BLOCK_NUMBERS // (copies * width), width)):
        # The blocks go to BLAS, whose idle threads spin, so ours and those would only slow each other down.
        with threads(1):
            block = piece.matrix()
        yield place, block


def quadratic_spectrum(risk: Problem, hessian: Floats) -> Spectrum:
    """`positive_spectrum` of a quadratic risk's Hessian, which also resolves nearly dependent columns."""
    spectrum, scales = positive_spectrum(hessian, BLURRED), np.sqrt(hessian.diagonal())
    if len(spectrum.values) == np.count_nonzero(scales):
        return spectrum
    # A triangular factor of the rows themselves does not square their condition number.
    design, weights = Design(risk), 1.0 if risk.sample_weight is None else risk.sample_weight
    factor = np.diag(np.sqrt(2 * risk.l2 * design.n * design.penalised))
    for _, block in dense_blocks(design.cloud(None, (design.loss.max_curvature or 0.0) * weights)):
        factor = on_matrices(lambda rows: np.asarray(np.linalg.qr(rows, "r")), np.vstack([factor, block]))
    _, roots, vectors = on_matrices(np.linalg.svd, factor / np.where(scales > 0, scales, 1))
    return _unscaled(scales, roots**2 / design.n, vectors.T, NULL)
