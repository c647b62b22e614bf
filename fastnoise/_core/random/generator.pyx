"""Random words and unbiased bounded integers, addressed by position.

A stream is a 64-bit key and a 64-bit number. Its block i is Philox of the counter (i, number). A group of
eight blocks is laid out as their low words, then their high words, so that any vector width gives one order.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from ..runtime.arguments cimport integers, new_array
from .philox cimport philox
from ..simd.vectors cimport (
    LANES,
    any_negative,
    ceil_div,
    lane_numbers,
    load_halves,
    multiply_halves,
    multiply_high,
    splat_word,
    store_words,
    uvec,
)

cnp.import_array()

cdef enum:
    TILE_GROUPS = 24              # whole rounds of INTERLEAVED vectors at every width, and well within L1
    INTERLEAVED = 3 + LANES // 8  # vectors of counters, as registers allow


cdef inline void fill_blocks(
    uint64_t key, uint64_t number, uint64_t block, int64_t offset, int vectors, uint64_t* out
) noexcept nogil:
    cdef uvec[4] low, high
    cdef int64_t at
    cdef int i
    for i in range(vectors):
        low[i] = lane_numbers() + splat_word(block + offset + i * LANES)
        high[i] = splat_word(number)
    philox(key, low, high, vectors)
    for i in range(vectors):
        at = offset + i * LANES
        store_words(out + at + (at & ~7), low[i])
        store_words(out + at + (at & ~7) + 8, high[i])


cdef void fill_words(uint64_t key, uint64_t number, uint64_t group, int64_t groups, uint64_t* out) noexcept nogil:
    cdef int64_t done = 0, blocks = 8 * groups
    while done + INTERLEAVED * LANES <= blocks:
        fill_blocks(key, number, 8 * group, done, INTERLEAVED, out)
        done += INTERLEAVED * LANES
    while done + 2 * LANES <= blocks:
        fill_blocks(key, number, 8 * group, done, 2, out)
        done += 2 * LANES
    if done < blocks:
        fill_blocks(key, number, 8 * group, done, 1, out)


cdef void replace_rejected(
    uint64_t key, uint64_t number, uint64_t group, uint64_t n, uint64_t threshold, bint narrow,
    const uint64_t* words, int64_t* out,
) noexcept nogil:
    """Redraw one group's rejected values from the same group under the next keys, so no other group moves."""
    cdef uint64_t[GROUP_WORDS] spare
    cdef int[GROUP_HALVES] rejected
    cdef uint64_t wide_threshold = (0 - n) % n if narrow else threshold
    cdef int i, count = 0
    for i in range(GROUP_HALVES if narrow else GROUP_WORDS):
        rejected[count] = i
        count += (<uint32_t>((<const uint32_t*>words)[i] * n) if narrow else words[i] * n) < threshold
    while count:
        key += 1
        fill_words(key, number, group, 1, spare)
        for i in range(GROUP_WORDS):
            if count == 0:
                break
            out[rejected[count - 1]] = multiply_high(spare[i], n)
            count -= spare[i] * n >= wide_threshold


cdef inline bint lemire_32(
    const uint32_t* halves, uint64_t n, uint64_t threshold, int count, int64_t* out
) noexcept nogil:
    """Lemire's product for each 32-bit half. Returns whether any must be rejected."""
    cdef uvec product, rejected = splat_word(0)
    cdef int group, i
    for group from 0 <= group < count by GROUP_HALVES:
        for i from 0 <= i < GROUP_HALVES by LANES:
            product = multiply_halves(load_halves(halves + group + i), splat_word(n))
            store_words(out + group + i, product >> 32)
            rejected |= (product & splat_word(0xFFFFFFFFU)) - splat_word(threshold)
    return any_negative(rejected)


cdef inline bint lemire_64(
    const uint64_t* words, uint64_t n, uint64_t threshold, int count, int64_t* out
) noexcept nogil:
    cdef bint rejected = False
    cdef int i
    for i in range(count):
        out[i] = multiply_high(words[i], n)
    for i in range(count):
        rejected |= words[i] * n < threshold
    return rejected


cdef inline bint halves_suffice(uint64_t n) noexcept nogil:
    """Whether half a word would be rejected less than once in 256 times. Changes draws."""
    return n >> 24 == 0 or (n >> 32 == 0 and half_threshold(n) >> 24 == 0)


cdef void fill_uniform(
    uint64_t key, uint64_t number, uint64_t n, int64_t start, int64_t count, int64_t* out
) noexcept nogil:
    """Values `start` onward of the stream's sequence of independent integers below n."""
    cdef uint64_t[TILE_GROUPS * GROUP_WORDS] words
    cdef int64_t[TILE_GROUPS * GROUP_HALVES] staged
    cdef bint narrow = halves_suffice(n)
    cdef uint64_t threshold = half_threshold(n) if narrow else (0 - n) % n
    cdef int shift = 5 if narrow else 4
    cdef int64_t group = start >> shift, skip = start - (group << shift), groups, made, taken, i
    cdef int64_t* target
    cdef int64_t* values
    cdef const uint64_t* own
    cdef bint rejected
    while count > 0:
        groups = min(<int64_t>TILE_GROUPS, ((skip + count - 1) >> shift) + 1)
        made = groups << shift
        taken = min(made - skip, count)
        target = out if taken == made else &staged[0]
        fill_words(key, number, group, groups, words)
        if narrow:
            rejected = lemire_32(<const uint32_t*>words, n, threshold, made, target)
        else:
            rejected = lemire_64(words, n, threshold, made, target)
        if rejected:
            for i in range(groups):
                own, values = words + i * GROUP_WORDS, target + (i << shift)
                if not narrow or lemire_32(<const uint32_t*>own, n, threshold, GROUP_HALVES, values):
                    replace_rejected(key, number, group + i, n, threshold, narrow, own, values)
        if target != out:
            memcpy(out, staged + skip, taken * sizeof(int64_t))
        out += taken
        count -= taken
        group += groups
        skip = 0


cdef void next_uniform(Stream* stream, uint64_t n, int64_t count, int64_t* out) noexcept nogil:
    """The stream's next `count` independent integers below n."""
    cdef int64_t i
    if count < GROUP_WORDS:  # so few would waste most of a group; changes draws
        for i in range(count):
            out[i] = next_below(stream, n)
        return
    cdef int64_t per_group = GROUP_HALVES if halves_suffice(n) else GROUP_WORDS
    fill_uniform(stream.key, stream.number, n, stream.next_group * per_group, count, out)
    stream.next_group += ceil_div(count, per_group)


def random_words(uint64_t key, uint64_t number, uint64_t group, int64_t groups):
    """The raw output, shape (groups, 16), for known-answer tests and statistical batteries."""
    cdef cnp.ndarray words = new_array(cnp.NPY_UINT64, groups, GROUP_WORDS)
    fill_words(key, number, group, groups, <uint64_t*>integers(words))
    return words
