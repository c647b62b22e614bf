"""Minimises a convex quadratic plus the sum of limits[j] |x[j]|, for x between `low` and `high`.

A Newton step under l1 is such a problem, and so is the dual of a hinge risk. A coordinate's corners are its bounds,
and 0 if it has a limit. One that ends on a corner has exactly that value. All of this runs on one thread.
"""

cimport cython
cimport numpy as cnp
from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, copysign, sqrt
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memmove

from ..runtime.arguments cimport doubles, integers
from ..passes.model cimport Model, Worker, close
from ..runtime.parallel cimport ParallelContext, assemble, raise_failure, stopped
from ..simd.vectors cimport MAX_LANES, multiply_high, prefetch
from ..simd.tile_math cimport add_scaled, all_finite, weighted_sum

import numpy as np

cnp.import_array()

cdef enum:
    # The sweeps before the active set takes over, which cost about as much as its factor.
    FEWEST_SWEEPS = 4
    MOST_SWEEPS = 100
    ORDER_PER_SWEEP = 8
    # The active set is taken to be cycling after so many changes for each coordinate.
    MOST_CHANGES = 20
    # The roundings that updating a slope may collect.
    ROUNDINGS = 8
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


cdef inline double violation(const Coordinate* c, double slope) noexcept nogil:
    """The subgradient that is nearest to 0."""
    return min(rising(c, slope), 0.0) + max(falling(c, slope), 0.0)


cdef inline double settle(Coordinate* c, double slope) noexcept nogil:
    """Move x to where it is best if the others stay, and return the change. It needs some curvature."""
    cdef double start = c.x
    cdef double above = start - (slope + c.limit) / c.curvature, below = start - (slope - c.limit) / c.curvature
    c.x = min(max(above if above > 0 else below if below < 0 else 0, c.low), c.high)
    return c.x - start


