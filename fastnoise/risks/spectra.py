"""Eigenvalues of positive semidefinite matrices that are too large to form, or badly scaled."""

from collections.abc import Callable

import numpy as np

from .._core.types import Floats

EPSILON = 2.0**-52
# Up to this order an operator is written out as a matrix.
WRITTEN_OUT = 16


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


def positive_spectrum(matrix: Floats) -> tuple[Floats, Floats]:
    """The eigenvalues that are not zero, largest first, and their eigenvectors as columns.

    The rank is judged at a unit diagonal, and the eigenvalues are squared singular values of a factor. So the
    small ones keep their digits when the features have very different scales.
    """
    scales = np.sqrt(matrix.diagonal())
    divisors = np.where(scales > 0, scales, 1)
    values, vectors = np.linalg.eigh(matrix / divisors / divisors[:, None])
    kept = values > (16 + len(values)) * EPSILON * values[-1]
    basis, roots, _ = np.linalg.svd(scales[:, None] * vectors[:, kept] * np.sqrt(values[kept]), full_matrices=False)
    return roots**2, basis
