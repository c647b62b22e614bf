from .tile cimport Kernels


cdef Kernels SPARSE
