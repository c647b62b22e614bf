"""The noise vectors of given batches, and their sums."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from ..runtime.arguments cimport as_indices, doubles, integers, new_array
from ..simd.tile_math cimport add_scaled, add_with_squares, weighted_sum
from ..simd.vectors cimport MAX_LANES, round_up
from .model cimport Model, Worker
from .walk cimport Pass

cnp.import_array()


@cython.final
@cython.internal
cdef class BatchSums(Pass):
    """A total holds the sums of the vectors, and after `padded` numbers those of their squared entries.

    A batch may span tiles, so its vector grows in the worker's extra space.
    """

    cdef const double* w
    cdef const double* anchor
    cdef const double* factors
    cdef const double* minus_mean
    cdef const double* penalty_grad
    cdef const int64_t* bounds
    cdef int64_t batches, padded
    cdef double* squares
    cdef double* vectors

    cdef int64_t batch_at(self, int64_t position) noexcept nogil:
        """The last batch that starts at or before `position`."""
        cdef int64_t low = 0, high = self.batches, middle
        while high - low > 1:
            middle = (low + high) // 2
            if self.bounds[middle] <= position:
                low = middle
            else:
                high = middle
        return low

    cdef int64_t next_start(self, int64_t position) noexcept nogil:
        cdef int64_t batch = self.batch_at(position)
        return position if self.bounds[batch] == position else self.bounds[batch + 1]

    cdef void walk(self, int64_t position, int64_t end, double* total) noexcept nogil:
        # A range takes the batches that start in it, whole.
        Pass.walk(self, self.next_start(position), self.next_start(end), total)

    cdef void consume(self, Worker* worker, int64_t position, double* total) noexcept nogil:
        cdef int64_t count = worker.tile.count, begin = 0, end
        cdef int64_t batch = worker.batch or self.batch_at(position)
        self.model.residuals(worker, self.w, self.anchor)
        self.model.scale_residuals(worker, self.factors + position)
        while begin < count:
            while self.bounds[batch + 1] <= position + begin:
                batch += 1
            if self.bounds[batch] == position + begin:
                memcpy(worker.extra, self.minus_mean, self.padded * sizeof(double))
            end = min(self.bounds[batch + 1] - position, count)
            self.model.add_gradients(worker, begin, end, 1, worker.residuals, worker.extra)
            if self.bounds[batch + 1] == position + end:
                self.finish(batch, worker.extra, total)
            begin = end
        worker.batch = batch

    cdef inline void finish(self, int64_t batch, double* vector, double* total) noexcept nogil:
        cdef int64_t n_params = self.model.n_params, first = self.bounds[batch]
        cdef double excess
        if self.penalty_grad:
            excess = weighted_sum(self.factors + first, NULL, self.bounds[batch + 1] - first) - 1
            add_scaled(vector, 1, self.penalty_grad, excess, n_params)
        self.squares[batch] = add_with_squares(vector, n_params, total, total + self.padded)
        if self.vectors:
            memcpy(self.vectors + batch * n_params, vector, n_params * sizeof(double))


def batch_sums(Model model not None, cnp.ndarray w, cnp.ndarray anchor, indices, offsets,
               cnp.ndarray factors not None, cnp.ndarray mean not None, cnp.ndarray penalty, bint keep):
    """A batch's vector is the sum of its rows' data terms times their `factors`, less `mean`, plus `penalty` times
    what the factors have over 1.

    Returns the sums of the vectors and of their squared entries, each one's squared norm, and with `keep` the vectors.
    """
    cdef BatchSums walk = BatchSums.__new__(BatchSums)
    walk.select(model, indices)
    cdef cnp.ndarray bounds = as_indices(offsets, walk.count + 1, "offsets")
    cdef int64_t n_params = model.n_params, padded = round_up(n_params, MAX_LANES), batches = len(bounds) - 1, batch
    cdef cnp.ndarray squares = new_array(cnp.NPY_DOUBLE, batches), minus_mean = new_array(cnp.NPY_DOUBLE, padded)
    cdef cnp.ndarray vectors = new_array(cnp.NPY_DOUBLE, batches, n_params) if keep else None
    memset(doubles(minus_mean), 0, padded * sizeof(double))
    add_scaled(doubles(minus_mean), 0, doubles(mean), -1, n_params)
    walk.bounds, walk.batches, walk.padded, walk.extra = integers(bounds), batches, padded, padded
    walk.w, walk.anchor, walk.factors = doubles(w), doubles(anchor), doubles(factors)
    walk.minus_mean, walk.penalty_grad = doubles(minus_mean), doubles(penalty)
    walk.squares, walk.vectors = doubles(squares), doubles(vectors)
    cdef cnp.ndarray totals = walk.run(2 * padded), vector = new_array(cnp.NPY_DOUBLE, padded)
    # No tile reaches an empty batch.
    for batch in range(batches):
        if walk.bounds[batch] == walk.bounds[batch + 1]:
            memcpy(doubles(vector), walk.minus_mean, padded * sizeof(double))
            walk.finish(batch, doubles(vector), doubles(totals))
    return totals[:n_params], totals[padded:padded + n_params], squares, vectors
