from libc.stdint cimport int64_t, uint64_t


cdef void permute(uint64_t key, uint64_t epoch, int64_t n, int64_t* positions, int64_t count) noexcept nogil
cdef void fill_permuted(
    uint64_t key, uint64_t epoch, int64_t n, int64_t start, int64_t count, int64_t* out
) noexcept nogil
