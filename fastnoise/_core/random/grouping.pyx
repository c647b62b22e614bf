"""A counting sort of rows by their group, which answers Ctrl-C where NumPy's sort would not."""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t

from ..runtime.arguments cimport as_indices, integers, new_array

import numpy as np

cnp.import_array()

cdef enum:
    BLOCK_ROWS = 1 << 16  # between looks at Ctrl-C; their converted codes stay in cache


def group_rows(codes, int64_t groups):
    """`members` and `bounds`: the rows with the code g are `members[bounds[g]:bounds[g + 1]]`, in ascending order."""
    cdef cnp.ndarray members = new_array(cnp.NPY_INT64, len(codes)), bounds = np.zeros(groups + 1, np.int64)
    for _, block in blocks(codes, groups):
        count(block, integers(bounds) + 1)
    np.cumsum(bounds, out=bounds)
    cdef cnp.ndarray cursors = bounds.copy()
    for first, block in blocks(codes, groups):
        place(block, first, integers(cursors), integers(members))
    return members, bounds


def blocks(codes, int64_t groups):
    for first in range(0, len(codes), BLOCK_ROWS):
        PyErr_CheckSignals()
        yield first, as_indices(codes[first:first + BLOCK_ROWS], groups, "codes")


cdef void count(cnp.ndarray block, int64_t* counts) noexcept:
    cdef const int64_t* codes = integers(block)
    cdef int64_t size = block.shape[0], i
    with nogil:
        for i in range(size):
            counts[codes[i]] += 1


cdef void place(cnp.ndarray block, int64_t first, int64_t* cursors, int64_t* members) noexcept:
    cdef const int64_t* codes = integers(block)
    cdef int64_t size = block.shape[0], i
    with nogil:
        for i in range(size):
            members[cursors[codes[i]]] = first + i
            cursors[codes[i]] += 1
