cimport numpy as cnp
from libc.stdint cimport int64_t

from .model cimport Worker
from .walk cimport Pass
from ..matrix.tile cimport Centre, Terms, Vectors


# The factors of a row. Each has an array with an entry for each row, or else a constant.
cdef enum:
    SCALE, SHARE, WEIGHT

# One for each point, after the sums of all points' deviations.
cdef struct Tally:
    double squares, weight, share


cdef class Deviations(Pass):
    cdef cnp.ndarray points, anchor, centres, shifts, offset, row_weights
    cdef list kept
    cdef int64_t point_count, tally_at, stride
    cdef const double* w
    cdef const double* v
    cdef const double* interleaved  # the points column by column, for sparse rows about zero
    cdef const double* arrays[3]
    cdef double[3] constants
    cdef bint general, centred, unshifted
    cdef Centre* centre
    cdef double* out

    cdef int take_factors(self, int which, object given) except -1
    cdef bint is_always(self, int which, double value) noexcept nogil
    cdef double* shift_of(self, int64_t point) noexcept
    cdef double typical_entries(self) except -1
    cdef int split_columns(self, int64_t point) except -1
    cdef Terms prepare(self, Worker* worker, int64_t position, int64_t point) noexcept nogil
    cdef Tally* tally(self, double* total, int64_t point) noexcept nogil
    cdef void consume_unshifted(self, Worker* worker, int64_t position, double* total) noexcept nogil
    cdef void add_unshifted(self, Worker* worker, Vectors residuals, double* total) noexcept nogil
    cdef cnp.ndarray add_up(self)
    cdef cnp.ndarray drifts(self)
    cdef void move_shifts(self, cnp.ndarray totals) noexcept
    cdef bint is_accurate(self, cnp.ndarray totals) noexcept
    cdef cnp.ndarray accurate_drifts(self)
    cdef list spreads_in(self, cnp.ndarray totals)
    cdef int choose_group(self, cnp.ndarray bounds, int64_t group) except -1
