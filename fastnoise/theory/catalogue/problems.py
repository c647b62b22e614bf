"""The small problems that the checks run on: ordinary ones, and ones built to come close to a bound."""

from collections.abc import Iterator

import numpy as np

from ..._core.runtime.aliases import Floats
from ...gradients.lazy import Gradients
from ...risks.linear import LinearRisk

ROWS = np.array([[1.0, 0.3], [-0.4, 1.1], [0.9, 0.8], [1.2, -1.0], [-0.2, -0.5], [3.0, 1.5]])
TARGETS = np.array([1.0, 2.0, -0.5, -1.0, 0.7, -2.0])
N = len(ROWS)
POINT, ANCHOR = np.array([0.8, -0.3]), np.array([0.1, 0.4])
RIDGE = 0.25
LOPSIDED = np.array([0.02, 0.9, 0.3, 1.0, 0.1, 0.5])
STRATA = np.array([0, 1, 0, 1, 1, 1])
DISTANCES = (0.01, 0.1, 0.25, 0.5, 1.0, 3.0, 1e3)


def ridge_gradients(n: int = N, w: Floats = POINT) -> tuple[Gradients, Floats]:
    """The library's gradients of a ridge regression on the first n rows, and the same written out."""
    X, y = ROWS[:n], TARGETS[:n]
    lazy = LinearRisk(X, y, "quadratic", l2=RIDGE).gradients(w)
    return lazy, 2 * (X @ w - y)[:, None] * X + 2 * RIDGE * w


def ordinary(loss: str, l2: float = RIDGE, l1: float = 0.0) -> LinearRisk:
    return LinearRisk(ROWS, TARGETS if loss in ("quadratic", "huber") else np.sign(TARGETS), loss, l2=l2, l1=l1)


def line(features: list[float], targets: list[float], l1: float = 0.0) -> LinearRisk:
    """Least squares in one dimension."""
    return LinearRisk(np.array(features)[:, None], targets, "quadratic", l1=l1)


def outlier(n: int, l1: float = 0.0) -> LinearRisk:
    """Row 0 has nearly all of the noise at the minimiser 0, and nearly all of its growth, so the two add up."""
    return line([1.0] + [1e-3] * (n - 1), [1.0] + [-1e3 / (n - 1)] * (n - 1), l1)


def isotropic() -> LinearRisk:
    """The Hessian is a multiple of the identity."""
    return LinearRisk([[1.0, 0], [0, 1], [1, 1], [1, -1]], [1.0, 2, 0, -1], "quadratic", l2=0.5)


def probes(risk: LinearRisk) -> Iterator[tuple[Floats, float]]:
    """Points and their distances from the minimiser: itself, the kinks at 0, and others from near to far."""
    best = risk.minimize()
    directions = [np.ones(1)] if best.size == 1 else [np.array([0.8, 0.6]), np.array([-0.6, 0.8])]
    moves = [sign * distance * direction for direction in directions for sign in (1, -1) for distance in DISTANCES]
    return ((best + move, float(np.linalg.norm(move))) for move in (0 * best, -best, *moves))


def rows_at(risk: LinearRisk, w: Floats) -> Floats:
    return risk.gradients(w).toarray()
