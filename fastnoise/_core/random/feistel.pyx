"""A random order of 0..n-1 that can be read at any position in O(1) memory.

The order is a stored format: a resumed epoch depends on every constant here, and on the shuffle of small n.
"""

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from .generator cimport GROUP_WORDS, Stream, fill_words, open_stream
from ..runtime.parallel cimport ParallelContext, solo
from .shuffle cimport fill_shuffled
from ..simd.vectors cimport (
    LANES,
    any_negative,
    bit_length,
    less_signed,
    load_words,
    multiply_halves,
    splat_word,
    store_words,
    uvec,
)


cdef enum:
    SHUFFLED_ROWS = 256  # up to here a Feistel network has too few states, and a true shuffle is as fast
    TILE = 256           # positions at a time, so that the few which land beyond n still fill vectors
    VECTORS = 4          # encrypted side by side, to hide the multiplier's latency
    BLOCK = 32           # VECTORS of the widest vectors

# A position is high * 2^low_bits + low with high < radix, so fewer than 2^low_bits positions lie beyond n.
cdef struct Network:
    uint64_t[GROUP_WORDS] keys
    uint64_t radix
    int low_bits, rounds


cdef inline uvec round_function(uvec half, uint64_t key) noexcept nogil:
    """The low 32 bits of each lane are random."""
    cdef uvec product = multiply_halves(half ^ splat_word(key), splat_word(0xD2511F53U))
    product = multiply_halves(product ^ (product >> 32) ^ splat_word(key >> 32), splat_word(0xCD9E8D57U))
    return product ^ (product >> 32)


cdef inline bint encrypt(const Network* network, int64_t n, int64_t* items, int64_t count) noexcept nogil:
    """Apply the network to `count` items, padded to a BLOCK. Returns whether any landed beyond n."""
    cdef uvec[VECTORS] low, high
    cdef uvec radix = splat_word(network.radix), mask = splat_word((<uint64_t>1 << network.low_bits) - 1)
    cdef uvec item, beyond = splat_word(0)
    cdef int64_t first
    cdef int i, turn
    for first from 0 <= first < count by VECTORS * LANES:
        for i in range(VECTORS):
            item = load_words(items + first + i * LANES)
            low[i] = item & mask
            high[i] = item >> network.low_bits
        # Addition, unlike exclusive or, gives odd permutations too.
        for turn in range(0, network.rounds, 2):
            for i in range(VECTORS):
                item = high[i] + (multiply_halves(round_function(low[i], network.keys[turn]), radix) >> 32)
                high[i] = item - (radix & ~less_signed(item, radix))
            for i in range(VECTORS):
                low[i] = (low[i] + round_function(high[i], network.keys[turn + 1])) & mask
        for i in range(VECTORS):
            item = high[i] << network.low_bits | low[i]
            store_words(items + first + i * LANES, item)
            beyond |= splat_word(n - 1) - item
    return any_negative(beyond)


cdef void walk_cycles(const Network* network, int64_t n, int64_t* items, int64_t count) noexcept nogil:
    """Encrypt a TILE of items, and again those that land beyond n, until all are rows."""
    cdef int64_t[TILE + BLOCK] outside
    cdef int[TILE + 1] slots
    cdef int64_t i, found = 0
    if not encrypt(network, n, items, count):
        return
    for i in range(count):
        if items[i] >= n:
            slots[found] = i
            outside[found] = items[i]
            found += 1
    while found:
        for i in range(BLOCK):
            outside[found + i] = 0
        encrypt(network, n, outside, found)
        count, found = found, 0
        for i in range(count):
            items[slots[i]] = outside[i]
            slots[found] = slots[i]
            outside[found] = outside[i]
            found += outside[i] >= n


cdef inline void look_up(uint64_t key, uint64_t epoch, int64_t n, const int64_t* positions, int64_t start,
                         int64_t count, int64_t* out) noexcept nogil:
    """The rows at `positions`, or without them at `start` onward."""
    cdef int64_t[TILE + BLOCK] tile
    cdef int64_t first, size, i
    cdef Network network
    cdef Stream stream
    cdef ParallelContext context = solo()
    if n <= SHUFFLED_ROWS:
        open_stream(&stream, key, epoch)
        fill_shuffled(&stream, n, n, tile, &context)
        for i in range(count):
            out[i] = tile[positions[i] if positions else start + i]
        return
    cdef int bits = bit_length(n - 1)
    fill_words(key, epoch, 0, 1, network.keys)
    network.low_bits = (bits + 1) // 2
    network.radix = ((n - 1) >> network.low_bits) + 1
    # Two positions keep their difference with a probability near n^(-rounds / 4); small n needs more rounds.
    network.rounds = 16 if bits <= 12 else 12 if bits <= 20 else 8
    for first from 0 <= first < count by TILE:
        size = min(count - first, <int64_t>TILE)
        for i in range(size):
            tile[i] = positions[first + i] if positions else start + first + i
        for i in range(BLOCK):
            tile[size + i] = 0
        walk_cycles(&network, n, tile, size)
        memcpy(out + first, tile, size * sizeof(int64_t))


cdef void permute(uint64_t key, uint64_t epoch, int64_t n, int64_t* positions, int64_t count) noexcept nogil:
    """Replace each position by the row that the epoch's order has there."""
    look_up(key, epoch, n, positions, 0, count, positions)


cdef void fill_permuted(
    uint64_t key, uint64_t epoch, int64_t n, int64_t start, int64_t count, int64_t* out
) noexcept nogil:
    """`count` consecutive rows of the epoch's order."""
    look_up(key, epoch, n, NULL, start, count, out)
