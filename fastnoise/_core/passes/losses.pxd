from libc.stdint cimport int64_t


cdef enum Order:
    VALUE = 0
    SLOPE = 1
    CURVATURE = 2


cdef class Loss:
    cdef int kind
    cdef readonly str name
    cdef readonly double parameter
    cdef readonly int64_t classes

    cdef void evaluate(
        self, Order order, const double* targets, double* margins, int64_t stride, int64_t count
    ) noexcept nogil
    cdef double slope(self, double margin, double target) noexcept nogil
