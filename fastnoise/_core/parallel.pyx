"""The one OpenMP loop, which also answers Ctrl-C and carries failures out of code that runs without the GIL."""

from cpython.exc cimport PyErr_CheckSignals
from cpython.ref cimport Py_DECREF, Py_INCREF
from cython.parallel cimport parallel, threadid
from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, nanosleep, timespec

from .resources import allowed_threads


cdef extern from * nogil:
    """
    #ifdef _OPENMP
    #include <omp.h>
    #define HAS_OPENMP 1
    #else
    #define omp_get_max_threads() 1
    #define HAS_OPENMP 0
    #endif
    #include <sys/mman.h>
    #ifndef MADV_HUGEPAGE
    #define MADV_HUGEPAGE MADV_NORMAL
    #endif
    """
    const int MADV_HUGEPAGE
    int madvise(void* memory, size_t size, int advice)
    const bint HAS_OPENMP
    int omp_get_max_threads()

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from * nogil:
    const int RELAXED "__ATOMIC_RELAXED"
    int64_t fetch_add "__atomic_fetch_add"(int64_t* counter, int64_t amount, int order)

cdef extern from "pythread.h" nogil:
    unsigned long PyThread_get_thread_ident()

# Waking sleeping threads takes tens of microseconds.
cdef double THREADED_NANOSECONDS = 40_000
cdef double POLL_SECONDS = 0.1
cdef double WATCHFUL_SECONDS = 0.02
cdef size_t HUGE_PAGE = 2 << 20

cdef struct Loop:
    Team* team
    Task task
    void* job
    int64_t count, claimed, finished

OPENMP = HAS_OPENMP


cpdef int thread_count() except -1:
    """The number of threads that a long call would use now."""
    return allowed_threads(omp_get_max_threads()) if HAS_OPENMP else 1


cdef int assemble(Team* team, double nanoseconds) except -1:
    """Set up the team for a call that would take about this long on one thread."""
    team[0] = solo()
    if nanoseconds >= THREADED_NANOSECONDS:
        team.threads = thread_count()
        team.caller = PyThread_get_thread_ident()
        team.next_poll = seconds() + POLL_SECONDS
    return 0


cdef double seconds() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + 1e-9 * now.tv_nsec


cdef void run_signal_handlers(Team* team) noexcept with gil:
    try:
        PyErr_CheckSignals()
    except BaseException as exception:
        Py_INCREF(exception)
        team.exception = <PyObject*>exception
        team.failure = INTERRUPTED


cdef bint stopped(Team* team) noexcept nogil:
    """Whether to give up. Long loops ask every few milliseconds."""
    if team.caller and not team.failure and team.caller == PyThread_get_thread_ident():
        if seconds() >= team.next_poll:
            run_signal_handlers(team)
            team.next_poll = seconds() + POLL_SECONDS
    return team.failure != NO_FAILURE


cdef void take_tasks(Loop* loop) noexcept nogil:
    cdef int64_t index, finished = 0
    while not stopped(loop.team):
        index = fetch_add(&loop.claimed, 1, RELAXED)
        if index >= loop.count:
            break
        loop.task(loop.job, index)
        finished += 1
    fetch_add(&loop.finished, finished, RELAXED)


cdef void watch_signals(Loop* loop) noexcept nogil:
    """Wait for the other threads' last tasks here, since at OpenMP's barrier nobody would answer Ctrl-C."""
    cdef timespec nap = timespec(0, 200_000)
    cdef double drowsy = seconds() + WATCHFUL_SECONDS
    while fetch_add(&loop.finished, 0, RELAXED) < loop.count and not stopped(loop.team):
        if seconds() < drowsy:
            sched_yield()
        else:
            nanosleep(&nap, NULL)


cdef void for_each(Team* team, int64_t count, Task task, void* job) noexcept nogil:
    """Run `count` tasks in any order."""
    cdef int64_t index
    cdef int threads = min(team.threads, count)
    if threads <= 1 or team.busy:
        for index in range(count):
            if stopped(team):
                return
            task(job, index)
        return
    cdef Loop loop = Loop(team, task, job, count, 0, 0)
    team.busy = True
    with parallel(num_threads=threads):
        take_tasks(&loop)
        if threadid() == 0:
            watch_signals(&loop)
    team.busy = False


cdef void* allocate(Team* team, size_t size) noexcept nogil:
    """Memory aligned to a cache line, for `release`; or NULL, with the failure recorded.

    Aligning by hand is several times faster than posix_memalign, which small calls would notice.
    """
    cdef size_t alignment = HUGE_PAGE if size >= HUGE_PAGE else 64
    cdef void* block = malloc(size + alignment)
    if not block:
        team.failure = OUT_OF_MEMORY
        return NULL
    cdef void** memory = <void**>((<size_t>block + alignment) & ~(alignment - 1))
    # Large working space is hit at random, where small pages would miss the TLB every time.
    if size >= HUGE_PAGE:
        madvise(memory, size, MADV_HUGEPAGE)
    (memory - 1)[0] = block
    return memory


cdef void release(void* memory) noexcept nogil:
    if memory:
        free((<void**>memory - 1)[0])


cdef int raise_failure(Team* team) except -1:
    if team.exception:
        exception = <object>team.exception
        team.exception = NULL
        Py_DECREF(exception)
        raise exception
    if team.failure == OUT_OF_MEMORY:
        raise MemoryError("there is not enough memory for fastnoise's working space")
    if team.failure == BROKEN_MATRIX:
        raise ValueError("an index of the CSR matrix is out of range: it was changed while in use")
    return 0
