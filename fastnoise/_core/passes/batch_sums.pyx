"""The noise vectors of given batches, and their sums."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from ..runtime.arguments cimport as_indices, doubles, integers, new_array
from .model cimport Model, Worker
from .walk cimport Pass
from ..simd.vectors cimport MAX_LANES, round_up
from ..simd.tile_math cimport add_scaled, add_with_squares, weighted_sum

cnp.import_array()


@cython.final
cdef class BatchSums(Pass):
    """A range's total holds the sums of the vectors, then those of their squared entries, then its current batch."""

    cdef const double* w
    cdef const double* anchor
    cdef const double* factors
    cdef const double* start
    cdef const double* penalty
    cdef const int64_t* offsets
    cdef int64_t batches, padded
    cdef double* squares
    cdef double* vectors

    cdef int64_t batch_at(self, int64_t position) noexcept nogil:
        """The last batch that starts at or before `position`."""
        cdef int64_t low = 0, high = self.batches, middle
        while high - low > 1:
            middle = (low + high) // 2
            if self.offsets[middle] <= position:
                low = middle
            else:
                high = middle
        return low

    cdef int64_t next_start(self, int64_t position) noexcept nogil:
        cdef int64_t batch = self.batch_at(position)
        return position if self.offsets[batch] == position else self.offsets[batch + 1]

    cdef void walk(self, int64_t position, int64_t end, double* total) noexcept nogil:
        # A range takes the batches that start in it, whole.
        position = self.next_start(position)
        self.current(total)[0] = self.batch_at(position)
        Pass.walk(self, position, self.next_start(end), total)
        self.current(total)[0] = 0

    cdef inline int64_t* current(self, double* total) noexcept nogil:
        return <int64_t*>(total + 2 * self.padded)

    cdef void consume(self, Worker* worker, int64_t position, double* total) noexcept nogil:
        cdef int64_t count = worker.tile.count, batch = self.current(total)[0], begin = 0, end
        self.model.residuals(worker, self.w, self.anchor)
        self.model.scale_residuals(worker, self.factors + position)
        while begin < count:
            while self.offsets[batch + 1] <= position + begin:
                batch += 1
            if self.offsets[batch] == position + begin:
                memcpy(worker.extra, self.start, self.padded * sizeof(double))
            end = min(self.offsets[batch + 1] - position, count)
            self.model.add_gradients(worker, begin, end, 1, worker.residuals, worker.extra)
            if self.offsets[batch + 1] == position + end:
                self.finish(batch, worker.extra, total)
            begin = end
        self.current(total)[0] = batch

    cdef inline void finish(self, int64_t batch, double* vector, double* total) noexcept nogil:
        cdef int64_t size = self.model.n_params, first = self.offsets[batch]
        cdef double excess
        if self.penalty:
            excess = weighted_sum(self.factors + first, NULL, self.offsets[batch + 1] - first) - 1
            add_scaled(vector, 1, self.penalty, excess, size)
        self.squares[batch] = add_with_squares(vector, size, total, total + self.padded)
        if self.vectors:
            memcpy(self.vectors + batch * size, vector, size * sizeof(double))


def batch_sums(Model model not None, cnp.ndarray w, cnp.ndarray anchor, indices, offsets,
               cnp.ndarray factors not None, cnp.ndarray mean not None, cnp.ndarray penalty, bint keep):
    """A batch's vector is the sum of its rows' data terms times their `factors`, less `mean`, plus `penalty` times
    what the factors have over 1.

    Returns the sums of the vectors and of their squared entries, each one's squared norm, and with `keep` the vectors.
    """
    cdef BatchSums walk = BatchSums.__new__(BatchSums)
    walk.select(model, indices)
    cdef cnp.ndarray bounds = as_indices(offsets, walk.count + 1, "offsets")
    cdef int64_t size = model.n_params, padded = round_up(size, MAX_LANES), batches = len(bounds) - 1, batch
    cdef cnp.ndarray squares = new_array(cnp.NPY_DOUBLE, batches), starts = new_array(cnp.NPY_DOUBLE, 2 * padded)
    cdef cnp.ndarray vectors = new_array(cnp.NPY_DOUBLE, batches, size) if keep else None
    cdef double* start = <double*>memset(doubles(starts), 0, padded * sizeof(double))
    add_scaled(start, 0, doubles(mean), -1, size)
    walk.offsets, walk.batches, walk.padded, walk.extra = integers(bounds), batches, padded, padded
    walk.w, walk.anchor, walk.factors, walk.penalty = doubles(w), doubles(anchor), doubles(factors), doubles(penalty)
    walk.start, walk.squares, walk.vectors = start, doubles(squares), doubles(vectors)
    cdef cnp.ndarray totals = walk.run(2 * padded + 1)
    for batch in range(batches):
        if walk.offsets[batch] == walk.offsets[batch + 1]:
            walk.finish(batch, <double*>memcpy(start + padded, start, padded * sizeof(double)), doubles(totals))
    return totals[:size], totals[padded:padded + size], squares, vectors