cdef class Coordinates:
    """Each argument has a number for each coordinate, or one for all."""

    cdef cnp.ndarray table
    cdef Coordinate* each
    cdef int64_t size
    cdef ParallelContext context

    cdef int lay_out(self, x, columns) except -1:
        self.size, self.table = len(x), np.zeros((len(x), sizeof(Coordinate) // sizeof(double)))
        self.each = <Coordinate*>doubles(self.table)
        for place, values in enumerate((x, *columns)):
            self.table[:, place] = values
        return 0

    @property
    def x(self):
        """The current point, as a view."""
        return self.table[:, 0]


@cython.final
cdef class ActiveSet(Coordinates):
    """For a quadratic with a known matrix, and this gradient at x. Sweeps come close, and exact solves finish.

    The members of the active set are between corners, and have a Cholesky factor. A coordinate whose pivot would
    be below `flat` of its curvature depends on them, and stays outside.
    """

    cdef cnp.ndarray matrix, numbers, places
    cdef double flat
    cdef int64_t count
    # By coordinate. The gradient is that at `synced`, and a member's side is the sign of its x, or 0 for the others.
    cdef double* gradient
    cdef double* synced
    cdef double* start
    cdef double* roots
    cdef double* sides
    cdef double* excuses
    # By member.
    cdef int64_t* members
    cdef double* residuals
    cdef double* direction
    cdef double* cosines
    cdef double* sines
    cdef double* factor

    def __init__(self, matrix, gradient, x, limits, low, high, slack, double flat):
        self.matrix, self.flat = np.ascontiguousarray(matrix, float).reshape(len(x), len(x)), flat
        self.lay_out(x, (limits, low, high, self.matrix.diagonal(), slack))
        cdef int64_t size = self.size, j
        self.numbers, self.places = np.empty(size * (10 + (size + 3) // 2)), np.empty(size, np.int64)
        self.numbers[:size] = gradient
        cdef double* first = doubles(self.numbers)
        self.gradient, self.synced, self.start, self.roots = first, first + size, first + 2 * size, first + 3 * size
        self.sides, self.excuses, self.residuals = first + 4 * size, first + 5 * size, first + 6 * size
        self.direction, self.cosines, self.sines = first + 7 * size, first + 8 * size, first + 9 * size
        self.factor, self.members = first + 10 * size, integers(self.places)
        for j in range(size):
            self.synced[j] = self.start[j] = self.each[j].x
            self.roots[j], self.sides[j], self.excuses[j] = sqrt(self.each[j].curvature), 0, 0

    cdef inline const double* line(self, int64_t j) noexcept nogil:
        return <const double*>cnp.PyArray_DATA(self.matrix) + j * self.size

    cdef inline double* factor_row(self, int64_t i) noexcept nogil:
        return self.factor + i * (i + 1) // 2

    cdef inline void sync(self, int64_t j) noexcept nogil:
        if self.each[j].x != self.synced[j]:
            add_scaled(self.gradient, 1, self.line(j), self.each[j].x - self.synced[j], self.size)
            self.synced[j] = self.each[j].x

    cdef double rounding(self) noexcept nogil:
        """What the moves so far have added to a slope's error, over the root of its curvature."""
        cdef double total = 0
        cdef int64_t j
        for j in range(self.size):
            total += abs(self.each[j].x - self.start[j]) * self.roots[j]
        return ROUNDINGS * DBL_EPSILON * total

    cdef bint sweep(self) noexcept nogil:
        """Whether it found nothing to do."""
        cdef double rounding = self.rounding()
        cdef bint is_idle = True
        cdef int64_t j
        for j in range(self.size):
            if abs(violation(self.each + j, self.gradient[j])) > self.each[j].slack + rounding * self.roots[j]:
                is_idle = False
                if self.roots[j] > 0:
                    settle(self.each + j, self.gradient[j])
                    self.sync(j)
        return is_idle

    cdef void divide(self, double* b) noexcept nogil:
        cdef int64_t i
        for i in range(self.count):
            b[i] = (b[i] - weighted_sum(self.factor_row(i), b, i)) / self.factor_row(i)[i]

    cdef void divide_transposed(self, double* b) noexcept nogil:
        cdef int64_t i
        for i in reversed(range(self.count)):
            b[i] /= self.factor_row(i)[i]
            add_scaled(b, 1, self.factor_row(i), -b[i], i)

    cdef bint admit(self, int64_t j) noexcept nogil:
        """Make j a member if it is independent. Either way it takes the place after the last, with its side."""
        cdef double* row = self.factor_row(self.count)
        cdef Coordinate* c = self.each + j
        cdef int64_t i
        for i in range(self.count):
            row[i] = self.line(j)[self.members[i]]
        self.divide(row)
        cdef double pivot = c.curvature - weighted_sum(row, row, self.count)
        self.members[self.count], self.sides[j] = j, copysign(1, c.x if c.x else -self.gradient[j])
        self.residuals[self.count] = self.gradient[j] + self.sides[j] * c.limit
        if not pivot > self.flat * c.curvature:
            return False
        row[self.count] = sqrt(pivot)
        self.count += 1
        return True

    cdef void dismiss(self, int64_t place) noexcept nogil:
        """The later rows of the factor move up, and rotations make it triangular again."""
        cdef double* row
        cdef double carried, length
        cdef int64_t i, k
        self.sides[self.members[place]] = 0
        self.count -= 1
        for i in range(place, self.count):
            self.members[i], self.residuals[i] = self.members[i + 1], self.residuals[i + 1]
            row = self.factor_row(i + 1)
            carried = row[place]
            for k in range(place, i):
                row[k] = self.cosines[k] * carried + self.sines[k] * row[k + 1]
                carried = self.cosines[k] * row[k + 1] - self.sines[k] * carried
            length = sqrt(carried * carried + row[i + 1] * row[i + 1])
            self.cosines[i], self.sines[i], row[i] = carried / length, row[i + 1] / length, length
            memmove(self.factor_row(i), row, (i + 1) * sizeof(double))

    cdef inline double corner_ahead(self, int64_t i) noexcept nogil:
        cdef Coordinate* c = self.each + self.members[i]
        if c.limit and self.sides[self.members[i]] * self.direction[i] < 0:
            return 0
        return c.high if self.direction[i] > 0 else c.low

    cdef int64_t advance(self, int64_t count, double* length) noexcept nogil:
        """Move the first `count` places along the direction, up to `length`. Returns one that met a corner, or -1."""
        cdef int64_t blocked = -1, i
        cdef double room, corner, x
        for i in range(count):
            if self.direction[i]:
                room = (self.corner_ahead(i) - self.each[self.members[i]].x) / self.direction[i]
                if room < length[0]:
                    length[0], blocked = room, i
        for i in range(count):
            if self.direction[i]:
                corner, x = self.corner_ahead(i), self.each[self.members[i]].x + length[0] * self.direction[i]
                # Rounding must not carry a second one past its corner.
                x = min(x, corner) if self.direction[i] > 0 else max(x, corner)
                self.each[self.members[i]].x = corner if i == blocked else x
        return blocked

    cdef void solve_members(self) noexcept nogil:
        """Go to the members' best point. Those that meet a corner on the way stay there."""
        cdef double length
        cdef int64_t blocked, i
        while self.count and not stopped(&self.context):
            for i in range(self.count):
                self.direction[i] = -self.residuals[i]
            self.divide(self.direction)
            self.divide_transposed(self.direction)
            length = 1
            blocked = self.advance(self.count, &length)
            if blocked < 0:
                return
            add_scaled(self.residuals, 0, self.residuals, 1 - length, self.count)
            self.dismiss(blocked)

    cdef bint slide(self, double rounding) noexcept nogil:
        """Move the coordinate that `admit` refused, and the members so as to cancel it, until one meets a corner.

        False if none does before the curvature that rounding hides might matter.
        """
        cdef int64_t last = self.count, j = self.members[last], blocked = last, i
        cdef double noise = 0, slope, length
        add_scaled(self.direction, 0, self.factor_row(last), -1, last)
        self.divide_transposed(self.direction)
        self.direction[last] = 1
        slope = weighted_sum(self.direction, self.residuals, last + 1)
        for i in range(last + 1):
            noise += abs(self.direction[i]) * (
                self.each[self.members[i]].slack + rounding * self.roots[self.members[i]]
            )
        if abs(slope) <= noise or not slope * copysign(1, self.residuals[last]) > 0:
            self.excuses[j] = noise + abs(self.residuals[last])
        else:
            add_scaled(self.direction, 0, self.direction, -copysign(1, slope), last + 1)
            length = abs(slope) / (self.flat * self.each[j].curvature)
            blocked = self.advance(last + 1, &length)
        self.sides[j] = 0
        if 0 <= blocked < last:
            self.dismiss(blocked)
        return blocked >= 0

    cdef int64_t worst_outsider(self, double rounding) noexcept nogil:
        cdef int64_t worst = -1, j
        cdef double most = 0, size
        for j in range(self.size):
            size = 0 if self.sides[j] else abs(violation(self.each + j, self.gradient[j]))
            if size > max(self.each[j].slack + rounding * self.roots[j], self.excuses[j], most * self.roots[j]):
                worst, most = j, size / self.roots[j]
        return worst

    cdef void excuse_after_this(self, int64_t j) noexcept nogil:
        """A violation that the last digits of x could explain gets one try, or it might be chased for ever."""
        cdef double size = abs(violation(self.each + j, self.gradient[j])), total = 0
        cdef int64_t i
        for i in range(self.count):
            total += abs(self.each[self.members[i]].x) * self.roots[self.members[i]]
        if size <= ROUNDINGS * DBL_EPSILON * total * self.roots[j]:
            self.excuses[j] = 2 * size

    cdef void sync_all(self) noexcept nogil:
        cdef int64_t i, j
        for j in range(self.size):
            self.sync(j)
        for i in range(self.count):
            j = self.members[i]
            self.residuals[i] = self.gradient[j] + self.sides[j] * self.each[j].limit

    cdef bint run(self) noexcept nogil:
        cdef Coordinate* c
        cdef double rounding
        cdef int64_t j, _
        for _ in range(min(FEWEST_SWEEPS + self.size // ORDER_PER_SWEEP, MOST_SWEEPS)):
            if self.sweep() or stopped(&self.context):
                return True
        for j in range(self.size):
            c = self.each + j
            if c.low < c.x < c.high and (c.x or not c.limit) and not stopped(&self.context) and not self.admit(j):
                self.sides[j] = 0
        self.solve_members()
        for _ in range(MOST_CHANGES * self.size):
            self.sync_all()
            rounding = self.rounding()
            j = self.worst_outsider(rounding)
            if j < 0 or stopped(&self.context):
                return True
            self.excuse_after_this(j)
            if self.admit(j):
                self.solve_members()
            elif not self.slide(rounding):
                return False
        return False

    def minimum(self):
        """None if the matrix, as it was rounded, does not determine it."""
        cdef bint found
        assemble(&self.context, <double>self.size * self.size * self.size)
        with nogil:
            found = self.run() and all_finite(self.gradient, self.size)
        raise_failure(&self.context)
        return self.x.copy() if found else None


@cython.final
cdef class RowDescent(Coordinates):
    """Coordinate descent for a quadratic that is known by a matrix A with a row for each coordinate, in any layout.

    The slope of coordinate j is `linear[j] + ridge * x[j] + A[j] . image + links[j] * offset`. A change in x[j] adds
    so many times A[j] to the image, and `coupling * links[j]` to the offset. `curvatures` must agree with that.
    """

    cdef Model model
    cdef readonly cnp.ndarray image
    cdef public double offset
    cdef double ridge, coupling
    cdef uint64_t state

    def __init__(self, Model model not None, x, limits, low, high, curvatures, slack, linear, links,
                 double ridge, double coupling):
        if len(x) != model.rows.n:
            raise ValueError(f"a descent needs {model.rows.n} coordinates, not {len(x)}")
        self.lay_out(x, (limits, low, high, curvatures, slack, linear, links))
        self.model, self.ridge, self.coupling = model, ridge, coupling
        self.image = np.zeros(model.rows.n_features + MAX_LANES)[:model.rows.n_features]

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
