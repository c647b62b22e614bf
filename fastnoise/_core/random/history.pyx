"""What a weighted sampler drew under its earlier weights, so that a batch keeps the corrections of its draw.

A drawn array has its `Period` as its base, which costs a draw next to nothing and serves for as long as the array
lives. A copy has no such mark, so it is recognised by its rows, among the batches of recent periods.

    record   a draw is noted in the open period, mostly as a stretch of the sequence, without its rows
    close    before an update, the period makes those rows again and keeps their weights
    amend    `correction` asks the marked period, else searches all for whole batches, else refuses what is in doubt
"""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcmp, memcpy

from ..runtime.arguments cimport doubles, integers, new_array
from .schemes cimport Weighted, weighted_correction

import numpy as np

cnp.import_array()

cdef enum:
    PAST_PERIODS = 128   # how far back copies are recognised, as the manual promises
    PAST_ROWS = 1 << 20  # and over how many rows, which take 16 MiB
    MOST_SPANS = 4096    # bounds the memory of a caller who jumps about and never updates
    FEW_ROWS = 1 << 14   # so many rows are quicker to copy than to draw again

cdef uint64_t histories_made = 0

cdef str REMEDY = (
    "Pass the array that draw returned, or a slice of it, or take the corrections before updating. "
    "For the present weights, ask a copy.copy of the sampler"
)


