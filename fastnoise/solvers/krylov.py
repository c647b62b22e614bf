"""Iterations on a symmetric matrix that is known only by its products with vectors.

SciPy's take their inner products from BLAS, whose last digits depend on its number of threads.
"""

import math
from collections.abc import Callable

import numpy as np

from .._core.runtime.aliases import Floats
from .._core.simd.small_sums import accumulate, dot

# It returns a new array, which the caller may overwrite.
Operator = Callable[[Floats], Floats]
# After so many steps the answer stands as it is, which errs upward.
MOST_LANCZOS_STEPS = 2000
# Convergence is tested about so many times while the number of steps doubles.
LOOKS = 12


def conjugate_gradients(
    times: Operator, b: Floats, accuracy: float, most_products: int, precondition: Operator = np.copy
) -> tuple[Floats, bool]:
    """x with times(x) = b, and whether the residual fell to `accuracy` of b, in the preconditioner's norm.

    x is NaN if that norm overflows.
    """
    x, residual, direction = np.zeros_like(b), b.copy(), precondition(b)
    size = dot(residual, direction)
    if not math.isfinite(size):
        return np.full_like(b, np.nan), False
    goal = accuracy * accuracy * size
    for _ in range(most_products):
        if size <= goal:
            break
        image = times(direction)
        curvature = dot(direction, image)
        if not curvature > 0:
            break
        accumulate(x, 1, direction, size / curvature)
        accumulate(residual, 1, image, -size / curvature)
        preconditioned = precondition(residual)
        last_size, size = size, dot(residual, preconditioned)
        accumulate(direction, size / last_size, preconditioned, 1)
    return x, size <= goal


def largest_eigenvalue(times: Operator, start: Floats, tolerance: float) -> float:
    """By Lanczos iteration from `start`. That approaches from below, so the residual's norm is added.

    The vectors lose their orthogonality only as eigenvalues converge, so none but the last two are kept.
    """
    vector, previous = start / math.sqrt(dot(start, start)), np.zeros_like(start)
    image = times(vector)
    # In this unit, squares stay within the range of float64.
    unit, diagonal, beside, next_look = float(np.abs(image).max()), [], [0.0], 1
    if not 0 < unit < math.inf:
        return unit
    while True:
        accumulate(image, 1 / unit, previous, -beside[-1])
        diagonal.append(dot(vector, image))
        accumulate(image, 1, vector, -diagonal[-1])
        beside.append(math.sqrt(dot(image, image)))
        if len(diagonal) >= next_look or beside[-1] <= tolerance * diagonal[0]:
            value, residual = _top_of_tridiagonal(diagonal, beside[1:])
            if not residual > tolerance * value or len(diagonal) >= MOST_LANCZOS_STEPS:
                return unit * (value + residual)
            next_look = len(diagonal) + 1 + len(diagonal) // LOOKS
        vector, previous = image / beside[-1], vector
        image = times(vector)


def _top_of_tridiagonal(diagonal: list[float], beside: list[float]) -> tuple[float, float]:
    """The largest eigenvalue so far and the norm of its residual, which the last entry of `beside` scales."""
    from scipy.linalg.lapack import dstemr

    size = len(diagonal)
    _, values, vectors, _ = dstemr(diagonal, beside, 2, 0.0, 0.0, size, size)
    return float(values[0]), beside[-1] * abs(float(vectors[-1, 0]))
