"""Reductions of float64 arrays that NumPy would do with temporaries, with BLAS's threads, or slowly when small."""

cimport numpy as cnp
from libc.math cimport isfinite
from libc.stdint cimport int64_t
from libc.string cimport memset

from .arguments cimport doubles, new_array
from .tile_math cimport add_with_squares, all_finite, weighted_sum

cnp.import_array()

cdef enum:
    BLOCK = 4096


cdef inline cnp.ndarray contiguous(values):
    return cnp.PyArray_FROM_OTF(values, cnp.NPY_DOUBLE, cnp.NPY_ARRAY_CARRAY_RO)


def is_finite(values):
    """Whether a float, or every entry of an array, is finite."""
    if isinstance(values, float):
        return bool(isfinite(values))
    cdef cnp.ndarray array = contiguous(values)
    return all_finite(doubles(array), cnp.PyArray_SIZE(array))


def squared_norm(values):
    """The sum of the squares of all entries."""
    cdef cnp.ndarray array = contiguous(values)
    cdef const double* data = doubles(array)
    cdef int64_t size = cnp.PyArray_SIZE(array), start
    cdef double total = 0
    for start from 0 <= start < size by BLOCK:
        total += weighted_sum(data + start, data + start, min(size - start, BLOCK))
    return total


def sums_and_squares(matrix):
    """A matrix's column sums, the column sums of its squares, and the row sums of its squares."""
    cdef cnp.ndarray array = contiguous(matrix)
    cdef int64_t height = array.shape[0], width = array.shape[1], i
    cdef cnp.ndarray columns = new_array(cnp.NPY_DOUBLE, 2, width), rows = new_array(cnp.NPY_DOUBLE, height)
    cdef const double* data = doubles(array)
    cdef double* sums = <double*>memset(doubles(columns), 0, 2 * width * sizeof(double))
    cdef double* row_squares = doubles(rows)
    with nogil:
        for i from 0 <= i < height by 16:
            add_with_squares(data + i * width, min(height - i, 16), width, sums, sums + width, row_squares + i)
    return columns[0], columns[1], rows
