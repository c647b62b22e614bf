"""Mini-batch SAGA under any fastnoise sampler, in Numba."""

import numpy as np
from numba import njit

from fastnoise.integrations.numba import LossHandle, SamplerHandle, batch_capacity, fill_batch, loss_derivative


@njit(nogil=True, cache=True)
def iterate(X, loss, l2, batches, first, steps, step):
    n, width = X.shape
    rows = np.empty(batch_capacity(batches), np.int64)
    corrections, fresh = np.empty(len(rows)), np.empty(len(rows))
    # Each row's last derivative, and the mean gradient that these stand for.
    stored, mean, w = np.zeros(n), np.zeros(width), np.zeros(width)
    for t in range(first, first + steps):
        size = fill_batch(batches, t, rows, corrections)
        for b in range(size):
            margin = 0.0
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
    return w


def saga(risk, sampler, step, steps):
    """Minimise a smooth risk on a dense X with the sampler's next `steps` batches."""
    if sampler.n != risk.n or risk.intercept or risk.l1:
        raise ValueError("this example needs a sampler of the risk's rows, and no intercept or l1")
    w = iterate(risk.X, LossHandle(risk), risk.l2, SamplerHandle(sampler), sampler.position, steps, step)
    sampler.seek(sampler.position + steps)
    return w
