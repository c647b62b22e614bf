cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from .history cimport History
from .schemes cimport Scheme, RandomAccessScheme


cdef class Cursor:
    cdef public Scheme scheme
    cdef public uint64_t batch_key  # `key`, except in a child process that draws a stream of its own
    cdef public bint renews         # whether a child process does
    cdef uint64_t given_key, given_salt
    cdef readonly uint64_t updates  # calls that changed the weights
    cdef History history
    cdef readonly int64_t position
    # Rows `_stock_start` onward of this scheme's sequence under this key.
    cdef cnp.ndarray _stock
    cdef Scheme _stock_scheme
    cdef uint64_t _stock_key
    cdef int64_t _stock_start

    cdef Scheme require_scheme(self)
    cdef uint64_t present_key(self) noexcept
    cdef object make(self, Scheme scheme, uint64_t key, int64_t first, int64_t count, bint many, object out)
    cdef cnp.ndarray from_stock(self, RandomAccessScheme scheme, uint64_t key, int64_t t)