cdef inline int64_t most_listed(Weighted scheme) noexcept:
    """Beyond this many rows, copying the weights costs about as much as drawing did."""
    return max(<int64_t>PAST_ROWS, scheme.n // 8)


cdef Period mark_of(object indices):
    """The period that an array, or the array that it is a view of, was drawn in."""
    while cnp.PyArray_Check(indices) and cnp.PyArray_BASE(<cnp.ndarray>indices):
        indices = <object>cnp.PyArray_BASE(<cnp.ndarray>indices)
    return indices if type(indices) is Period else None


cdef bint is_every_row(const int64_t* rows, int64_t count, int64_t n) noexcept:
    cdef int64_t i
    if count != n:
        return False
    for i in range(count):
        if rows[i] != i:
            return False
    return True


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Period:
    """The batches drawn between two changes of the weights."""

    def __dealloc__(self):
        PyMem_Free(self.rows)

    cdef inline int reserve(self, int64_t count) except -1:
        if count <= self.room:
            return 0
        count = max(count, 2 * self.room)
        cdef void* grown = PyMem_Realloc(self.rows, 2 * count * sizeof(int64_t))
        if not grown:
            raise MemoryError
        self.rows, self.room = <int64_t*>grown, count
        return 0

    cdef inline int add(self, uint64_t key, int64_t start, const int64_t* rows, int64_t count) except -1:
        """Note a draw. Only the first is copied: the others can be made again if the weights ever change."""
        if not self.drawn and count <= FEW_ROWS:
            self.reserve(count)
            memcpy(self.rows, rows, count * sizeof(int64_t))
            self.count = count
        else:
            if key != self.key or start != self.stop:
                if self.spans is None:
                    self.spans = []
                self.spans.append((self.key, self.start, self.stop))
                if len(self.spans) > MOST_SPANS:
                    self.unlisted -= sum([span[2] - span[1] for span in self.spans[:MOST_SPANS // 2]])
                    self.spans, self.partial = self.spans[MOST_SPANS // 2:], True
                self.key, self.start = key, start
            self.stop = start + count
            self.unlisted += count
        self.drawn += count
        return 0

    cdef int list_rows(self, Weighted scheme) except -1:
        """Make the rows that were only noted; if they are too many, the latest."""
        cdef int64_t most, skip = 0, start, stop, skipped
        cdef uint64_t key
        if not self.unlisted:
            return 0
        most = max(most_listed(scheme) // self.size, 1) * self.size
        if self.count + self.unlisted > most:
            skip, self.count, self.partial = max(self.unlisted - most, 0), 0, True
        self.reserve(self.count + self.unlisted - skip)
        for key, start, stop in [*(self.spans or ()), (self.key, self.start, self.stop)]:
            skipped = min(skip, stop - start)
            scheme.fill_span(key, start + skipped, stop - start - skipped, self.rows + self.count)
            self.count += stop - start - skipped
            skip -= skipped
        self.spans, self.start, self.unlisted = None, self.stop, 0
        return 0

    cdef int close(self, Weighted scheme) except -1:
        """Keep the weights of the rows drawn or, where that is cheaper, all of them."""
        if self.partial or self.drawn > min(max(scheme.n, <int64_t>FEW_ROWS), most_listed(scheme)):
            self.scheme = scheme.shared()
            return 0
        self.list_rows(scheme)
        cdef const int64_t* rows = self.rows
        cdef const double* weights = scheme.tree.sums[0]
        cdef double* kept = <double*>(self.rows + self.room)
        cdef int64_t i
        for i in range(self.count):
            kept[i] = weights[rows[i]]
        self.scale, self.total, self.draws = scheme.tree.scale, scheme.tree.total, <double>scheme.n * self.size
        return 0

    cdef int64_t find(self, const int64_t* rows, int64_t count) noexcept:
        """Where a batch starts that these rows are listed from, or -1. Batches are mostly asked for in order."""
        cdef int64_t at = self.hint, _
        for _ in range(self.count // self.size):
            if at >= self.count:
                at = 0
            if self.rows[at] == rows[0] and at + count <= self.count:
                if not memcmp(self.rows + at, rows, count * sizeof(int64_t)):
                    self.hint = at + count // self.size * self.size
                    return at
            at += self.size
        return -1

    cdef void copy_corrections(self, int64_t at, int64_t count, double* out) noexcept:
        cdef const double* weights = <double*>(self.rows + self.room) + at
        cdef int64_t i
        if self.scheme is not None:
            self.scheme.correct(self.rows + at, count, self.size, out)
            return
        for i in range(count):
            out[i] = weighted_correction(weights[i], self.scale, self.total, self.draws)

    cdef bint look_up(self, cnp.ndarray rows, double* out) except -1:
        """Write the corrections of rows in any order, if all of them are listed."""
        cdef int64_t total = cnp.PyArray_SIZE(rows), first = integers(rows)[0], i = 0
        while i < self.count and self.rows[i] != first:
            i += 1
        if i == self.count:
            return False
        cdef cnp.ndarray listed = new_array(cnp.NPY_INT64, self.count)
        memcpy(integers(listed), self.rows, self.count * sizeof(int64_t))
        order = listed.argsort()
        cdef cnp.ndarray places = order.take(listed.searchsorted(rows.ravel(), sorter=order), mode="clip")
        if not np.array_equal(listed[places], rows.ravel()):
            return False
        places = places.astype(np.int64)
        for i in range(total):
            self.copy_corrections(integers(places)[i], 1, out + i)
        return True

    cdef bint correct(self, cnp.ndarray rows, double* out) except -1:
        """Write the corrections of rows that are marked as this closed period's, unless they were changed since."""
        cdef int64_t total = cnp.PyArray_SIZE(rows), at
        if self.scheme is not None:
            self.scheme.correct(integers(rows), total, self.size, out)
            return True
        at = self.find(integers(rows), total)
        if at < 0:
            return self.look_up(rows, out)
        self.copy_corrections(at, total, out)
        return True


@cython.final
@cython.no_gc
cdef class History:
    """One sampler's periods. `now` is open, and was drawn from `scheme`."""

    def __cinit__(self):
        global histories_made
        histories_made += 1
        self.serial, self.past = histories_made, []

    cdef int record(self, Weighted scheme, uint64_t key, int64_t first, cnp.ndarray rows, bint is_new) except -1:
        """Note that `rows` hold the batches from `first`. Only a new array can be marked."""
        cdef Period earlier
        if not cnp.PyArray_SIZE(rows):
            return 0
        if self.scheme is not scheme:
            self.close()
        if self.now is None:
            self.now, self.scheme = Period.__new__(Period), scheme
            self.now.owner, self.now.size = self.serial, scheme.capacity
        self.now.add(key, first * scheme.capacity, integers(rows), cnp.PyArray_SIZE(rows))
        if is_new:
            cnp.set_array_base(rows, self.now)
            return 0
        earlier = mark_of(rows)
        if earlier is not None and earlier is not self.now:
            earlier.overwritten = True
        self.last_out, self.last_out_period = <void*>rows, self.now
        return 0

    cdef int close(self) except -1:
        """End the period, before its weights change."""
        cdef Period period = self.now
        if period is None:
            return 0
        period.close(self.scheme)
        self.past_rows += period.drawn
        self.now = self.scheme = None
        self.past.append(period)
        while len(self.past) > PAST_PERIODS or (self.past_rows > PAST_ROWS and len(self.past) > 1):
            period = self.past.pop(0)
            self.past_rows -= period.drawn
            self.forgot |= period.asked < period.drawn
        return 0

    cdef Period period_of(self, object indices, cnp.ndarray rows):
        """The period that the object itself points to, if any."""
        cdef Period period = mark_of(indices)
        if period is not None and period.owner == self.serial and not period.overwritten:
            return period
        if <void*>indices != self.last_out:
            return None
        # Another object may have that address by now.
        period = self.last_out_period
        period.list_rows(self.scheme if period is self.now else period.scheme)
        return period if period.find(integers(rows), cnp.PyArray_SIZE(rows)) >= 0 else None

    cdef int amend(self, Weighted scheme, object indices, cnp.ndarray rows, cnp.ndarray factors) except -1:
        """Turn `factors`, which follow the present weights, into those of the moment when `rows` were drawn."""
        cdef int64_t total = cnp.PyArray_SIZE(rows), size = scheme.capacity
        if not total:
            return 0
        if self.scheme is not scheme:
            self.close()
        cdef Period now = self.now, period = self.period_of(indices, rows) if self.past else now
        if now is not None and period is now:
            now.asked += max(total, size)
            return 0
        if period is not None and period.correct(rows, doubles(factors)):
            period.asked += total
            return 0
        if not self.past or (total != size and is_every_row(integers(rows), total, scheme.n)):
            return 0
        cdef list periods = [*self.past] if now is None else [*self.past, now]
        for period in periods:
            period.list_rows(scheme if period is now else period.scheme)
        cdef cnp.ndarray found = cnp.PyArray_NewCopy(factors, cnp.NPY_CORDER)
        if total % size == 0 and self.match_batches(periods, integers(rows), total, size, doubles(found)):
            memcpy(doubles(factors), doubles(found), total * sizeof(double))
            return 0
        self.refuse_parts(periods, rows, factors)
        if now is not None and total < size:
            now.asked += size
        return 0

    cdef bint match_batches(
        self, list periods, const int64_t* rows, int64_t total, int64_t size, double* out
    ) except -1:
        """Match whole batches as one draw or, failing that, one by one."""
        if self.match(periods, rows, total, out):
            return True
        cdef int64_t at = 0
        while total > size and at < total and self.match(periods, rows + at, size, out + at):
            at += size
        return at == total

    cdef bint match(self, list periods, const int64_t* rows, int64_t count, double* out) except -1:
        """Write the corrections of the latest draw of these batches. One that still awaits its own goes first."""
        cdef cnp.ndarray present = new_array(cnp.NPY_DOUBLE, count), other = new_array(cnp.NPY_DOUBLE, count)
        cdef Period period, chosen = None
        cdef int64_t at
        memcpy(doubles(present), out, count * sizeof(double))
        for period in reversed(periods):
            at = period.find(rows, count) if chosen is None or period.asked < period.drawn else -1
            if at < 0:
                continue
            if period is self.now:
                memcpy(doubles(other), doubles(present), count * sizeof(double))
            else:
                period.copy_corrections(at, count, doubles(other))
            if chosen is None or chosen.asked >= chosen.drawn:
                chosen = period
                memcpy(out, doubles(other), count * sizeof(double))
            elif memcmp(out, doubles(other), count * sizeof(double)):
                raise ValueError(f"indices is a copy of a batch that was drawn twice, with other weights. {REMEDY}")
        if chosen is not None:
            chosen.asked += count
        return chosen is not None

    cdef int refuse_parts(self, list periods, cnp.ndarray rows, cnp.ndarray factors) except -1:
        """Rows that match no batch get the present weights, unless they may be what is left of an earlier batch."""
        cdef int64_t total = cnp.PyArray_SIZE(rows)
        cdef cnp.ndarray earlier = cnp.PyArray_NewCopy(factors, cnp.NPY_CORDER)
        cdef Period period, latest = self.past[len(self.past) - 1]
        cdef bint awaits, forgot = self.forgot
        for period in periods:
            awaits = period.asked < period.drawn
            if period is self.now or not (awaits or (period is latest and total > 1)):
                continue
            forgot |= awaits and period.partial
            if total <= (period.count if awaits else period.size) and period.look_up(rows, doubles(earlier)):
                if not np.array_equal(earlier, factors):
                    raise ValueError(f"indices may be part of a batch drawn before the weights changed. {REMEDY}")
        if forgot and rows.shape[rows.ndim - 1] == latest.size:
            raise ValueError(f"indices may be a copy of a batch that was drawn too long ago to recognise. {REMEDY}")
        return 0
