"""The exact second moments of SGD on a quadratic risk.

One step takes the error's covariance S to S - step (H S + S H) + step² (T(S) + R), where T(S) is the mean of
Ĥ S Ĥ over the batches' Hessians Ĥ, and R is the noise's covariance at the minimiser. In the eigenbasis of H the
middle term only rescales S's entries. Dividing that out leaves a symmetric operator whose eigenvalues lie between
0 and 1 / max_step, however badly H is conditioned, so iterations on it converge quickly.
"""

from collections.abc import Iterable

import numpy as np

from .._core.aliases import Floats
from .._core.resources import require_memory
from ..gradients.cloud import Cloud, part
from ..gradients.lazy import Gradients
from ..risks.curvature import Design
from ..risks.linear import LinearRisk
from ..risks.spectra import WRITTEN_OUT, dense_blocks, hessian_rows, largest_eigenvalue
from ..sampling.bound_law import Weighting

# Rotated rows are kept between iterations up to this many numbers, and are otherwise made again.
KEPT_NUMBERS = 1 << 24


class ErrorRecursion:
    """Row i has the Hessian a a' + D, with `a` its scaled features and D the penalty's.

    Rows are rotated into `basis` before any product is formed, which keeps the digits of the flat directions.
    """

    def __init__(self, risk: LinearRisk, weighting: Weighting, curvatures: Floats, basis: Floats) -> None:
        rank = len(curvatures)
        require_memory((2.0 * WRITTEN_OUT + 20 + len(weighting.groups)) * rank * rank, "the exact steady state")
        self.weighting, self.curvatures, self.basis = weighting, curvatures, basis
        self.root_sums = np.sqrt(curvatures + curvatures[:, None])
        self.features = hessian_rows(risk)
        self.kept = list(self._rotated(self.features)) if risk.n * rank <= KEPT_NUMBERS else None
        penalised = basis[Design(risk).penalised]
        self.penalty = 2 * risk.l2 * (penalised.T @ penalised)
        # The rows' terms in D add up to E S D + D S E, for this E.
        self.beside_penalty = None
        if risk.l2:
            data = self._scatter(self.features._replace(weight=self.features.weight * weighting.rows))
            self.beside_penalty = data + risk.n * np.mean(weighting.rows) / 2 * self.penalty
        self.group_hessians = []
        for rows, factor in weighting.groups:
            weights = np.broadcast_to(self.features.weight, risk.n)[rows] / len(rows)
            self.group_hessians.append((factor, self._scatter(Cloud(self.features.g, rows, weights)) + self.penalty))

    def _rotated(self, cloud: Cloud) -> Iterable[tuple[slice, Floats]]:
        return ((place, block @ self.basis) for place, block in dense_blocks(cloud))

    def _scatter(self, cloud: Cloud) -> Floats:
        return sum((block.T @ block for _, block in self._rotated(cloud)), np.zeros(1))

    def _noise_covariance(self, g: Gradients) -> Floats:
        """R, from the gradients at the minimiser, whose mean is 0."""
        gradients = Cloud(g, None, self.weighting.rows, share=1.0, offset=g._penalty)
        covariance = self._scatter(gradients)
        for rows, factor in self.weighting.groups:
            mean = gradients._replace(rows=rows, weight=1 / len(rows)).sums()[0] @ self.basis
            covariance -= factor * np.outer(mean, mean)
        return covariance

    def _feedback(self, scaled: Floats) -> Floats:
        """T, between covariances whose entries are scaled by `root_sums` and flattened."""
        S = scaled.reshape(self.root_sums.shape) / self.root_sums
        S = (S + S.T) / 2
        total = (1 - self.weighting.whole) * self.curvatures * S * self.curvatures[:, None]
        for place, a in self.kept or self._rotated(self.features):
            total += (a.T * (part(self.weighting.rows, place) * np.einsum("ij,ij->i", a @ S, a))) @ a
        if self.beside_penalty is not None:
            total += 2 * self.beside_penalty @ S @ self.penalty
        for factor, hessian in self.group_hessians:
            total -= factor * hessian @ S @ hessian
        image: Floats = (total + total.T) / (2 * self.root_sums)
        return image.ravel()

    def max_step(self) -> float:
        """The second moments converge exactly for steps below this."""
        # The leading eigenvector is positive semidefinite, so the identity is never orthogonal to it.
        return 1 / largest_eigenvalue(self._feedback, np.eye(len(self.curvatures)).ravel(), 1e-11)

    def variances(self, step: float, g: Gradients) -> Floats:
        """The error's limiting variance along each eigenvector, below `max_step`. `g` is at the minimiser."""
        from scipy.sparse.linalg import LinearOperator, cg

        drive = (self._noise_covariance(g) / self.root_sums).ravel()
        scale = np.abs(drive).max() or 1.0
        operator = LinearOperator((drive.size,) * 2, lambda S: S - step * self._feedback(S), dtype=np.float64)
        solution, unfinished = cg(operator, drive / scale, rtol=1e-13, maxiter=2000)
        if unfinished:
            raise ValueError(f"step is {step}, too close to max_step for the steady state to be resolved")
        variances: Floats = step * scale * np.diagonal(solution.reshape(self.root_sums.shape) / self.root_sums)
        return np.maximum(variances, 0)
