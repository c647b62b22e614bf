"""The exact second moments of SGD on a quadratic risk.

One step takes the error's covariance S to S - step (H S + S H) + step² (T(S) + R), where T(S) is the mean of
Ĥ S Ĥ over the batches' Hessians Ĥ, and R is the noise's covariance at the minimiser. In the eigenbasis of H the
middle term only rescales S's entries. Dividing that out leaves a symmetric operator whose eigenvalues lie between
0 and 1 / max_step, however badly H is conditioned, so iterations on it converge quickly.
"""

from collections.abc import Iterable
from contextlib import nullcontext

import numpy as np

from .._core import products
from .._core.aliases import Floats
from .._core.config import threads
from .._core.resources import require_memory
from ..gradients.cloud import Cloud, PerRow, part
from ..gradients.lazy import Gradients
from ..risks.background import product
from ..risks.design import Design
from ..risks.krylov import conjugate_gradients, largest_eigenvalue
from ..risks.linear import LinearRisk
from ..risks.spectra import Spectrum, dense_blocks, hessian_rows, is_well_conditioned
from ..sampling.bound_law import Weighting

# Rotated rows are kept between iterations up to this many numbers, and are otherwise made again.
KEPT_NUMBERS = 1 << 24
# The square matrices that an iteration holds, besides one for each group of rows.
WORKING_MATRICES = 20
# A pass of fewer products takes less time than our threads lose to those of BLAS, which spin after their work.
SHORT_PASS = 1 << 25
# The relative residuals at which the iterations for max_step and for the covariance stop.
MAX_STEP_TOLERANCE, COVARIANCE_TOLERANCE, MOST_PRODUCTS = 1e-11, 1e-13, 2000


class RotatedRows:
    """Sums over rows that are rotated into `basis` first, which keeps the digits of the flat directions."""

    def __init__(self, features: Cloud, basis: Floats) -> None:
        self.features, self.basis = features, basis
        self.kept = list(self._rotated(features)) if features.height * basis.shape[1] <= KEPT_NUMBERS else None

    def _rotated(self, cloud: Cloud) -> Iterable[tuple[slice, Floats]]:
        return ((place, product(block, self.basis)) for place, block in dense_blocks(cloud))

    def scatter(self, cloud: Cloud) -> Floats:
        """That of any cloud, in the basis."""
        return sum((product(block.T, block) for _, block in self._rotated(cloud)), np.zeros(1))

    def sandwich(self, S: Floats, weights: PerRow) -> Floats:
        """The weighted sum of a a' S a a' over the features."""
        total = np.zeros_like(S)
        for place, a in self.kept or self._rotated(self.features):
            factors = part(weights, place) * np.einsum("ij,ij->i", product(a, S), a)
            total += product(a.T * factors, a)
        return total


class StoredRows:
    """The same sums from the stored entries of sparse rows, rotated afterwards. It loses the condition number."""

    def __init__(self, features: Cloud, basis: Floats) -> None:
        self.features, self.basis = features, basis

    def scatter(self, cloud: Cloud) -> Floats:
        return product(self.basis.T, cloud.scatter(), self.basis)

    def sandwich(self, S: Floats, weights: PerRow) -> Floats:
        model, unrotated = self.features.g._model, product(self.basis, S, self.basis.T)
        with threads(1) if model.rows.n * model.rows.entries_per_row**2 < SHORT_PASS else nullcontext():
            forms = products.quadratic_forms(model, unrotated)
            gram = products.Grams(model, None, None, weights * self.features.weight**2 * forms).matrices()[0]
        return product(self.basis.T, gram, self.basis)


class ErrorRecursion:
    """Row i has the Hessian a a' + D, with `a` its scaled features and D the penalty's. Matrices are in the basis."""

    def __init__(self, risk: LinearRisk, weighting: Weighting, spectrum: Spectrum) -> None:
        self.weighting, (self.curvatures, self.basis) = weighting, spectrum
        (size, rank), features = self.basis.shape, hessian_rows(risk)
        require_memory((WORKING_MATRICES + len(weighting.groups)) * size * rank, "the exact steady state")
        self.root_sums = np.sqrt(self.curvatures + self.curvatures[:, None])
        # Rotating a matrix there and back costs as much as two rows for each column.
        stored = products.is_mostly_zero(risk._model) and risk.n > 2 * size and is_well_conditioned(self.curvatures)
        self.rows = (StoredRows if stored else RotatedRows)(features, self.basis)
        self.ridge, self.intercepts = 2 * risk.l2, self.basis[~Design(risk).penalised]
        penalty = self._times_penalty(np.eye(rank))
        # The rows' terms in D add up to E S D + D S E, for this E.
        self.beside_penalty = None
        if risk.l2:
            data = self.rows.scatter(features._replace(weight=features.weight * weighting.rows))
            self.beside_penalty = data + risk.n * np.mean(weighting.rows) / 2 * penalty
        self.group_hessians = []
        for rows, factor in weighting.groups:
            weights = np.broadcast_to(features.weight, risk.n)[rows] / len(rows)
            self.group_hessians.append((factor, self.rows.scatter(Cloud(features.g, rows, weights)) + penalty))

    def _times_penalty(self, S: Floats) -> Floats:
        return self.ridge * (S - S @ self.intercepts.T @ self.intercepts)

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
            total += 2 * product(self.beside_penalty, self._times_penalty(S))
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
