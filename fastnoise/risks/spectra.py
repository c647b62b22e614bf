"""Eigenvalues of positive semidefinite matrices that are too large to form, or badly conditioned."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from .._core.aliases import Floats
from ..gradients.cloud import Cloud
from ..gradients.lazy import Gradients
from .background import interruptibly
from .curvature import EPSILON, Design

if TYPE_CHECKING:
    from .linear import LinearRisk

# Up to this order an operator is written out as a matrix. It is also the length of a Lanczos cycle.
WRITTEN_OUT = 16
# Eigenvalues at a unit diagonal, over the largest: below the first a Gram matrix has lost half of its digits, and
# below the second even a factor shows only rounding.
BLURRED, NULL = 1e-8, 1e-26
# Above this ratio of the least to the largest eigenvalue, a matrix needs no scaling.
WELL_CONDITIONED = 1e-6
# Up to this order a decomposition takes well under a second.
QUICK_SIZE = 700
BLOCK_NUMBERS = 1 << 18


def largest_eigenvalue(apply: Callable[[Floats], Floats], start: Floats, tolerance: float) -> float:
    """By Lanczos iteration from `start`. That approaches from below, so the residual's norm is added."""
    from scipy.sparse.linalg import LinearOperator, eigsh

    size = len(start)
    if size <= WRITTEN_OUT:
        return float(np.linalg.eigvalsh([apply(unit) for unit in np.eye(size)])[-1])
    image = apply(start)
    if not image.any():
        return 0.0
    # ARPACK's tolerance turns absolute for small eigenvalues.
    scale = np.abs(image).max() / np.abs(start).max()
    operator = LinearOperator((size, size), lambda vector: apply(vector) / scale, dtype=np.float64)
    (value,), vectors = eigsh(operator, 1, which="LA", v0=image / scale, ncv=WRITTEN_OUT, tol=tolerance)
    return float(scale * (value + np.linalg.norm(operator @ vectors[:, 0] - value * vectors[:, 0])))


def _decomposed(method: Callable[..., Any], matrix: Floats, **options: Any) -> Any:
    work = partial(method, matrix, **options)
    return work() if matrix.shape[1] <= QUICK_SIZE else interruptibly(work)


def _unscaled(scales: Floats, values: Floats, vectors: Floats, null: float) -> tuple[Floats, Floats]:
    """The spectrum of a matrix, from that of the matrix scaled to a unit diagonal."""
    kept = values > null * values.max()
    factor = scales[:, None] * vectors[:, kept] * np.sqrt(values[kept])
    basis, roots, _ = _decomposed(np.linalg.svd, factor, full_matrices=False)
    return roots**2, basis


def positive_spectrum(matrix: Floats, null: float = 0.0) -> tuple[Floats, Floats]:
    """The eigenvalues that are not zero, largest first, and their eigenvectors as columns.

    The rank is judged at a unit diagonal, and the eigenvalues are squared singular values of a factor. So the
    small ones keep their digits when the features have very different scales.
    """
    scales = np.sqrt(matrix.diagonal())
    if scales.min() ** 2 > WELL_CONDITIONED * scales.max() ** 2:
        values, vectors = _decomposed(np.linalg.eigh, matrix)
        if values[0] > WELL_CONDITIONED * values[-1]:
            return values[::-1].copy(), vectors[:, ::-1].copy()
    divisors = np.where(scales > 0, scales, 1)
    values, vectors = _decomposed(np.linalg.eigh, matrix / divisors / divisors[:, None])
    return _unscaled(scales, values, vectors, max(null, (16 + len(values)) * EPSILON))


def hessian_rows(risk: LinearRisk) -> Cloud:
    """The vectors a, as the cloud's matrix, for which a quadratic risk's row has the data Hessian a a'."""
    weights = 1.0 if risk.sample_weight is None else risk.sample_weight
    return Cloud(Gradients(Design(risk), None, None), None, risk._spec.curvature * weights)


def dense_blocks(cloud: Cloud) -> Iterator[tuple[slice, Floats]]:
    """The cloud's matrix in blocks of rows, each with its place."""
    width = cloud.g.shape[1]
    return ((place, piece.matrix()) for place, piece in cloud.pieces(max(BLOCK_NUMBERS // width, width)))


def quadratic_spectrum(risk: LinearRisk) -> tuple[Floats, Floats]:
    """`positive_spectrum` of a quadratic risk's Hessian, which also resolves nearly dependent columns."""
    hessian = risk._hessian(np.zeros(risk.w_shape))
    curvatures, basis = positive_spectrum(hessian, BLURRED)
    scales = np.sqrt(hessian.diagonal())
    if len(curvatures) == np.count_nonzero(scales):
        return curvatures, basis
    # A triangular factor of the rows themselves does not square their condition number.
    factor = np.diag(np.sqrt(2 * risk.l2 * risk.n * Design(risk).penalised))
    for _, block in dense_blocks(hessian_rows(risk)):
        factor = _decomposed(np.linalg.qr, np.vstack([factor, block]), mode="r")
    _, roots, vectors = _decomposed(np.linalg.svd, factor / np.where(scales > 0, scales, 1))
    return _unscaled(scales, roots**2 / risk.n, vectors.T, NULL)
