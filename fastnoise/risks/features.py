"""The law of Gaussian features, and its split into the few directions that margins see and the rest."""

from functools import cached_property

import numpy as np

from .._core.passes.products import times
from .._core.runtime.aliases import ArrayLike, Floats
from .._core.runtime.arguments import as_floats
from .._core.simd.small_sums import squared_norm
from ..gradients.weighted_rows import require_covariance
from ..solvers.background import on_matrices
from ..solvers.spectra import Extremes, Spectrum, plain_extremes, plain_spectrum, spectrum_of_factor

# Rounding, even in float32, leaves a computed covariance more symmetric than this.
ASYMMETRY = 1e-6
# Between these orders NumPy's Cholesky factor, and with it every generated row, would depend on the threads of BLAS.
# LAPACK's packed routine starts none, but is too slow for larger ones.
SMALL_SIZE, PACKED_SIZE = 32, 1500


def _times(matrix: Floats, vectors: Floats) -> Floats:
    """The product of a matrix, or of the diagonal that stands for it, with a vector or with a few columns."""
    if matrix.ndim == 1:
        scaled: Floats = (matrix * vectors.T).T
        return scaled
    return times(matrix, vectors) if vectors.ndim == 1 else np.array([times(matrix, v) for v in vectors.T]).T


def _checked(covariance: ArrayLike, width: int) -> Floats:
    given = as_floats(covariance, "covariance")
    if given.shape not in ((), (width,), (width, width)):
        raise ValueError(
            f"covariance must be a number or have shape ({width},) or ({width}, {width}), as w_true has {width} "
            f"entries, not {given.shape}"
        )
    diagonal = given.diagonal().copy() if given.ndim == 2 else np.full(width, given)
    for j in np.flatnonzero(diagonal <= 0)[:1]:
        raise ValueError(f"covariance must be positive definite, but feature {j} has the variance {diagonal[j]}")
    if given.ndim < 2 or np.count_nonzero(given) == width:
        return diagonal
    require_covariance(width)
    scales = np.sqrt(diagonal)
    for i, j in np.argwhere(np.abs(given - given.T) > ASYMMETRY * np.outer(scales, scales))[:1]:
        raise ValueError(f"covariance must be symmetric, but [{i}, {j}] is {given[i, j]} and [{j}, {i}] {given[j, i]}")
    return given / 2 + given.T / 2


def _lower_factor(covariance: Floats) -> Floats:
    if SMALL_SIZE < (size := len(covariance)) <= PACKED_SIZE:
        from scipy.linalg.lapack import dpptrf, dtpttr, dtrttp

        packed, indefinite = dpptrf(size, dtrttp(covariance.T)[0])
        if not indefinite:
            return np.asarray(dtpttr(size, packed)[0].T)
    try:
        lower: Floats = on_matrices(np.linalg.cholesky, covariance)
    except np.linalg.LinAlgError:
        raise ValueError("covariance must be positive definite, but it is singular or indefinite") from None
    return lower


class Features:
    """Rows `factor @ z` for standard normal z. A diagonal covariance and its factor are held as vectors."""

    def __init__(self, covariance: ArrayLike, width: int) -> None:
        self.width, self.covariance = width, _checked(covariance, width)
        self.covariance.setflags(write=False)
        self.diagonal = self.covariance.ndim == 1
        self.factor = np.sqrt(self.covariance) if self.diagonal else _lower_factor(self.covariance)
        self.trace = float(np.sum(self.covariance if self.diagonal else self.covariance.diagonal()))
        self.frobenius = squared_norm(self.covariance)

    def matrix(self) -> Floats:
        require_covariance(self.width)
        return np.diag(self.covariance) if self.diagonal else self.covariance

    def times(self, vectors: Floats) -> Floats:
        return _times(self.covariance, vectors)

    def whitened(self, vectors: Floats) -> Floats:
        """For w, the vector whose product with z is the margin."""
        return _times(self.factor.T, vectors)

    @cached_property
    def _spectrum(self) -> Spectrum:
        return plain_spectrum(self.covariance) or spectrum_of_factor(self.factor)

    @cached_property
    def extremes(self) -> Extremes:
        """Of the covariance's eigenvalues."""
        if self.diagonal:
            return Extremes.of(self.covariance)
        return plain_extremes(self.covariance) or Extremes.of(self._spectrum.values)

    def in_eigenbasis(self, vector: Floats) -> tuple[Floats, Floats]:
        """The eigenvalues, and the vector's part along each one's eigenvector."""
        if self.diagonal:
            return self.covariance, vector
        return self._spectrum.values, _times(self._spectrum.basis.T, vector)


class Split:
    """A row as `loadings @ u + rest`, where u is standard normal and the rest is independent of it.

    The margin of point i is `u @ margins[:, i]`, and involves only the first i + 1 entries of u.
    """

    def __init__(self, features: Features, points: list[Floats]) -> None:
        self.features, count = features, len(points)
        padding = np.zeros((max(count - features.width, 0), count))
        basis, self.margins = np.linalg.qr(np.vstack([features.whitened(np.column_stack(points)), padding]))
        self.loadings = _times(features.factor, basis[: features.width])
        self.gram: Floats = np.einsum("ji,jk", self.loadings, self.loadings)
        # With S the covariance of the rest: tr S, ‖S‖², and loadings' S loadings.
        self.rest_trace, self.rest_frobenius, self.rest_gram = 0.0, 0.0, np.zeros_like(self.gram)
        if features.width > count:
            stretched = np.einsum("ji,jk", self.loadings, features.times(self.loadings))
            self.rest_trace = max(features.trace - float(np.trace(self.gram)), 0.0)
            self.rest_frobenius = max(features.frobenius - 2 * np.trace(stretched) + squared_norm(self.gram), 0.0)
            self.rest_gram = stretched - self.gram @ self.gram

    def matrix(self, inside: Floats, rest: float) -> Floats:
        """`loadings @ inside @ loadings.T`, plus `rest` times the covariance of the rest."""
        rest = rest if self.features.width > len(inside) else 0.0
        half = self.loadings @ (inside - rest * np.eye(len(inside))) / 2
        product = np.einsum("ik,jk->ij", half, self.loadings)
        total: Floats = rest * self.features.matrix() + (product + product.T)
        return total
