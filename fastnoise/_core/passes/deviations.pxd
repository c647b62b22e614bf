cimport numpy as cnp
from libc.stdint cimport int64_t

from ..matrix.tile cimport Centering, Terms
from .model cimport Worker
from .walk cimport ChosenRows, Pass


# A number for each chosen row, from `values + position * step`. A constant is a tile's worth, with a step of 0.
cdef struct PerRow:
    const double* values
    int64_t step


cdef class Deviations(ChosenRows):
    cdef cnp.ndarray points, anchor
    cdef cnp.ndarray center, penalty_grad, zeros  # the first two are `zeros` unless they were given
    cdef object data_coef, penalty_coef, weight   # each a float or an array
    cdef int64_t n_points

    cpdef Deviations part(self, int64_t start, int64_t stop)
    cpdef Deviations about(self, center)


cdef class DeviationPass(Pass):
    cdef Deviations deviations
    cdef const double* points
    cdef const double* anchor
    cdef Centering* centerings  # for each class of each point
    cdef PerRow data_coef, penalty_coef, weight
    cdef list arrays            # that the pointers point into

    cdef int prepare(self, Deviations deviations, int64_t tile_rows) except -1
    cdef PerRow per_row(self, object numbers) except *
    cdef Terms terms(self, Worker* worker, int64_t position, int64_t point) noexcept nogil
