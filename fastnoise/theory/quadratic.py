"""The exact second moments of SGD on a quadratic risk.

One step takes the error's covariance S to S - step (H S + S H) + step² (T(S) + R), where T(S) is the mean of
Ĥ S Ĥ over the batches' Hessians Ĥ, and R is the noise's covariance at the minimiser. In the eigenbasis of H the
middle term only rescales S's entries. Dividing that out leaves a symmetric operator whose eigenvalues lie between
0 and 1 / max_step, however badly H is conditioned, so iterations on it converge quickly.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from .._core.resources import require_memory
from .._core.types import Floats
from ..gradients.cloud import Cloud, part
from ..gradients.lazy import Gradients
from ..risks.curvature import Design
from ..risks.linear import LinearRisk
from ..risks.spectra import WRITTEN_OUT, largest_eigenvalue
from ..sampling.bound_law import Weighting

# Rotated rows are kept between iterations up to this many numbers, and are otherwise made again.
KEPT_NUMBERS = 1 << 24
BLOCK_NUMBERS = 1 << 18


class ErrorRecursion:
    """Row i has the Hessian a a' + D, with `a` its scaled features and D the penalty's. All is in `basis`."""

    def __init__(self, risk: LinearRisk, weighting: Weighting, curvatures: Floats, basis: Floats) -> None:
        rank = len(curvatures)
        require_memory((2.0 * WRITTEN_OUT + 20 + len(weighting.groups)) * rank * rank, "the exact steady state")
        self.design, self.weighting, self.curvatures, self.basis = Design(risk), weighting, curvatures, basis
        self.root_sums = np.sqrt(curvatures + curvatures[:, None])
        self.height = max(BLOCK_NUMBERS // self.design.span, 256)
        self.kept = list(self._rotated()) if risk.n * rank <= KEPT_NUMBERS else None
        self.penalty = 2 * risk.l2 * (basis[self.design.penalised].T @ basis[self.design.penalised])

    def _rotated(self) -> Iterator[tuple[Floats, Floats]]:
        """Blocks of the vectors `a`, with the rows' weights in T."""
        for rows in (
            range(self.design.n)[start : start + self.height] for start in range(0, self.design.n, self.height)
        ):
            roots = np.sqrt(self.design.risk._spec.curvature * self.design.weights(rows))
            weights = part(self.weighting.rows, slice(rows.start, rows.stop)) * np.ones(len(rows))
            yield roots[:, None] * (self.design.explicit(rows) @ self.basis), weights

    @cached_property
    def _beside_penalty(self) -> Floats:
        """The matrix E for which the rows' terms in D add up to E S D + D S E."""
        pieces = ((a.T * weights) @ a + weights.sum() / 2 * self.penalty for a, weights in self.kept or self._rotated())
        return sum(pieces, np.zeros(1))

    @cached_property
    def _group_hessians(self) -> list[tuple[float, Floats]]:
        risk, features, hessians = self.design.risk, Gradients(self.design, None, None), []
        for rows, factor in self.weighting.groups:
            weights = 1.0 if risk.sample_weight is None else risk.sample_weight[rows]
            gram = Cloud(features, rows, weights * risk._spec.curvature / len(rows)).scatter()
            hessians.append((factor, self.basis.T @ gram @ self.basis + self.penalty))
        return hessians

    def _feedback(self, scaled: Floats) -> Floats:
        """T, between covariances whose entries are scaled by `root_sums` and flattened."""
        S = scaled.reshape(self.root_sums.shape) / self.root_sums
        S = (S + S.T) / 2
        total = (1 - self.weighting.whole) * self.curvatures * S * self.curvatures[:, None]
        for a, weights in self.kept or self._rotated():
            total += (a.T * (weights * np.einsum("ij,ij->i", a @ S, a))) @ a
        if self.design.risk.l2:
            total += 2 * self._beside_penalty @ S @ self.penalty
        for factor, hessian in self._group_hessians:
            total -= factor * hessian @ S @ hessian
        image: Floats = (total + total.T) / (2 * self.root_sums)
        return image.ravel()

    def max_step(self) -> float:
        """The second moments converge exactly for steps below this."""
        # The leading eigenvector is positive semidefinite, so the identity is never orthogonal to it.
        return 1 / largest_eigenvalue(self._feedback, np.eye(len(self.curvatures)).ravel(), 1e-11)

    def variances(self, step: float, noise_covariance: Floats) -> Floats:
        """The limiting variance of the error along each eigenvector, for a step below `max_step`."""
        from scipy.sparse.linalg import LinearOperator, cg

        drive = (self.basis.T @ noise_covariance @ self.basis / self.root_sums).ravel()
        scale = np.abs(drive).max() or 1.0
        operator = LinearOperator((drive.size,) * 2, lambda S: S - step * self._feedback(S), dtype=np.float64)
        solution, unfinished = cg(operator, drive / scale, rtol=1e-13, maxiter=2000)
        if unfinished:
            raise ValueError(f"step is {step}, too close to max_step for the steady state to be resolved")
        variances: Floats = step * scale * np.diagonal(solution.reshape(self.root_sums.shape) / self.root_sums)
        return np.maximum(variances, 0)
