from libc.stdint cimport int64_t, uint32_t, uint64_t

from ..simd.vectors cimport multiply_high


cdef enum:
    GROUP_WORDS = 16   # eight Philox blocks, whatever the vector width
    GROUP_HALVES = 32

# Reads the stream (key, number) from its start. Nothing is generated until a word is needed.
cdef struct Stream:
    uint64_t key, number, next_group
    int unread
    uint64_t[GROUP_WORDS] words


cdef void fill_words(uint64_t key, uint64_t number, uint64_t group, int64_t groups, uint64_t* out) noexcept nogil
cdef void fill_uniform(
    uint64_t key, uint64_t number, uint64_t n, int64_t start, int64_t count, int64_t* out
) noexcept nogil
cdef void next_uniform(Stream* stream, uint64_t n, int64_t count, int64_t* out) noexcept nogil


cdef inline uint64_t shared_stream(uint64_t which) noexcept nogil:
    """The number of a stream that runs across batches. Numbers below 2^63 belong to one batch each."""
    return (<uint64_t>1 << 63) + which


cdef inline uint32_t half_threshold(uint32_t n) noexcept nogil:
    """2^32 mod n: Lemire's method rejects a 32-bit word whose product with n has a smaller low half."""
    return <uint32_t>(0 - n) % n


cdef inline void open_stream(Stream* stream, uint64_t key, uint64_t number) noexcept nogil:
    stream.key = key
    stream.number = number
    stream.next_group = 0
    stream.unread = 0


cdef inline void next_groups(Stream* stream, int64_t groups, uint64_t* out) noexcept nogil:
    fill_words(stream.key, stream.number, stream.next_group, groups, out)
    stream.next_group += groups


cdef inline uint64_t next_word(Stream* stream) noexcept nogil:
    if stream.unread == 0:
        next_groups(stream, 1, stream.words)
        stream.unread = GROUP_WORDS
    stream.unread -= 1
    return stream.words[stream.unread]


cdef inline double next_fraction(Stream* stream) noexcept nogil:
    """Uniform on [0, 1)."""
    return <int64_t>(next_word(stream) >> 11) / 9007199254740992.0


cdef inline int64_t next_below(Stream* stream, uint64_t n) noexcept nogil:
    """Uniform below n, by Lemire's multiply and reject."""
    cdef uint64_t word = next_word(stream)
    while word * n < n and word * n < (0 - n) % n:
        word = next_word(stream)
    return multiply_high(word, n)
