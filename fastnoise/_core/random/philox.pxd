# Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), with one counter in each lane.
from libc.stdint cimport uint32_t, uint64_t

from ..simd.vectors cimport multiply_halves, splat_word, uvec


cdef inline void philox(uint64_t key, uvec* low, uvec* high, int count) noexcept nogil:
    """Replace `count` <= 4 vectors of 128-bit counters by their random blocks.

    Several vectors at once hide the multiplier's latency. Between rounds only a lane's low half counts.
    """
    cdef uvec[4] a, b, c, d
    cdef uvec first, second
    cdef uint32_t key_low = <uint32_t>key, key_high = key >> 32
    cdef int i, _
    for i in range(count):
        a[i] = low[i]
        b[i] = low[i] >> 32
        c[i] = high[i]
        d[i] = high[i] >> 32
    for _ in range(10):
        for i in range(count):
            first = multiply_halves(a[i], splat_word(0xD2511F53U))
            second = multiply_halves(c[i], splat_word(0xCD9E8D57U))
            a[i] = (second >> 32) ^ b[i] ^ splat_word(key_low)
            c[i] = (first >> 32) ^ d[i] ^ splat_word(key_high)
            b[i] = second
            d[i] = first
        key_low += 0x9E3779B9U
        key_high += 0xBB67AE85U
    for i in range(count):
        low[i] = (a[i] & splat_word(0xFFFFFFFFU)) | (b[i] << 32)
        high[i] = (c[i] & splat_word(0xFFFFFFFFU)) | (d[i] << 32)
