from libc.stdint cimport int64_t, uint64_t

from .schemes cimport Scheme


cdef class Cursor:
    cdef public Scheme _scheme
    cdef public uint64_t _key
    cdef readonly int64_t position

    cdef Scheme scheme(self)
    cdef object make(self, Scheme scheme, int64_t first, int64_t count, bint many, object out)
