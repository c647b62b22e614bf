from .tile cimport Kernels


cdef Kernels ROW_MAJOR
