"""The exact second moments of SGD on a quadratic risk.

One step takes the error's covariance S to S - step (H S + S H) + step² (T(S) + R), where T(S) is the mean of
Ĥ S Ĥ over the batches' Hessians Ĥ, and R is the noise's covariance at the minimiser. In the eigenbasis of H the
middle term only rescales S's entries. Dividing that out leaves a symmetric operator whose eigenvalues lie between
0 and 1 / max_step, however badly H is conditioned, so iterations on it converge quickly.
"""

import numpy as np

from .._core.aliases import Floats
from .._core.resources import require_memory
from ..gradients.cloud import Cloud
from ..gradients.lazy import Gradients
from ..risks.background import product
from ..risks.krylov import conjugate_gradients, largest_eigenvalue
from ..risks.linear import LinearRisk
from ..risks.spectra import Spectrum
from ..sampling.bound_law import Weighting
from .row_sums import row_sums

# The square matrices that an iteration holds, besides one for each group of rows.
WORKING_MATRICES = 20
# The relative residuals at which the iterations for max_step and for the covariance stop.
MAX_STEP_TOLERANCE, COVARIANCE_TOLERANCE, MOST_PRODUCTS = 1e-11, 1e-13, 2000


class ErrorRecursion:
    """Matrices are in the Hessian's eigenbasis, and D is the penalty's part of it."""

    def __init__(self, risk: LinearRisk, weighting: Weighting, spectrum: Spectrum) -> None:
        self.weighting, (self.curvatures, self.basis) = weighting, spectrum
        require_memory((WORKING_MATRICES + len(weighting.groups)) * self.basis.size, "the exact steady state")
        self.root_sums = np.sqrt(self.curvatures + self.curvatures[:, None])
        self.rows = row_sums(risk, spectrum)
        features, penalty = self.rows.features, self.rows.penalty()
        # The rows' terms in D add up to E S D + D S E, for this E.
        self.beside_penalty = None
        if risk.l2:
            total_weight = risk.n * np.mean(weighting.rows)
            self.beside_penalty = self.rows.outer_products(weighting.rows) + total_weight / 2 * penalty
        self.group_hessians = []
        for rows, factor in weighting.groups:
            weights = np.broadcast_to(features.weight, risk.n)[rows] / len(rows)
            self.group_hessians.append((factor, self.rows.scatter(Cloud(features.g, rows, weights)) + penalty))

    def _noise_covariance(self, g: Gradients) -> Floats:
        """R, from the gradients at the minimiser, whose mean is 0."""
        gradients = Cloud(g, None, self.weighting.rows, share=1.0, offset=g._penalty)
        covariance = self.rows.scatter(gradients)
        for rows, factor in self.weighting.groups:
            mean = gradients._replace(rows=rows, weight=1 / len(rows)).sums()[0] @ self.basis
            covariance -= factor * np.outer(mean, mean)
        return covariance

    def _feedback(self, scaled: Floats) -> Floats:
        """T, between covariances whose entries are scaled by `root_sums` and flattened."""
        S = scaled.reshape(self.root_sums.shape) / self.root_sums
        S = (S + S.T) / 2
        total = (1 - self.weighting.whole) * self.curvatures * S * self.curvatures[:, None]
        total += self.rows.sandwich(S, self.weighting.rows)
        if self.beside_penalty is not None:
            total += 2 * product(self.beside_penalty, self.rows.times_penalty(S))
        for factor, hessian in self.group_hessians:
            total -= factor * product(hessian, S, hessian)
        image: Floats = (total + total.T) / (2 * self.root_sums)
        return image.ravel()

    def max_step(self) -> float:
        """The second moments converge exactly for steps below this."""
        # The leading eigenvector is positive semidefinite, so the identity is never orthogonal to it.
        return 1 / largest_eigenvalue(self._feedback, np.eye(len(self.curvatures)).ravel(), MAX_STEP_TOLERANCE)

    def variances(self, step: float, g: Gradients) -> Floats:
        """The error's limiting variance along each eigenvector, below `max_step`. `g` is at the minimiser."""
        drive = (self._noise_covariance(g) / self.root_sums).ravel()
        scale = np.abs(drive).max() or 1.0
        solution, solved = conjugate_gradients(
            lambda S: S - step * self._feedback(S), drive / scale, COVARIANCE_TOLERANCE, MOST_PRODUCTS
        )
        if not solved:
            raise ValueError(f"step is {step}, too close to max_step for the steady state to be resolved")
        variances: Floats = step * scale * np.diagonal(solution.reshape(self.root_sums.shape) / self.root_sums)
        return np.maximum(variances, 0)
