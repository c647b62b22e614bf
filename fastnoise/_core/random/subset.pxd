from libc.stdint cimport int64_t

from .generator cimport Stream
from ..runtime.parallel cimport ParallelContext


cdef inline bint is_dense(int64_t n, int64_t count) noexcept nogil:
    """Whether so many rows are wanted that shuffling beats redrawing repeats. Changes draws.

    Below a quarter, fewer than one row in six is redrawn. Above it, a shuffle's O(n) is at most four times the count.
    """
    return count > n // 4


cdef void redraw_repeats(
    Stream* stream, int64_t n, int64_t count, int64_t* rows, ParallelContext* context
) noexcept nogil
cdef void fill_subset(Stream* stream, int64_t n, int64_t count, int64_t* out, ParallelContext* context) noexcept nogil
