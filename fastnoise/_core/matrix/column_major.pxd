from libc.stdint cimport int64_t

from .tile cimport Kernels, Vectors


# A dense matrix, with its steps in bytes.
cdef struct Strided:
    const char* first
    int64_t row_step, column_step
    bint is_float32

cdef Kernels COLUMN_MAJOR

cdef void copy_columns(Strided* matrix, const int64_t* indices, int64_t n_features, Vectors out) noexcept nogil
