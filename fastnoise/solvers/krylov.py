"""SciPy's iterations on a symmetric matrix that is known only by its products with vectors, in any units."""

import math
from collections.abc import Callable

import numpy as np

from .._core.runtime.aliases import Floats

Operator = Callable[[Floats], Floats]
# The vectors that Lanczos iteration holds, and how often it may start anew from the best of them.
LANCZOS_VECTORS, MOST_RESTARTS = 16, 10_000


def conjugate_gradients(times: Operator, b: Floats, accuracy: float, most_products: int) -> tuple[Floats, bool]:
    """x with times(x) = b, and whether the residual fell to `accuracy` of b."""
    from scipy.sparse.linalg import LinearOperator, cg

    unit = np.abs(b).max() or 1.0
    x, unsolved = cg(LinearOperator((len(b),) * 2, times, dtype=float), b / unit, rtol=accuracy, maxiter=most_products)
    return unit * x, not unsolved


def largest_eigenvalue(times: Operator, start: Floats, tolerance: float) -> float:
    """By Lanczos iteration from `start`. That approaches from below, so the tolerance is added."""
    from scipy.sparse.linalg import LinearOperator, eigsh

    unit, size = float(np.abs(times(start)).max() / np.abs(start).max()), len(start)
    if not 0 < unit < math.inf:
        return unit
    if size <= LANCZOS_VECTORS:
        return float(np.linalg.eigvalsh([times(v) for v in np.eye(size)])[-1])
    operator = LinearOperator((size, size), lambda v: times(v) / unit, dtype=float)
    values, _ = eigsh(operator, 1, which="LA", v0=start, ncv=LANCZOS_VECTORS, maxiter=MOST_RESTARTS, tol=tolerance)
    return unit * float(values[0]) * (1 + tolerance)
