"""Losses made of users' functions: compiled ones a row at a time, and Python ones on a whole tile.

A function's exception, or a NaN where the margin is finite, goes to the call's context and ends the call.
"""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetContext, PyCapsule_GetName, PyCapsule_GetPointer
from libc.math cimport NAN, isfinite
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from ..runtime.arguments cimport doubles, new_array
from ..runtime.parallel cimport keep_exception, stopped
from .losses cimport LossKernel, LossRows, Order

cnp.import_array()

ctypedef double (*Plain)(double, double) noexcept nogil
ctypedef double (*WithData)(double, double, void*) noexcept nogil
# Numba's own convention, whose status tells of an exception. Its C wrapper would print that and return 0.
ctypedef int (*WithStatus)(double*, void**, double, double) noexcept nogil

cdef struct Compiled:
    Plain plain
    WithData with_data
    void* data
    WithStatus with_status


cdef inline double call(const Compiled* function, double margin, double target) noexcept nogil:
    cdef double result
    cdef void* exception
    if function.with_status:
        return NAN if function.with_status(&result, &exception, margin, target) else result
    return function.plain(margin, target) if function.plain else function.with_data(margin, target, function.data)


cdef Compiled compiled(object function) except *:
    cdef Compiled found = Compiled(NULL, NULL, NULL, NULL)
    cdef const char* signature
    if type(function) is int:
        found.with_status = <WithStatus><size_t>function
        return found
    signature = PyCapsule_GetName(function)
    if signature == b"double (double, double)":
        found.plain = <Plain>PyCapsule_GetPointer(function, signature)
    else:
        found.with_data = <WithData>PyCapsule_GetPointer(function, signature)
        found.data = PyCapsule_GetContext(function)
    return found


@cython.final
cdef class CalledLoss(LossKernel):
    """`functions` has an entry for each order, with `on_arrays`, `entry_point` and `explain_nan`.

    An entry point is None, the address of a Numba function, or the capsule of a `LowLevelCallable`.
    """

    cdef tuple functions
    cdef Compiled[3] compiled
    cdef bint[3] is_compiled

    def __init__(self, tuple functions):
        self.functions, self.classes, self.needs_gil = functions, 1, functions[1].entry_point is None
        for order, function in enumerate(functions):
            self.is_compiled[order] = function.entry_point is not None
            if self.is_compiled[order]:
                self.compiled[order] = compiled(function.entry_point)

    cdef void evaluate(self, Order order, LossRows* rows) noexcept nogil:
        cdef Compiled function = self.compiled[<int>order]
        cdef double margin, result
        cdef int64_t i
        # A function may be far slower than the passes assume. Looking at the clock would slow single rows down.
        if rows.context and (stopped(rows.context) if rows.count > 1 else rows.context.failure):
            return
        if not self.is_compiled[<int>order]:
            self.call_python(order, rows)
            return
        for i in range(rows.count):
            margin = rows.margins[i]
            result = call(&function, margin, rows.targets[i])
            if result != result and rows.context and isfinite(margin):
                self.explain_nan(order, rows, i)
            rows.margins[i] = result + (margin - margin)

    cdef void call_python(self, Order order, LossRows* rows) noexcept with gil:
        """The function gets copies, which it may keep or change."""
        cdef cnp.ndarray margins, targets, results
        cdef const double* found
        cdef int64_t i
        try:
            margins, targets = new_array(cnp.NPY_DOUBLE, rows.count), new_array(cnp.NPY_DOUBLE, rows.count)
            memcpy(doubles(margins), rows.margins, rows.count * sizeof(double))
            memcpy(doubles(targets), rows.targets, rows.count * sizeof(double))
            results = self.functions[order].on_arrays(margins, targets)
        except BaseException as exception:
            keep_exception(rows.context, exception)
            return
        found = doubles(results)
        for i in range(rows.count):
            if found[i] != found[i] and isfinite(rows.margins[i]):
                self.explain_nan(order, rows, i)
            rows.margins[i] = found[i] + (rows.margins[i] - rows.margins[i])

    cdef void explain_nan(self, Order order, LossRows* rows, int64_t i) noexcept with gil:
        row = rows.indices[i] if rows.indices else None if rows.first < 0 else rows.first + i
        try:
            if not rows.context.failure:
                self.functions[order].explain_nan(rows.margins[i], rows.targets[i], row)
        except BaseException as exception:
            keep_exception(rows.context, exception)
