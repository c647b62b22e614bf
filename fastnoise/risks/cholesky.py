"""Cholesky factors by LAPACK's packed routines, which start no threads.

The others' last digits depend on BLAS's number of threads, and those threads go on spinning while ours would work.
"""

from __future__ import annotations

import numpy as np

from .._core.aliases import Floats

# Up to this order the packed routines are at most a few times slower, and take well under a second.
PACKED_SIZE = 1500
# Below this reciprocal condition number, a solution would keep too few digits.
TRUSTED = 1e-9


class Cholesky:
    """The lower triangular L with L L' equal to a symmetric matrix."""

    def __init__(self, packed: Floats, size: int) -> None:
        self.packed, self.size = packed, size

    @classmethod
    def of(cls, matrix: Floats) -> Cholesky | None:
        """None unless the matrix is positive definite."""
        from scipy.linalg.lapack import dpptrf, dtrttp

        packed, indefinite = dpptrf(len(matrix), dtrttp(matrix.T)[0], overwrite_ap=True)
        return None if indefinite else cls(packed, len(matrix))

    @classmethod
    def if_trusted(cls, matrix: Floats) -> Cholesky | None:
        """None also if the matrix is badly conditioned. It should have about a unit diagonal."""
        from scipy.linalg.lapack import dppcon

        factor = cls.of(matrix)
        if factor and dppcon(factor.size, factor.packed, np.abs(matrix).sum(axis=0).max())[0] > TRUSTED:
            return factor
        return None

    def lower(self) -> Floats:
        from scipy.linalg.lapack import dtpttr

        lower: Floats = dtpttr(self.size, self.packed)[0].T
        return lower

    def divide(self, b: Floats, transposed: bool = False) -> Floats:
        """x with L x = b, or with L' x = b."""
        from scipy.linalg.blas import dtpsv

        x: Floats = dtpsv(self.size, self.packed, b, trans=not transposed)
        return x

    def solve(self, b: Floats) -> Floats:
        """x with L L' x = b."""
        return self.divide(self.divide(b), transposed=True)
