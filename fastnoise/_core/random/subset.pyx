"""Uniform subsets in random order, in O(count) time and memory.

Independent draws are made first and repeats are then redrawn. Which entries are redrawn depends only on which
are equal, so relabelling the rows relabels the result, and every ordered subset is equally likely.

Repeats are found in a bitmap of all rows or, where that would be far larger than the batch, with a Bloom filter.
"""

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from .generator cimport Stream, next_below, next_uniform
from ..runtime.parallel cimport ParallelContext, allocate, release, stopped
from .shuffle cimport fill_shuffled
from ..simd.vectors cimport bit_length, prefetch


cdef enum:
    STACK_WORDS = 1024          # 8 KiB, which any thread's stack can spare
    BITMAP_ROWS_PER_DRAW = 256  # the bitmap is used while it takes at most four words a draw; changes draws
    PREFETCH_DISTANCE = 48      # rows, enough to cover a miss to memory
    POLL_ROWS = 1 << 20         # between looks at Ctrl-C
    FILTER_TILE = 256           # signatures computed at a time, in vectors
    IN_CACHE_WORDS = 1 << 15    # 256 KiB; a larger table is prefetched. It sizes the filter, which changes draws

# Positions in the batch, on the stack until they outgrow it.
cdef struct Positions:
    int64_t count, capacity
    int64_t* items
    int64_t[2 * FILTER_TILE] stack


cdef inline bint clear(uint64_t* words, int64_t count, ParallelContext* context) noexcept nogil:
    """Fresh pages are slow enough to hold up Ctrl-C. Returns False if the context stopped."""
    while count > POLL_ROWS:
        count -= POLL_ROWS
        memset(words + count, 0, POLL_ROWS * sizeof(uint64_t))
        if stopped(context):
            return False
    memset(words, 0, count * sizeof(uint64_t))
    return True


cdef inline void reject_by_bitmap(
    Stream* stream, int64_t n, int64_t count, int64_t* rows, uint64_t* seen, ParallelContext* context, bint prefetches
) noexcept nogil:
    cdef int64_t i
    cdef uint64_t row
    for i in range(count):
        if prefetches and i + PREFETCH_DISTANCE < count:
            prefetch(seen + (rows[i + PREFETCH_DISTANCE] >> 6))
            if i % POLL_ROWS == 0 and stopped(context):
                return
        row = rows[i]
        while seen[row >> 6] >> (row & 63) & 1:
            row = rows[i] = next_below(stream, n)
        seen[row >> 6] |= <uint64_t>1 << (row & 63)


cdef inline uint64_t signature(uint64_t row) noexcept nogil:
    """Up to four bits that stand for a row within its word of the filter."""
    cdef uint64_t mixed = row * 0x9E3779B97F4A7C15ULL, one = 1
    return one << (mixed >> 58) | one << (mixed >> 52 & 63) | one << (mixed >> 46 & 63) | one << (mixed >> 40 & 63)


cdef bint make_room(Positions* positions, int64_t extra, ParallelContext* context) noexcept nogil:
    cdef int64_t* items
    if positions.count + extra > positions.capacity:
        items = <int64_t*>allocate(context, 4 * positions.capacity * sizeof(int64_t))
        if not items:
            return False
        memcpy(items, positions.items, positions.count * sizeof(int64_t))
        free_positions(positions)
        positions.items = items
        positions.capacity *= 4
    return True


cdef inline void free_positions(Positions* positions) noexcept nogil:
    if positions.items != positions.stack:
        release(positions.items)


cdef void keep_true_repeats(
    const int64_t* rows, int64_t count, Positions* candidates, ParallelContext* context
) noexcept nogil:
    """Replace the candidates by the positions whose row occurs earlier. Every repeated row has a candidate."""
    cdef int64_t[STACK_WORDS] stack
    cdef int64_t slots = <int64_t>4 << bit_length(candidates.count), mask = slots - 1, i, slot, row
    cdef int64_t* table = &stack[0] if 2 * slots <= STACK_WORDS else <int64_t*>allocate(context, 16 * slots)
    if not table:
        return
    # A slot holds 0, or row + 1, which is negated once the scan has met that row.
    memset(table, 0, 16 * slots)
    # A sparse bitmap in front of the table spares the scan its unpredictable branches.
    cdef uint64_t* marked = <uint64_t*>table + slots
    cdef int shift = bit_length(mask)
    for i in range(candidates.count):
        row = rows[candidates.items[i]] + 1
        slot = row & mask
        while table[slot] and table[slot] != row:
            slot = (slot + 1) & mask
        table[slot] = row
        marked[row & mask] |= <uint64_t>1 << (row >> shift & 63)
    candidates.count = 0
    for i in range(count):
        row = rows[i] + 1
        slot = row & mask
        while marked[row & mask] >> (row >> shift & 63) & 1 and table[slot]:
            if table[slot] == row:
                table[slot] = -row
                break
            if table[slot] == -row:
                candidates.items[candidates.count] = i
                candidates.count += 1
                break
            slot = (slot + 1) & mask
        if i % POLL_ROWS == POLL_ROWS - 1 and stopped(context):
            break
    if table != stack:
        release(table)


