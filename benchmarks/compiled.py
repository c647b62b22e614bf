"""Batches drawn from inside compiled code."""

import numba
import numpy as np

import fastnoise as fn
from fastnoise.integrations.numba import SamplerHandle, fill_batch

from .race import Job, contender


@numba.njit
def our_batches(handle, size, count):
    rows, corrections, total = np.empty(size, np.int64), np.empty(size), 0
    for t in range(count):
        fill_batch(handle, t, rows, corrections)
        total += rows.sum()
    return total / (size * count)


@numba.njit
def numba_batches(n, size, count):
    rows, total = np.empty(size, np.int64), 0
    for _ in range(count):
        for i in range(size):
            rows[i] = np.random.randint(n)  # noqa: NPY002
        total += rows.sum()
    return total / (size * count)


class Compiled(Job):
    title, target, tolerance = "1e5 batches of {size} from compiled code, against Numba's `randint`", None, 0.02

    @contender
    def fastnoise(self):
        handle = SamplerHandle(fn.WithReplacement(10**6, self.size, rng=0))
        return lambda: our_batches(handle, self.size, 10**5)

    @contender
    def numba(self):
        return lambda: numba_batches(10**6, self.size, 10**5)


Compiled.enter(size=1)
Compiled.enter(size=32)
Compiled.enter(size=5)
