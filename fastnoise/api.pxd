# fastnoise's samplers and losses for compiled code. Build with `include_path=[fastnoise.get_include()]`.
#
# No function takes the GIL, starts a thread or changes its handle, so any number of threads may share one.
# The lengths of buffers are not checked.

from libc.stdint cimport int64_t, uint64_t


cpdef enum Error:
    OUT_OF_RANGE = -1   # no such batch or row, or the handle is None
    OUT_OF_MEMORY = -2


# The fields are private. Compiled users depend on their size, so they never change.
cdef class SamplerHandle:
    cdef object _scheme
    cdef uint64_t _key, _serial


cdef class LossHandle:
    cdef object _model


# No batch has more rows than this.
cdef int64_t batch_capacity(SamplerHandle sampler) noexcept nogil

# Write batch `t` and, unless `corrections` is NULL, its corrections. Each buffer needs `batch_capacity` entries.
# Returns the number of rows, or a negative Error.
cdef int64_t fill_batch(SamplerHandle sampler, int64_t t, int64_t* rows, double* corrections) noexcept nogil

# The number of margins that a row has: 1, or for softmax the number of classes.
cdef int64_t margin_count(LossHandle loss) noexcept nogil

# The row's weighted loss, differentiated in its margin. NaN if there is no such row, the margin is not finite,
# or a row has several margins.
cdef double loss_derivative(LossHandle loss, int64_t row, double margin) noexcept nogil

# The same for `margin_count` margins, which serves every loss. `out` may be `margins`. Returns 0, or a negative Error.
cdef int64_t loss_derivatives(LossHandle loss, int64_t row, const double* margins, double* out) noexcept nogil
