cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from .schemes cimport Scheme, Sequence


cdef class Cursor:
    cdef public Scheme _scheme
    cdef public uint64_t _key
    cdef readonly int64_t position
    # Rows `_stock_start` onward of this scheme's sequence under this key.
    cdef cnp.ndarray _stock
    cdef Scheme _stock_scheme
    cdef uint64_t _stock_key
    cdef int64_t _stock_start

    cdef Scheme scheme(self)
    cdef object make(self, Scheme scheme, int64_t first, int64_t count, bint many, object out)
    cdef cnp.ndarray from_stock(self, Sequence scheme, int64_t t)
