"""Cholesky factors by routines of LAPACK that start no threads.

The others' last digits depend on BLAS's number of threads, and those threads go on spinning while ours would work.
"""

from abc import ABC, abstractmethod

import numpy as np

from .._core.runtime.aliases import Floats

# Up to this order NumPy's routines take one thread. They spare loading SciPy, which outlasts a small problem.
SMALL_SIZE = 32
# Up to this order the packed routines are at most a few times slower than threaded ones, and take well under a second.
PACKED_SIZE = 1500
# Below this reciprocal condition number, a solution would keep too few digits.
TRUSTED = 1e-9


class Cholesky(ABC):
    """The lower triangular L with L L' equal to a symmetric matrix."""

    @abstractmethod
    def lower(self) -> Floats: ...

    @abstractmethod
    def divide(self, b: Floats, transposed: bool = False) -> Floats:
        """x with L x = b, or with L' x = b."""

    @abstractmethod
    def reciprocal_condition(self, norm: float) -> float:
        """Given the matrix's 1-norm."""

    def solve(self, b: Floats) -> Floats:
        """x with L L' x = b."""
        return self.divide(self.divide(b), transposed=True)


class _Small(Cholesky):
    def __init__(self, matrix: Floats) -> None:
        self.triangle = np.asarray(np.linalg.cholesky(matrix), np.float64)

    def lower(self) -> Floats:
        return self.triangle

    def divide(self, b: Floats, transposed: bool = False) -> Floats:
        # On an upper triangle, NumPy's general solver only substitutes.
        if transposed:
            return np.asarray(np.linalg.solve(self.triangle.T, b), np.float64)
        return np.asarray(np.linalg.solve(self.triangle[::-1, ::-1], b[::-1])[::-1], np.float64)

    def reciprocal_condition(self, norm: float) -> float:
        inverse = np.linalg.inv(self.triangle.T)
        return 1 / (norm * _one_norm(inverse @ inverse.T))


class _Packed(Cholesky):
    def __init__(self, matrix: Floats) -> None:
        from scipy.linalg.lapack import dpptrf, dtrttp

        self.size = len(matrix)
        self.packed, indefinite = dpptrf(self.size, dtrttp(matrix.T)[0], overwrite_ap=True)
        if indefinite:
            raise np.linalg.LinAlgError

    def lower(self) -> Floats:
        from scipy.linalg.lapack import dtpttr

        lower: Floats = dtpttr(self.size, self.packed)[0].T
        return lower

    def divide(self, b: Floats, transposed: bool = False) -> Floats:
        from scipy.linalg.blas import dtpsv

        x: Floats = dtpsv(self.size, self.packed, b, trans=not transposed)
        return x

    def reciprocal_condition(self, norm: float) -> float:
        from scipy.linalg.lapack import dppcon

        return float(dppcon(self.size, self.packed, norm)[0])


def _one_norm(matrix: Floats) -> float:
    return float(np.abs(matrix).sum(axis=0).max())


def cholesky(matrix: Floats) -> Cholesky | None:
    """None unless the matrix is positive definite. Its order should not exceed `PACKED_SIZE`."""
    try:
        return _Small(matrix) if len(matrix) <= SMALL_SIZE else _Packed(matrix)
    except np.linalg.LinAlgError:
        return None


def trusted_cholesky(matrix: Floats) -> Cholesky | None:
    """None also if the matrix, which should have about a unit diagonal, is badly conditioned."""
    factor = cholesky(matrix)
    return factor if factor and factor.reciprocal_condition(_one_norm(matrix)) > TRUSTED else None