cdef void reject_by_bloom_filter(
    Stream* stream, int64_t n, int64_t count, int64_t* rows, uint64_t* seen, int64_t words, ParallelContext* context
) noexcept nogil:
    """A Bloom filter, far smaller than a hash table, clears nearly all rows; the rest are checked exactly."""
    cdef uint64_t[FILTER_TILE] signatures
    cdef Positions candidates
    cdef int64_t first, size, found, i, position, mask = words - 1
    cdef uint64_t bits
    cdef uint64_t* word
    candidates.count, candidates.capacity, candidates.items = 0, 2 * FILTER_TILE, candidates.stack
    for first from 0 <= first < count by FILTER_TILE:
        size = min(count - first, <int64_t>FILTER_TILE)
        if not make_room(&candidates, size, context) or (first and first % POLL_ROWS == 0 and stopped(context)):
            break
        for i in range(size):
            signatures[i] = signature(rows[first + i])
        found = candidates.count
        for i in range(size):
            if words > IN_CACHE_WORDS and first + i + PREFETCH_DISTANCE < count:
                prefetch(seen + (rows[first + i + PREFETCH_DISTANCE] & mask))
            word = seen + (rows[first + i] & mask)
            if not signatures[i] & ~word[0]:
                candidates.items[found] = first + i
                found += 1
            word[0] |= signatures[i]
        candidates.count = found
    while candidates.count and not context.failure:
        keep_true_repeats(rows, count, &candidates, context)
        found = 0
        for i in range(candidates.count):
            position = candidates.items[i]
            rows[position] = next_below(stream, n)
            bits = signature(rows[position])
            word = seen + (rows[position] & mask)
            candidates.items[found] = position
            found += not bits & ~word[0]
            word[0] |= bits
        candidates.count = found
    free_positions(&candidates)


cdef void redraw_repeats(
    Stream* stream, int64_t n, int64_t count, int64_t* rows, ParallelContext* context
) noexcept nogil:
    """Turn independent uniform rows, which must not be dense in n, into a uniform ordered subset."""
    cdef uint64_t[STACK_WORDS] stack
    cdef bint uses_bitmap = n // BITMAP_ROWS_PER_DRAW <= count
    cdef int64_t words
    if count < 2:
        return
    if uses_bitmap:
        words = n // 64 + 1
    else:
        # At least 128 bits a row while that is free, and 16 once the filter competes for cache.
        words = <int64_t>1 << bit_length(count - 1)
        words = max(words // 4, min(2 * words, <int64_t>IN_CACHE_WORDS // 8))
    cdef uint64_t* seen = &stack[0] if words <= STACK_WORDS else <uint64_t*>allocate(context, words * sizeof(uint64_t))
    if not seen:
        return
    if clear(seen, words, context):
        if not uses_bitmap:
            reject_by_bloom_filter(stream, n, count, rows, seen, words, context)
        elif words > IN_CACHE_WORDS:  # two calls, so that each is compiled for its constant
            reject_by_bitmap(stream, n, count, rows, seen, context, True)
        else:
            reject_by_bitmap(stream, n, count, rows, seen, context, False)
    if seen != stack:
        release(seen)


cdef void fill_subset(Stream* stream, int64_t n, int64_t count, int64_t* out, ParallelContext* context) noexcept nogil:
    """A uniform ordered subset of `count` <= n rows."""
    cdef int64_t first
    if count > 1 and is_dense(n, count):
        fill_shuffled(stream, n, count, out, context)
        return
    for first from 0 <= first < count by POLL_ROWS:
        if first and stopped(context):
            return
        next_uniform(stream, n, min(count - first, <int64_t>POLL_ROWS), out + first)
    redraw_repeats(stream, n, count, out, context)
