# Prefetching for row-major tiles. Memory has a short queue, so a burst would first stall the arithmetic and then
# leave the queue empty. The kernels therefore fetch a little of a later tile for each little that they read:
# half while they take margins, and half in their second reading.
#
# Of a gathered row they fetch the first byte, and then the last byte of each vector: even the masked lanes of a
# load wait for their cache line.
from libc.stdint cimport int64_t

from ..simd.vectors cimport CACHE_LINE, prefetch
from .tile cimport Tile, prefetch_span


cdef struct Prefetcher:
    bint consecutive, gathered  # constants, which specialise a kernel
    const char* line            # consecutive rows: where to prefetch next
    int64_t pace                # and how far that moves for each 1024 bytes that are read
    const char** rows           # gathered rows: the one to prefetch beside each that is read


cdef inline Prefetcher paced(Tile* tile, bint gathered, int64_t readings) noexcept nogil:
    """For a kernel that reads each row so many times."""
    cdef int64_t pace = (1024 if tile.read_once else 512) if tile.prefetches else 0
    return Prefetcher(not gathered, gathered, tile.ahead, pace // readings, tile.later_rows)


cdef inline Prefetcher no_prefetching() noexcept nogil:
    return Prefetcher(False, False, NULL, 0, NULL)


cdef inline void look_ahead(Prefetcher* ahead, int size, int64_t used) noexcept nogil:
    """Consecutive rows: prefetch half of `size` bytes, after reading as many, of which `used` were columns."""
    cdef int line
    if ahead.consecutive:
        for line from 0 <= line < size // 2 by CACHE_LINE:
            prefetch(ahead.line + line)
        ahead.line += ahead.pace * used >> 10


cdef inline void fetch_alternate(Prefetcher* ahead, int64_t first, int count, int parity,
                                 int64_t offset) noexcept nogil:
    """Gathered rows: prefetch the byte at `offset` for every other one of `count` rows."""
    cdef int i
    if ahead.gathered:
        for i from parity <= i < count by 2:
            prefetch(ahead.rows[first + i] + offset)


cdef inline void fetch_row(Tile* tile, int64_t row) noexcept nogil:
    """Gathered rows: prefetch a whole one."""
    if tile.gathered:
        prefetch_span(tile.later_rows[row], tile.n_features * (4 if tile.is_float32 else 8))
