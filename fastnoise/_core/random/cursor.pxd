cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from .batch_cache cimport BatchCache
from .history cimport History
from .schemes cimport Scheme


cdef class Cursor:
    cdef public Scheme scheme
    cdef readonly object batch_size
    cdef readonly int64_t position
    cdef public object spawned      # the children made so far
    cdef public bint is_seeded      # whether another process can have the same key, from the caller or a state
    cdef public uint64_t batch_key  # `key`, except in a child process that draws a stream of its own
    cdef public bint renews         # whether a child process does
    cdef uint64_t given_key, given_salt
    cdef readonly uint64_t updates  # calls that changed the weights
    cdef History history
    cdef BatchCache* cache          # of this scheme's batches under this key
    cdef Scheme cached_scheme
    cdef uint64_t cached_key

    cdef Scheme checked_scheme(self)
    cdef uint64_t present_key(self) noexcept
    cdef void set_key(self, uint64_t key) noexcept
    cdef object make(self, Scheme scheme, uint64_t key, int64_t first, int64_t count, bint many, object out)
    cdef cnp.ndarray from_cache(self, Scheme scheme, uint64_t key, int64_t t)
    cdef object gather(self, object batch, int64_t first, int64_t count, bint many, object out)
    cdef object advance(self, object batch, object k, object out)
