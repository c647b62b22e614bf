"""The noise of given batches, one row for each."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from .arguments cimport as_indices, doubles, integers, new_array
from .model cimport Model, Worker
from .passes cimport Pass
from .tile_math cimport add_scaled

cnp.import_array()


@cython.final
cdef class BatchSums(Pass):
    cdef const double* w
    cdef const double* anchor
    cdef const double* factors
    cdef const double* start
    cdef const int64_t* offsets
    cdef int64_t batches
    cdef double* out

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
        (<int64_t*>total)[0] = self.batch_at(position)
        Pass.walk(self, position, self.next_start(end), total)
        total[0] = 0

    cdef void consume(self, Worker* worker, int64_t position, double* total) noexcept nogil:
        cdef int64_t size = self.model.size, count = worker.tile.count, begin = 0, end
        cdef int64_t batch = (<int64_t*>total)[0]
        self.model.residuals(worker, self.w, self.anchor)
        self.model.scale_residuals(worker, self.factors + position)
        while begin < count:
            while self.offsets[batch + 1] <= position + begin:
                batch += 1
            if self.offsets[batch] == position + begin:
                memcpy(worker.extra, self.start, size * sizeof(double))
            end = min(self.offsets[batch + 1] - position, count)
            self.model.add_gradients(worker, begin, end, 1, worker.residuals, worker.extra)
            if self.offsets[batch + 1] == position + end:
                memcpy(self.out + batch * size, worker.extra, size * sizeof(double))
            begin = end
        (<int64_t*>total)[0] = batch


def batch_sums(Model model not None, cnp.ndarray w, cnp.ndarray anchor, indices, offsets,
               cnp.ndarray factors not None, cnp.ndarray start not None):
    """For each batch, `start` plus the sum of its rows' data terms times their `factors`."""
    cdef BatchSums walk = BatchSums.__new__(BatchSums)
    walk.select(model, indices)
    cdef cnp.ndarray bounds = as_indices(offsets, walk.count + 1, "offsets")
    cdef int64_t batch
    walk.offsets, walk.batches, walk.extra = integers(bounds), len(bounds) - 1, model.size
    cdef cnp.ndarray sums = new_array(cnp.NPY_DOUBLE, walk.batches, model.size)
    walk.w, walk.anchor, walk.factors = doubles(w), doubles(anchor), doubles(factors)
    walk.start, walk.out = doubles(start), doubles(sums)
    for batch in range(walk.batches):
        if walk.offsets[batch] == walk.offsets[batch + 1]:
            add_scaled(walk.out + batch * model.size, 0, walk.start, 1, model.size)
    walk.run(1)
    return sums
