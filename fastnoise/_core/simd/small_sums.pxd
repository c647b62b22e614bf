cimport numpy as cnp
from libc.stdint cimport int64_t


cdef cnp.ndarray contiguous(object values, int64_t size=*)
