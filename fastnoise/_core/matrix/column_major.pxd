from .tile cimport Kernels


cdef Kernels COLUMN_MAJOR
