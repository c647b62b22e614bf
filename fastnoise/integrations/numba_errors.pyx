"""Carries an error out of Numba's `prange`, which drops those of its worker threads with the rest of their loops."""

from cpython.exc cimport PyErr_Occurred
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t


cdef extern from "Python.h" nogil:
    void* PyGILState_GetThisThreadState()

# Each error that a jitted function can raise, as (type, message).
ERRORS = []
# From the address of a handle to the number of the error that was dropped while it was in use.
cdef dict dropped = {}


cdef api void note_error(PyObject* handle, int64_t error) noexcept nogil:
    # On a thread that Python knows, the error reaches the caller by itself.
    if not PyGILState_GetThisThreadState():
        with gil:
            dropped[<size_t>handle] = error


cdef api int raise_dropped(PyObject* handle) except -1:
    """Called as the jitted function that was given `handle` returns to Python."""
    if not dropped:
        return 0
    if PyErr_Occurred():
        return forget(handle)
    error = dropped.pop(<size_t>handle, None)
    if error is None:
        return 0
    kind, message = ERRORS[error]
    raise kind(message)


cdef int forget(PyObject* handle) noexcept:
    dropped.pop(<size_t>handle, None)
    return 0
