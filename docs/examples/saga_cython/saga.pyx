# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""Mini-batch SAGA under any fastnoise sampler. Build it with `python setup.py build_ext --inplace`."""

from libc.stdint cimport int64_t

from fastnoise.api cimport LossHandle, SamplerHandle, batch_capacity, fill_batch, loss_derivative, margin_count

import numpy as np


def saga(risk, sampler, double step, int64_t steps):
    """Minimise a smooth risk on a dense X with the sampler's next `steps` batches."""
    cdef SamplerHandle batches = SamplerHandle(sampler)
    cdef LossHandle loss = LossHandle(risk)
    if sampler.n != risk.n or risk.intercept or risk.l1 or margin_count(loss) != 1:
        raise ValueError("this example needs a sampler of the risk's rows, and no intercept, l1 or softmax")
    cdef const double[:, ::1] X = np.ascontiguousarray(risk.X, np.float64)
    cdef int64_t n = X.shape[0], width = X.shape[1], first = sampler.position, size = 0, t, b, j, row
    cdef int64_t[::1] rows = np.empty(batch_capacity(batches), np.int64)
    cdef double[::1] corrections = np.empty(len(rows)), fresh = np.empty(len(rows))
    # Each row's last derivative, and the mean gradient that these stand for.
    cdef double[::1] stored = np.zeros(n), mean = np.zeros(width), w = np.zeros(width)
    cdef double l2 = risk.l2, margin, change

    with nogil:
        for t in range(first, first + steps):
            size = fill_batch(batches, t, &rows[0], &corrections[0])
            if size < 0:
                break
            for b in range(size):
                margin = 0
                for j in range(width):
                    margin += X[rows[b], j] * w[j]
                fresh[b] = loss_derivative(loss, rows[b], margin)
            for j in range(width):
                w[j] -= step * (mean[j] + 2 * l2 * w[j])
            for b in range(size):
                change = corrections[b] * (fresh[b] - stored[rows[b]])
                for j in range(width):
                    w[j] -= step * change * X[rows[b], j]
            # A row can occur twice in a batch, so the table changes only after the step.
            for b in range(size):
                row = rows[b]
                change = (fresh[b] - stored[row]) / n
                stored[row] = fresh[b]
                for j in range(width):
                    mean[j] += change * X[row, j]

    if size < 0:
        raise RuntimeError(f"fill_batch failed with error {size}")
    if not np.isfinite(w).all():
        raise ValueError("SAGA diverged: take a smaller step")
    sampler.seek(first + steps)
    return np.asarray(w)
