cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from .schemes cimport Weighted


@cython.final
cdef class Period:
    cdef uint64_t owner
    cdef int64_t drawn, asked    # rows drawn, and rows whose corrections were asked for
    cdef int64_t count, room     # rows listed, and the space for them
    cdef int64_t* rows           # then their weights, from `room` on
    cdef double scale, total, draws
    cdef int64_t size, hint      # the rows in a batch; where the last match ended
    cdef Weighted scheme         # kept only in place of those weights
    cdef bint partial            # some rows will never be listed
    cdef bint overwritten        # an array that points here has been drawn into again
    # The stretches of the sequence that are drawn but not listed yet: earlier ones, and the latest.
    cdef list spans
    cdef uint64_t key
    cdef int64_t start, stop, unlisted

    cdef int reserve(self, int64_t count) except -1
    cdef int add(self, uint64_t key, int64_t start, const int64_t* rows, int64_t count) except -1
    cdef int list_rows(self, Weighted scheme) except -1
    cdef int close(self, Weighted scheme) except -1
    cdef int64_t find(self, const int64_t* rows, int64_t count) noexcept
    cdef void copy_corrections(self, int64_t at, int64_t count, double* out) noexcept
    cdef bint look_up(self, cnp.ndarray rows, double* out) except -1
    cdef bint correct(self, cnp.ndarray rows, double* out) except -1


@cython.final
cdef class History:
    cdef uint64_t serial
    cdef Weighted scheme
    cdef Period now
    cdef list past               # oldest first
    cdef int64_t past_rows
    cdef bint forgot             # a batch was dropped before its corrections were asked for
    cdef void* last_out          # compared, never followed
    cdef Period last_out_period

    cdef int record(self, Weighted scheme, uint64_t key, int64_t first, cnp.ndarray rows, bint is_new) except -1
    cdef int close(self) except -1
    cdef Period period_of(self, object indices, cnp.ndarray rows)
    cdef int amend(self, Weighted scheme, object indices, cnp.ndarray rows, cnp.ndarray factors) except -1
    cdef bint match_batches(self, list periods, const int64_t* rows, int64_t total, int64_t size, double* out) except -1
    cdef bint match(self, list periods, const int64_t* rows, int64_t count, double* out) except -1
    cdef int refuse_parts(self, list periods, cnp.ndarray rows, cnp.ndarray factors) except -1
