from cpython.ref cimport PyObject
from libc.stdint cimport int64_t


cdef enum Failure:
    NO_FAILURE
    INTERRUPTED
    OUT_OF_MEMORY
    BROKEN_MATRIX

# The threads of one call, and how that call has gone so far.
cdef struct Team:
    int threads
    bint adapts          # whether to take fewer threads on a busy machine
    bint busy            # inside for_each, so that a nested loop runs in place
    Failure failure
    unsigned long caller  # the thread that looks for signals; 0 if none does
    double next_poll
    PyObject* exception  # what a signal handler raised

ctypedef void (*Task)(void* job, int64_t index) noexcept nogil


cdef inline Team solo() noexcept nogil:
    """A team of the calling thread, which never touches Python."""
    return Team(1, False, False, NO_FAILURE, 0, 0, NULL)


cdef int assemble(Team* team, double nanoseconds) except -1
cdef bint stopped(Team* team) noexcept nogil
cdef void for_each(Team* team, int64_t count, Task task, void* job) noexcept nogil
cdef void* allocate(Team* team, size_t size) noexcept nogil
cdef void release(void* memory) noexcept nogil
cdef int raise_failure(Team* team) except -1
