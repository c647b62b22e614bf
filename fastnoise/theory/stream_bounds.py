"""The noise of one draw from a stream whose features are uniform over given `rows`, which need not be normal."""

import math
from typing import NamedTuple

import numpy as np

from .._core.runtime.aliases import ArrayLike, Floats
from .._core.runtime.arguments import as_floats, as_real
from .._core.simd.small_sums import squared_norm
from ..gradients.weighted_rows import require_covariance


class RegressionBound(NamedTuple):
    """E‖noise‖² <= beta2 * ‖w - w_true‖² + sigma2. The other two serve in place of beta2, and are looser."""

    beta2: float
    sigma2: float
    spectral_beta2: float
    frobenius_beta2: float


class LogisticBounds(NamedTuple):
    """Bounds at every w on E‖noise‖² and E‖noise‖⁴, and on how fast the Hessian and the covariance change with w."""

    second_moment: float
    fourth_moment: float
    hessian_lipschitz: float
    covariance_lipschitz: float


def _described(rows: ArrayLike) -> tuple[Floats, Floats, Floats]:
    """The rows, their squared norms, and the mean of h h'."""
    X = as_floats(rows, "rows")
    if X.ndim != 2 or not X.size:
        raise ValueError(f"rows must be two-dimensional and not empty, not of shape {X.shape}")
    require_covariance(X.shape[1])
    return X, np.einsum("ij,ij->i", X, X), X.T @ X / len(X)


def _fluctuation(X: Floats, squares: Floats, second: Floats) -> Floats:
    """The mean of (h h' - its mean)²."""
    matrix: Floats = X.T * squares @ X / len(X) - second @ second
    return matrix


def regression_second_moment(rows: ArrayLike, error: ArrayLike, noise_std: float) -> float:
    """E‖noise‖² of least squares at w = w_true - `error`, for target noise that is independent of the row."""
    (X, squares, second), e = _described(rows), as_floats(error, "error")
    return 4 * float(e @ _fluctuation(X, squares, second) @ e + as_real(noise_std, "noise_std") ** 2 * squares.mean())


def regression_bound(rows: ArrayLike, noise_std: float) -> RegressionBound:
    """The constants of least squares without a penalty, for target noise that is independent of the row."""
    X, squares, second = _described(rows)
    fluctuation = _fluctuation(X, squares, second)
    spectral = np.mean([np.linalg.norm(second - np.outer(h, h), 2) ** 2 for h in X])
    terms = np.linalg.eigvalsh(fluctuation)[-1], as_real(noise_std, "noise_std") ** 2 * squares.mean(), spectral
    return RegressionBound(*(4 * float(term) for term in (*terms, np.trace(fluctuation))))


def gaussian_frobenius_beta2(covariance: Floats) -> float:
    """`frobenius_beta2` for normal rows with this covariance matrix."""
    return 4 * (float(np.trace(covariance)) ** 2 + squared_norm(covariance))


def logistic_bounds(rows: ArrayLike) -> LogisticBounds:
    """They hold for any law of the labels, and with any l2 penalty."""
    _, squares, second = _described(rows)
    first, third, fourth = (float(np.mean(squares**power)) for power in (0.5, 1.5, 2))
    covariance_lipschitz = 8 / 27 * third + first * float(np.linalg.eigvalsh(second)[-1]) / 2
    return LogisticBounds(float(squares.mean()), 16 * fourth, third / (6 * math.sqrt(3)), covariance_lipschitz)
