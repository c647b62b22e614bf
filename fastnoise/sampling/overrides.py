"""Wrappers that give a user's `batch` and `correction` the checks and the manners of the built-in ones."""

import functools
from collections.abc import Callable

import numpy as np

from .._core.random.batches import Batches
from .._core.random.cursor import Cursor, checked_offsets, checked_rows
from .._core.runtime.aliases import ArrayLike, Floats, Indices
from .._core.runtime.arguments import as_floats, as_indices, as_integer


def as_batch(rows: ArrayLike, n: int, name: str) -> Indices:
    """A copy of one batch, so that whoever gets it cannot change an array of the sampler's."""
    batch = as_indices(rows, n, name)
    if batch.ndim != 1:
        raise ValueError(f"{name} must be one-dimensional, not of shape {batch.shape}")
    return batch.copy()


def checked_batch(method: Callable[[Cursor, int], ArrayLike]) -> Callable[[Cursor, int], Indices]:
    @functools.wraps(method)
    def batch(self: Cursor, t: int) -> Indices:
        n, t = self.n, as_integer(t, "t", 0, self.scheme.limit - 1)
        name = f"{type(self).__name__}.batch({t})"
        rows = as_batch(method(self, t), n, name)
        # With a generator or a counter of its own, a sampler could not be copied, spawned or resumed.
        if t == 0 and not np.array_equal(rows, as_batch(method(self, t), n, name)):
            raise ValueError(f"{name} differs between calls: work from t, and take randomness from self.generator(t)")
        return rows

    return batch


def checked_correction(method: Callable[[Cursor, Indices], ArrayLike]) -> Callable[[Cursor, ArrayLike], Floats]:
    """`method` is called for one batch at a time, and never for an empty one."""

    def of_one(self: Cursor, rows: Indices) -> Floats:
        name = f"{type(self).__name__}.correction(indices)"
        found = as_floats(method(self, rows), name)
        if found.shape not in (rows.shape, ()):
            raise ValueError(f"{name} must be one number or have the batch's shape {rows.shape}, not {found.shape}")
        return found

    @functools.wraps(method)
    def correction(self: Cursor, indices: ArrayLike) -> Floats:
        rows = checked_rows(indices, self.n)
        offsets = checked_offsets(indices, rows.size) if isinstance(indices, Batches) else None
        corrections, start = np.empty(rows.size), 0
        for batch in np.atleast_2d(rows) if offsets is None else Batches(rows, offsets):
            if len(batch):
                corrections[start : start + len(batch)] = of_one(self, batch)
                start += len(batch)
        return corrections.reshape(rows.shape)

    return correction
