"""What a weighted sampler drew under its earlier weights, so that a batch keeps the corrections of its draw.

A drawn array has its `Period` as its base, which costs a draw next to nothing and serves for as long as the array
lives. A copy has no such mark, so it gets the present corrections, or is refused if it may be of an earlier batch.

    record   the open period lists the rows of a draw
    close    before an update, the period keeps the corrections of those rows or, if they were too many, all weights
    amend    `correction` asks the period that its argument points to
"""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcmp, memcpy

from ..runtime.arguments cimport doubles, integers, new_array
from .schemes cimport Weighted

import numpy as np

cnp.import_array()

cdef enum:
    PAST_PERIODS = 128   # how far back copies are recognised
    PAST_ROWS = 1 << 20  # and over how many rows, which take 16 MiB
    # A period lists up to so many rows, or up to this share of all; then drawing has cost as much as copying weights.
    LISTED_ROWS = 1 << 17
    LISTED_SHARE = 8

cdef uint64_t histories_made = 0

cdef str STALE = (
    "indices may be a copy of rows drawn before the weights changed. Pass the array that draw returned, or a slice of "
    "it, or take the corrections before updating. For the present weights, ask a copy.copy of the sampler"
)


cdef Period mark_of(object indices):
    """The period that an array, or the array that it is a view of, was drawn in."""
    while cnp.PyArray_Check(indices) and cnp.PyArray_BASE(<cnp.ndarray>indices):
        indices = <object>cnp.PyArray_BASE(<cnp.ndarray>indices)
    return indices if type(indices) is Period else None


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Period:
    """The batches drawn between two changes of the weights."""

    def __dealloc__(self):
        PyMem_Free(self.rows)

    cdef inline int add(self, const int64_t* rows, int64_t count, int64_t most) except -1:
        cdef int64_t drawn = self.drawn + count
        cdef void* grown
        if drawn <= most:
            if drawn > self.room:
                grown = PyMem_Realloc(self.rows, 2 * (drawn + self.room) * sizeof(int64_t))
                if not grown:
                    raise MemoryError
                self.rows, self.room = <int64_t*>grown, drawn + self.room
            memcpy(self.rows + self.drawn, rows, count * sizeof(int64_t))
        elif self.rows:
            PyMem_Free(self.rows)
            self.rows = NULL
        self.drawn = drawn
        return 0

    cdef bint holds_in_order(self, const int64_t* rows, int64_t count) noexcept:
        """Whether these rows were drawn one after the other. Batches are mostly asked for in order."""
        cdef int64_t starts = self.drawn - count + 1 if self.rows else 0, i
        for i in range(self.asked, self.asked + starts):
            if not memcmp(self.rows + i % starts, rows, count * sizeof(int64_t)):
                return True
        return False

    cdef bint correct(self, const int64_t* rows, int64_t count, double* out) except -1:
        """Write the corrections that these rows had in this closed period, if it knows them all."""
        cdef const double* kept = <double*>(self.rows + self.room) if self.rows else NULL
        cdef int64_t i
        if not kept:
            self.scheme.correct(rows, count, self.scheme.capacity, out)
            return True
        if self.by_row is None:
            self.by_row = {self.rows[i]: kept[i] for i in range(self.drawn)}
        for i in range(count):
            if rows[i] not in self.by_row:
                return False
        for i in range(count):
            out[i] = self.by_row[rows[i]]
        return True


@cython.final
@cython.no_gc
cdef class History:
    """One sampler's periods. `now` is open, and was drawn from `scheme`."""

    def __cinit__(self):
        global histories_made
        histories_made += 1
        self.serial, self.past = histories_made, []

    cdef int record(self, Weighted scheme, cnp.ndarray rows, int64_t count, bint is_new) except -1:
        """Note that these `count` rows were drawn. Only a new array can be marked."""
        cdef Period earlier
        if not count:
            return 0
        if self.scheme is not scheme:
            self.close()
        if self.now is None:
            self.now, self.scheme = Period.__new__(Period), scheme
            self.now.owner = self.serial
        self.now.add(integers(rows), count, max(<int64_t>LISTED_ROWS, scheme.n // LISTED_SHARE))
        if is_new:
            cnp.set_array_base(rows, self.now)
            return 0
        earlier = mark_of(rows)
        if earlier is not None and earlier is not self.now:
            earlier.overwritten = True
        return 0

    cdef int close(self) except -1:
        """End the period, before its weights change."""
        cdef Period period = self.now
        if period is None:
            return 0
        if period.rows:
            self.scheme.correct(period.rows, period.drawn, self.scheme.capacity, <double*>(period.rows + period.room))
            self.past.append(period)
            self.past_rows += period.drawn
        else:
            period.scheme = self.scheme.shared()
            self.forgot |= period.asked < period.drawn
        self.now = self.scheme = None
        while len(self.past) > PAST_PERIODS or (self.past_rows > PAST_ROWS and len(self.past) > 1):
            period = self.past.pop(0)
            self.past_rows -= period.drawn
            self.forgot |= period.asked < period.drawn
        return 0

    cdef int amend(self, Weighted scheme, object indices, cnp.ndarray rows, cnp.ndarray factors) except -1:
        """Turn `factors`, which follow the present weights, into those of the moment when `rows` were drawn."""
        cdef int64_t total = cnp.PyArray_SIZE(rows), size = scheme.capacity, start
        if self.scheme is not scheme:
            self.close()
        cdef Period period = mark_of(indices)
        if period is not None and period.owner == self.serial and not period.overwritten:
            if period is self.now or period.correct(integers(rows), total, doubles(factors)):
                period.asked += total
                return 0
        if not total or (total == scheme.n != size and np.array_equal(rows, np.arange(total))):
            return 0
        if not self.is_fresh(integers(rows), total):
            # Batches of several periods may have been joined.
            for start from 0 <= start <= max(total - size, 0) by size:
                self.refuse_stale(integers(rows) + start, min(total, size), doubles(factors) + start)
            if self.forgot and rows.shape[rows.ndim - 1] == size and (self.now is None or self.now.rows):
                raise ValueError(STALE)
        if self.now is not None:
            self.now.asked += total
        return 0

    cdef bint is_fresh(self, const int64_t* rows, int64_t count) noexcept:
        return self.now is not None and self.now.holds_in_order(rows, count)

    cdef int refuse_stale(self, const int64_t* rows, int64_t count, const double* present) except -1:
        """Unmarked rows may come from the last period, or from one that still awaits its corrections."""
        cdef cnp.ndarray earlier = new_array(cnp.NPY_DOUBLE, count)
        cdef Period period
        for period in self.past:
            if period.asked < period.drawn or (period is self.past[len(self.past) - 1] and count > 1):
                if period.correct(rows, count, doubles(earlier)) and not self.is_fresh(rows, count):
                    if memcmp(doubles(earlier), present, count * sizeof(double)):
                        raise ValueError(STALE)
        return 0
