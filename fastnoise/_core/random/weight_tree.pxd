cimport numpy as cnp
from libc.stdint cimport int16_t, int64_t, uint64_t

from ..runtime.parallel cimport ParallelContext


cdef enum:
    MAX_DEPTH = 13


cdef class WeightTree:
    cdef readonly cnp.ndarray weights
    cdef readonly int64_t n
    cdef readonly double total, scale  # the sum of weight * scale; the scale is 1 unless that overflows
    cdef cnp.ndarray storage
    cdef int depth
    cdef int64_t[MAX_DEPTH + 1] sizes
    cdef double* sums[MAX_DEPTH + 1]   # level 0 is the weights
    cdef int16_t* thresholds[MAX_DEPTH]

    cdef bint accumulate(self, int level, int64_t node, double* running) noexcept nogil
    cdef bint refresh_node(self, int level, int64_t node) noexcept nogil
    cdef bint rebuild(self, ParallelContext* context) noexcept nogil
    cdef void refresh(self, int64_t* rows, int64_t count) noexcept nogil
    cdef int64_t break_tie(self, int level, int64_t node, int16_t draw, double fraction) noexcept nogil
    cdef void fill(self, uint64_t key, uint64_t number, int64_t start, int64_t count, int64_t* out) noexcept nogil
    cdef void take_successively(
        self, uint64_t key, int64_t count, int64_t* out, ParallelContext* context
    ) noexcept nogil
    cdef int assign(self, cnp.ndarray rows, cnp.ndarray weights) except -1
