from libc.stdint cimport int8_t, int64_t

from ..matrix.tile cimport Terms, Vectors


cdef double weighted_sum(const double* values, const double* weights, int64_t count) noexcept nogil
cdef void add_scaled(double* total, double keep, const double* values, double factor, int64_t count) noexcept nogil
cdef bint scale_and_centre(Vectors rows, int64_t width, Terms terms, double* out) noexcept nogil
cdef void add_outer_products(const double* rows, int64_t count, int64_t step, double* total) noexcept nogil
cdef double weighted_squares(const double* values, const double* weights, int64_t count) noexcept nogil
cdef void divide(double* values, double divisor, int64_t count) noexcept nogil
cdef bint all_finite(const double* values, int64_t count) noexcept nogil
cdef bint all_below(const int64_t* values, int64_t count, int64_t n) noexcept nogil
cdef double add_with_squares(const double* values, int64_t count, double* sums, double* squares) noexcept nogil
cdef int64_t select_group(
    const double* values, const int8_t* codes, int64_t group, int64_t count, double* out
) noexcept nogil
