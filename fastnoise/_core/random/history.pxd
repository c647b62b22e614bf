cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from .schemes cimport Weighted


@cython.final
cdef class Period:
    cdef uint64_t owner
    cdef int64_t drawn, asked  # rows drawn, and rows whose corrections were asked for
    cdef int64_t room          # the space for rows
    cdef int64_t* rows         # then their corrections, from `room` on; NULL once they are too many
    cdef dict by_row           # the same, made on demand
    cdef Weighted scheme       # kept only in place of those
    cdef bint overwritten      # an array that points here has been drawn into again

    cdef int add(self, const int64_t* rows, int64_t count, int64_t most) except -1
    cdef bint holds_in_order(self, const int64_t* rows, int64_t count) noexcept
    cdef bint correct(self, const int64_t* rows, int64_t count, double* out) except -1


@cython.final
cdef class History:
    cdef uint64_t serial
    cdef Weighted scheme
    cdef Period now
    cdef list past    # oldest first
    cdef int64_t past_rows
    cdef bint forgot  # rows were dropped before their corrections were asked for

    cdef int record(self, Weighted scheme, cnp.ndarray rows, int64_t count, bint is_new) except -1
    cdef int close(self) except -1
    cdef int amend(self, Weighted scheme, object indices, cnp.ndarray rows, cnp.ndarray factors) except -1
    cdef bint is_fresh(self, const int64_t* rows, int64_t count) noexcept
    cdef int refuse_stale(self, const int64_t* rows, int64_t count, const double* present) except -1
