"""Carries an error out of Numba's `prange`, which drops those of its worker threads with the rest of their loops."""

from cpython.exc cimport PyErr_Occurred
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t


cdef extern from "Python.h" nogil:
    void* PyGILState_GetThisThreadState()

# Each error that a jitted function can raise, as (type, message).
ERRORS = []
# By a handle's address: the count of all dropped errors at its latest one, and that one's number.
cdef dict dropped = {}
cdef int64_t dropped_count = 0


cdef api void note_error(PyObject* handle, int64_t error) noexcept nogil:
    global dropped_count
    # On a thread that Python knows, the error reaches the caller by itself.
    if not PyGILState_GetThisThreadState():
        with gil:
            dropped_count += 1
            dropped[<size_t>handle] = dropped_count, error


cdef api int64_t count_dropped() noexcept:
    return dropped_count


cdef api int raise_dropped(PyObject* handle, int64_t count_before) except -1:
    """Called as a jitted function returns. Nothing says whose error it was, so all who shared the handle raise."""
    if dropped_count == count_before or PyErr_Occurred():
        return 0
    count, error = dropped.get(<size_t>handle, (0, 0))
    if count > count_before:
        kind, message = ERRORS[error]
        raise kind(message)
    return 0
