"""Keeps Ctrl-C working during one long call into BLAS, LAPACK or HiGHS, none of which looks for it."""

import contextvars
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .._core.aliases import Floats

T = TypeVar("T")
# Matrices of up to so many entries are decomposed or multiplied in well under a second.
QUICK_ENTRIES = 600**2


def interruptibly(work: Callable[[], T]) -> T:
    """Waits for `work`, which must release the GIL and change nothing. After Ctrl-C it runs on, unheeded."""
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)

    # Python would wait at exit for an executor's thread. The context holds NumPy's error state.
    thread = threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True)
    thread.start()
    while thread.is_alive():
        # A signal that reaches another thread does not end a wait.
        thread.join(0.1)
    if errors:
        raise errors.pop()
    return results[0]


def on_matrices(function: Callable[..., Any], *arrays: Floats, **options: Any) -> Any:
    """Calls a function of `numpy.linalg`, or one like it; in the background if the first or last array is large."""
    if max(arrays[0].size, arrays[-1].size) <= QUICK_ENTRIES:
        return function(*arrays, **options)
    return interruptibly(functools.partial(function, *arrays, **options))


def product(first: Floats, *others: Floats) -> Floats:
    """The product of matrices, from the left."""
    for matrix in others:
        first = on_matrices(np.matmul, first, matrix)
    return first
