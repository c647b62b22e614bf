"""Minimises a convex quadratic plus the sum of limits[j] |x[j]|, for x between `low` and `high`.

A Newton step under l1 is such a problem, and so is the dual of a hinge risk. A coordinate's corners are its bounds,
and 0 if it has a limit. One that ends on a corner has exactly that value. All of this runs on one thread.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint64_t

from ..runtime.arguments cimport doubles, integers
from ..passes.model cimport Model, Worker, close
from ..runtime.parallel cimport ParallelContext, assemble, raise_failure, stopped
from ..simd.vectors cimport MAX_LANES, multiply_high, prefetch

import numpy as np

cnp.import_array()

cdef enum:
    POLL_ROWS = 256
    POLL_WIDTH = 1 << 14
    LEAD = 8

# One cache line.
cdef struct Coordinate:
    double x, limit, low, high
    double curvature
    double slack   # a violation up to this counts as none
    double linear, link  # see RowDescent


cdef inline double rising(const Coordinate* c, double slope) noexcept nogil:
    """The whole slope just above x, given the quadratic's."""
    return INFINITY if c.x >= c.high else slope + (c.limit if c.x >= 0 else -c.limit)


cdef inline double falling(const Coordinate* c, double slope) noexcept nogil:
    """The same just below x."""
    return -INFINITY if c.x <= c.low else slope + (c.limit if c.x > 0 else -c.limit)


cdef inline double settle(Coordinate* c, double slope) noexcept nogil:
    """Move x to where it is best if the others stay, and return the change. It needs some curvature."""
    cdef double start = c.x
    cdef double above = start - (slope + c.limit) / c.curvature, below = start - (slope - c.limit) / c.curvature
    c.x = min(max(above if above > 0 else below if below < 0 else 0, c.low), c.high)
    return c.x - start


@cython.final
cdef class RowDescent:
    """Coordinate descent for a quadratic that is known by a matrix A with a row for each coordinate, in any layout.

    The slope of coordinate j is `linear[j] + ridge * x[j] + A[j] . image + links[j] * offset`. A change in x[j] adds
    so many times A[j] to the image, and `coupling * links[j]` to the offset. `curvatures` must agree with that.
    Each argument from `limits` to `links` has a number for each coordinate, or one for all.
    """

    cdef cnp.ndarray table
    cdef Coordinate* each
    cdef int64_t size
    cdef ParallelContext context
    cdef Model model
    cdef readonly cnp.ndarray image
    cdef public double offset
    cdef double ridge, coupling
    cdef uint64_t state

    def __init__(self, Model model not None, x, limits, low, high, curvatures, slack, linear, links,
                 double ridge, double coupling):
        if len(x) != model.rows.n:
            raise ValueError(f"a descent needs {model.rows.n} coordinates, not {len(x)}")
        self.size, self.table = len(x), np.zeros((len(x), sizeof(Coordinate) // sizeof(double)))
        self.each = <Coordinate*>doubles(self.table)
        for place, values in enumerate((x, limits, low, high, curvatures, slack, linear, links)):
            self.table[:, place] = values
        self.model, self.ridge, self.coupling = model, ridge, coupling
        self.image = np.zeros(model.rows.n_features + MAX_LANES)[:model.rows.n_features]

    @property
    def x(self):
        """The current point, as a view."""
        return self.table[:, 0]

    cdef void shuffle(self, int64_t* order, int64_t count) noexcept nogil:
        """In a fixed order, correlated rows would take many times the sweeps. Knuth's generator is random enough."""
        cdef int64_t i, j
        for i in range(1, count):
            self.state = self.state * 6364136223846793005ULL + 1442695040888963407ULL
            j = multiply_high(self.state, i + 1)
            order[i], order[j] = order[j], order[i]

    cdef double sweep(self, Worker* worker, int64_t* order, int64_t* count, double far) noexcept nogil:
        """Returns the worst violation, in slacks. A coordinate that is held on a corner by more than `far` leaves."""
        cdef double* image = <double*>cnp.PyArray_DATA(self.image)
        cdef int64_t position = 0, kept = 0, row
        cdef double worst = 0, slope, size, change
        cdef Coordinate* c
        while position < count[0] and self.model.load(worker, 0, order + position, count[0] - position):
            for row in range(worker.tile.count):
                prefetch(self.each + order[min(position + LEAD, count[0] - 1)])
                c = self.each + order[position]
                slope = c.linear + self.ridge * c.x + c.link * self.offset
                slope += worker.tile.kernels.margin(&worker.tile, row, image)
                size = max(-rising(c, slope), falling(c, slope))
                order[kept] = order[position]
                kept += not size < -far * c.slack
                position += 1
                if size > 0:
                    worst, change = max(worst, size / c.slack), settle(c, slope)
                    worker.tile.kernels.add_row(&worker.tile, row, change, image)
                    self.offset += self.coupling * c.link * change
                if (position % POLL_ROWS == 0 or worker.tile.n_features > POLL_WIDTH) and stopped(&self.context):
                    return 0
        count[0] = kept
        return worst

    def descend(self, rows, double goal, double visits, double near=1, bint balances=False):
        """Sweep over these rows until no violation exceeds `goal` slacks, or for so many visits. Returns those left.

        A row is left out once it is held on its corner by more than `near` times the worst violation.
        With `balances`, the offset also serves as the multiplier that drives the sum of x to 0.
        """
        cdef cnp.ndarray order = np.array(rows, np.int64)
        cdef int64_t count = len(order), j
        cdef int64_t* places = integers(order)
        if count and not 0 <= order.min() <= order.max() < self.size:
            raise ValueError("a row of the descent is out of range")
        cdef double worst = INFINITY, total = 0, before
        cdef Worker worker
        for j in range(self.size if balances else 0):
            total += self.coupling * self.each[j].x
        assemble(&self.context, visits * (self.model.rows.entries_per_row + 30))
        with nogil:
            if self.model.open(&worker, &self.context, self.model.rows.gather_rows, True, 0):
                while worst > goal and visits > 0 and count and not stopped(&self.context):
                    visits -= count
                    self.shuffle(places, count)
                    before = self.offset
                    worst = self.sweep(&worker, places, &count, near * worst)
                    if balances:
                        total += self.offset - before
                        self.offset += total
                        worst = max(worst, abs(total))
                close(&worker)
        raise_failure(&self.context)
        return visits
