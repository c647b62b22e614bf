from .tile cimport Kernels, Tile, Vectors


cdef enum:
    COLUMN_LEAD = 192  # entries: how far ahead the places that they touch in a long vector are prefetched

cdef Kernels SPARSE

cdef void interleaved_margins(Tile* tile, const double* weights, bint intercept, Vectors out) noexcept nogil
cdef void add_interleaved(Tile* tile, Vectors scales, bint intercept, double* totals) noexcept nogil
