from libc.stdint cimport int64_t

from .generator cimport Stream
from ..runtime.parallel cimport ParallelContext


cdef void fill_shuffled(Stream* stream, int64_t n, int64_t count, int64_t* out, ParallelContext* context) noexcept nogil
