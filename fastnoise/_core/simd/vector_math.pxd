# Elementary functions on vectors, good to about an ulp, since libm has none that is portable.
from .vectors cimport as_doubles, as_words, maximum, minimum, splat, splat_word, times_power_of_two, uvec, vec


cdef inline vec rounder() noexcept nogil:
    """Adding this rounds to an integer, which then stands in the low bits of the sum."""
    return splat(6755399441055744.0)


cdef inline vec exp(vec x) noexcept nogil:
    return exp_below_overflow(minimum(x, splat(710)))


cdef inline vec exp_below_overflow(vec x) noexcept nogil:
    """For x <= 710."""
    x = maximum(x, splat(-746))
    cdef vec k = (x * 1.4426950408889634 + rounder()) - rounder()
    cdef vec r = (x - k * 0.6931471803691238) - k * 1.9082149292705877e-10
    cdef vec r2 = r * r
    cdef vec r4 = r2 * r2
    # Taylor's series in Estrin's order, because a step of SGD waits for the result.
    cdef vec low = (1.0 / 2 + r * (1.0 / 6)) + r2 * (1.0 / 24 + r * (1.0 / 120))
    cdef vec middle = (1.0 / 720 + r * (1.0 / 5040)) + r2 * (1.0 / 40320 + r * (1.0 / 362880))
    cdef vec high = (1.0 / 3628800 + r * (1.0 / 39916800)) + r2 * (1.0 / 479001600 + r * (1.0 / 6227020800.0))
    return times_power_of_two(1.0 + ((r + r2 * low) + (r4 * r2) * (middle + r4 * high)), k)


cdef inline vec log(vec x) noexcept nogil:
    """For positive normal x."""
    cdef uvec exponent = (as_words(x) + splat_word(0x3FF0000000000000ULL - 0x3FE6A09E667F3BCDULL)) >> 52
    cdef vec mantissa = as_doubles(as_words(x) - ((exponent - splat_word(1023)) << 52))
    cdef vec k = as_doubles(as_words(rounder()) + exponent) - (rounder() + 1023.0)
    cdef vec s = (mantissa - 1.0) / (mantissa + 1.0)
    cdef vec z = s * s
    cdef vec z2 = z * z
    cdef vec z4 = z2 * z2
    cdef vec low = (2.0 / 3 + z * (2.0 / 5)) + z2 * (2.0 / 7 + z * (2.0 / 9))
    cdef vec middle = (2.0 / 11 + z * (2.0 / 13)) + z2 * (2.0 / 15 + z * (2.0 / 17))
    cdef vec series = low + z4 * (middle + z4 * (2.0 / 19))
    return k * 0.6931471805599453 + (2.0 * s + s * z * series)


cdef inline vec log1p(vec x) noexcept nogil:
    """For x >= 0."""
    cdef vec total = 1.0 + x
    return log(total) + (x - (total - 1.0)) / total
