"""Loops on float64 arrays that NumPy would do with temporaries, with BLAS's threads, or slowly when small."""

cimport numpy as cnp
from libc.math cimport INFINITY, isfinite
from libc.stdint cimport int64_t

from ..runtime.arguments cimport doubles, new_array
from .tile_math cimport all_finite, weighted_sum

cnp.import_array()

cdef enum:
    BLOCK = 4096  # summing in blocks keeps the rounding of a long product small


cdef cnp.ndarray contiguous(object values, int64_t size=-1):
    """As contiguous float64, with `size` entries if that is given. It need not be finite."""
    cdef bint is_float64 = type(values) is cnp.ndarray and cnp.PyArray_TYPE(values) == cnp.NPY_DOUBLE
    if not (is_float64 and cnp.PyArray_ISCARRAY_RO(values)):
        values = cnp.PyArray_FROM_OTF(values, cnp.NPY_DOUBLE, cnp.NPY_ARRAY_CARRAY_RO)
    cdef cnp.ndarray array = values
    if size >= 0 and cnp.PyArray_SIZE(array) != size:
        raise ValueError(f"vectors of {size} and of {array.size} entries do not match")
    return array


def is_finite(values):
    """Whether a float, or every entry of an array, is finite."""
    if isinstance(values, float):
        return bool(isfinite(values))
    cdef cnp.ndarray array = contiguous(values)
    return all_finite(doubles(array), cnp.PyArray_SIZE(array))


cpdef double dot(a, b) except? -1:
    """The inner product of all entries. That of BLAS would round differently for each number of its threads."""
    cdef cnp.ndarray first = contiguous(a)
    cdef int64_t size = cnp.PyArray_SIZE(first), start
    cdef cnp.ndarray second = first if b is a else contiguous(b, size)
    cdef double total = 0
    for start from 0 <= start < size by BLOCK:
        total += weighted_sum(doubles(first) + start, doubles(second) + start, min(size - start, BLOCK))
    return total


def squared_norm(values):
    return dot(values, values)


def power_sums(values, double unit):
    """The unit, and the sums of the powers 1, 2 and 4 of values / unit. A unit of 0 takes the largest."""
    cdef cnp.ndarray array = contiguous(values)
    cdef const double* data = doubles(array)
    cdef int64_t size = cnp.PyArray_SIZE(array), i
    cdef double first = 0, second = 0, fourth = 0, value
    if not unit:
        for i in range(size):
            unit = max(unit, data[i])
    for i in range(size):
        value = data[i] / unit if unit else data[i]
        first += value
        second += value * value
        fourth += (value * value) * (value * value)
    return unit, first, second, fourth


def inverse_where_positive(probabilities, double times):
    """1 / (times * probabilities), and 0 for rows that are never drawn."""
    cdef cnp.ndarray array = contiguous(probabilities), result = new_array(cnp.NPY_DOUBLE, cnp.PyArray_SIZE(array))
    cdef const double* data = doubles(array)
    cdef double* inverse = doubles(result)
    cdef int64_t size = cnp.PyArray_SIZE(array), i
    cdef double factor = 1 / times
    with nogil:
        for i in range(size):
            inverse[i] = factor / data[i]
    if all_finite(inverse, size):
        return result
    for i in range(size):
        if data[i] == 0:
            inverse[i] = 0
        elif inverse[i] == INFINITY:
            raise ValueError(f"row {i} has the probability {data[i]}, whose inverse overflows float64")
    return result


def freeze_arrays(dict fields not None):
    """Make the arrays among the values read-only."""
    for value in fields.values():
        if type(value) is cnp.ndarray:
            cnp.PyArray_CLEARFLAGS(value, cnp.NPY_ARRAY_WRITEABLE)
