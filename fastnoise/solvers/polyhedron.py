"""Distances to a polyhedron that holds the origin."""

import math

import numpy as np

from .._core.runtime.aliases import Floats
from .._core.simd.small_sums import squared_norm
from .background import on_matrices, product

# A face may be passed by this share of the point's length.
TOLERANCE = 1e-9
# Eigenvalues of the normals' Gram matrix below this share of the largest are rounding.
NULL = 1e-14


class Polyhedron:
    """The points t with `normals @ t >= -room`. No normal is zero, and no room is negative."""

    def __init__(self, normals: Floats, room: Floats) -> None:
        lengths = np.linalg.norm(normals, axis=1)
        normals, self.room = normals / lengths[:, None], room / lengths
        values, vectors = on_matrices(np.linalg.eigh, product(normals.T, normals))
        self.basis = vectors[:, values > NULL * values[-1]]
        self.normals, self.rank = product(normals, self.basis), self.basis.shape[1]
        # The faces that held the last projection, which the next one tries first.
        self.holding = np.zeros(0, np.intp)

    def _squared_distance(self, point: Floats) -> float:
        """Lawson and Hanson's least distance problem, on a growing set of faces."""
        from scipy.optimize import nnls

        length = math.sqrt(squared_norm(point))
        if not 0 < length < math.inf:
            return length
        # In this unit the move is no longer than 1.
        gaps, move = -(self.room + self.normals @ point) / length, np.zeros(self.rank)
        tried, target = self.holding, np.append(move, 1)
        while True:
            misses = gaps - self.normals @ move
            if move.any():
                misses[tried] = 0
            missed = np.flatnonzero(misses > TOLERANCE)
            if not len(missed):
                return length * length * squared_norm(move)
            tried = np.union1d(tried, missed[np.argsort(-misses[missed])[: self.rank]])
            # Faces that meet only within rounding must still leave a point between them.
            system = np.vstack([self.normals[tried].T, gaps[tried] - TOLERANCE / 2])
            multipliers = nnls(system, target, maxiter=30 * len(tried))[0]
            residual = system @ multipliers - target
            move, self.holding = -residual[:-1] / residual[-1], tried[multipliers > 0]

    def squared_distances(self, points: Floats) -> Floats:
        return np.array([self._squared_distance(point) for point in product(points, self.basis)])
