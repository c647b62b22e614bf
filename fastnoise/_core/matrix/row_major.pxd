from libc.stdint cimport int64_t

from .tile cimport Kernels, Tile, Vectors


cdef Kernels ROW_MAJOR

cdef void point_at(Tile* tile, const double* values, int64_t count, const char** rows) noexcept nogil
cdef void paired_margins(Tile* tile, int64_t begin, Vectors weights, double* out) noexcept nogil
cdef void add_paired(Tile* tile, int64_t begin, const double* scales, Vectors totals) noexcept nogil
