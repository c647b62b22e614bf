"""Passes over the deviations `scale[i] * data_term[i] + share[i] * offset - shift`, with a weight for each row.

Every scheme's noise is a weighted moment of such vectors. Subtracting a shift near their mean before squaring
is what keeps one pass accurate.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport sqrt
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy, memset

from .arguments cimport as_floats, doubles, integers, new_array
from .model cimport Model, Worker
from .passes cimport Pass
from .simd cimport MAX_LANES, round_up
from .tile cimport Centre, Terms
from .tile_math cimport add_outer_products, add_scaled, scale_and_centre, weighted_sum

import numpy as np

cnp.import_array()

cdef enum:
    PILOT_ROWS = 32
    MOST_PASSES = 4
    # After each point's sum of deviations come these three sums.
    SQUARES = 0
    WEIGHT = 1
    SHARE = 2

# A pass is repeated about its own mean if that lay so far, squared and in variances, from the shift.
cdef double TOLERATED_DRIFT = 8
cdef double EPSILON = 2.0 ** -52


def heavy_columns(Model model not None, shift, offset):
    """The columns of a sparse model that are treated as dense: those where the centre is largest.

    A column loses digits only if most rows store it, and there are at most twice a row's entries of those.
    """
    cdef int64_t width = model.rows.width, count = int(2 * model.rows.entries_per_row) + 2
    chosen = []
    for centre in (shift, offset):
        sizes = np.abs(centre.reshape(model.classes, -1)[:, :width]).max(axis=0)
        largest = np.argpartition(sizes, width - count)[width - count:] if count < width else np.arange(width)
        chosen.append(largest[sizes[largest] > 0])
    return np.union1d(*chosen).astype(np.int64)


cdef class Deviations(Pass):
    """The deviations of `rows` of a model, at each of `points`, less the gradients at `anchor`.

    `scale`, `share` and `weight` have an entry for each chosen row, or are one number for all.
    """

    cdef cnp.ndarray points, anchor, centres, shifts, offset
    cdef list kept
    cdef int64_t point_count, block, stride
    cdef const double* w
    cdef const double* v
    cdef const double* arrays[3]
    cdef double[3] constants
    cdef bint general
    cdef Centre* centre
    cdef double* out

    def __init__(self, Model model not None, cnp.ndarray points, cnp.ndarray anchor=None, rows=None,
                 scale=1.0, share=0.0, weight=1.0, cnp.ndarray offset=None):
        self.select(model, rows)
        self.points, self.anchor, self.w, self.v = points, anchor, doubles(points), doubles(anchor)
        self.point_count = 1 if points is None else cnp.PyArray_SIZE(points) // model.size
        self.block = round_up(model.size, MAX_LANES) + 2 * MAX_LANES
        self.kept = []
        cdef int i = 0
        for given in (scale, share, weight):
            if type(given) is float:
                self.constants[i] = given
            else:
                given = as_floats(given, "a row's factor")
                if given.shape != (self.count,):
                    raise ValueError(f"{self.count} rows cannot take factors of shape {given.shape}")
                self.kept.append(given)
                self.arrays[i] = doubles(given)
            i += 1
        self.general = self.arrays[1] or self.arrays[2] or self.constants[1] != 0 or self.constants[2] != 1
        # Zeros that are never written cost no memory, which matters for wide sparse data.
        cdef cnp.npy_intp[2] shape = [self.point_count + 1, model.size]
        self.shifts = cnp.PyArray_ZEROS(2, shape, cnp.NPY_DOUBLE, 0)
        self.offset = offset
        shape[0] = self.point_count * model.classes * sizeof(Centre)
        self.centres = cnp.PyArray_ZEROS(1, shape, cnp.NPY_UINT8, 0)
        self.centre = <Centre*>cnp.PyArray_DATA(self.centres)
        cdef const double* offsets = doubles(offset) if offset is not None else self.shift_of(self.point_count)
        cdef int64_t k
        for k in range(self.point_count * model.classes):
            self.centre[k].shift = doubles(self.shifts) + k * model.span
            self.centre[k].offset = offsets + k % model.classes * model.span

    cdef inline double* shift_of(self, int64_t point) noexcept:
        return doubles(self.shifts) + point * self.model.size

    cdef int split_columns(self, int64_t point) except -1:
        """Prepare a sparse model's centres, once the point's shift is set."""
        cdef Model model = self.model
        cdef Centre* centre
        cdef int64_t k
        cdef int i
        shift = self.shifts[point]
        offset = self.shifts[self.point_count] if self.offset is None else self.offset
        heavy = heavy_columns(model, shift, offset)
        slots = np.full(model.rows.width, -1, np.int32)
        slots[heavy] = np.arange(len(heavy))
        self.kept += [heavy, slots]
        shift, offset = [a.reshape(model.classes, -1)[:, :len(slots)] * (slots < 0) for a in (shift, offset)]
        light = [np.einsum("kj,kj->k", a, b) for a, b in ((offset, offset), (offset, shift), (shift, shift))]
        for k in range(model.classes):
            centre = self.centre + point * model.classes + k
            centre.heavy_count, centre.heavy = len(heavy), integers(heavy)
            centre.slots = <const int32_t*>cnp.PyArray_DATA(slots)
            for i in range(3):
                centre.light[i] = light[i][k]
        return 0

    def about(self, cnp.ndarray shift):
        """Set the one point's shift; None stands for zero. Returns self."""
        if shift is not None:
            self.shifts[0] = shift
        return self

    cdef Terms prepare(self, Worker* worker, int64_t position, int64_t point) noexcept nogil:
        """Scale the tile's residuals at one point, and spell out the rows' shares and weights."""
        cdef double* factors[3]
        cdef int64_t count = worker.tile.count, i
        cdef int which
        self.model.residuals(worker, self.w + point * self.model.size, self.v)
        for which in range(3):
            factors[which] = worker.extra + (1 + which) * self.stride
            if self.arrays[which]:
                memcpy(factors[which], self.arrays[which] + position, count * sizeof(double))
            elif factors[which][0] != self.constants[which]:
                for i in range(worker.tile_rows):
                    factors[which][i] = self.constants[which]
        if self.arrays[0] or self.constants[0] != 1:
            self.model.scale_residuals(worker, factors[0])
        return Terms(NULL, factors[1], factors[2], self.centre + point * self.model.classes)

    cdef void consume(self, Worker* worker, int64_t position, double* total) noexcept nogil:
        cdef int64_t count = worker.tile.count, point
        cdef double* squares = worker.extra
        cdef double* sums
        cdef Terms terms
        worker.tile.heavy_values = worker.extra + 4 * self.stride
        for point in range(self.point_count):
            terms = self.prepare(worker, position, point)
            if not self.general:
                terms.share = terms.weight = NULL
            memset(squares, 0, count * sizeof(double))
            self.model.deviate(worker, terms, total, squares)
            total += self.block
            sums = total - MAX_LANES
            sums[SQUARES] += weighted_sum(squares, terms.weight, count)
            sums[WEIGHT] += weighted_sum(terms.weight, NULL, count) if self.general else count
            sums[SHARE] += weighted_sum(terms.share, terms.weight, count) if self.general else 0
            worker.tile.ahead_step = 0
        if self.out:
            memcpy(self.out + position, squares, count * sizeof(double))

    cdef cnp.ndarray add_up(self):
        cdef int64_t size = self.model.size, span = self.model.span, point, k, j
        cdef const Centre* centre
        cdef double* total
        cdef double* sums
        self.stride = round_up(self.tile_rows, MAX_LANES) + MAX_LANES
        self.extra = 4 * self.stride
        for point in range(self.point_count if self.model.rows.sparse else 0):
            if self.offset is not None or weighted_sum(self.shift_of(point), self.shift_of(point), size):
                self.split_columns(point)
                self.extra = max(self.extra, 4 * self.stride + self.centre[point * self.model.classes].heavy_count)
        cdef cnp.ndarray totals = self.run(self.point_count * self.block, self.point_count)
        # Sparse rows left the light columns' part of the centre out of their sums.
        for point in range(self.point_count):
            sums = doubles(totals) + (point + 1) * self.block - MAX_LANES
            for k in range(self.model.classes):
                centre = self.centre + point * self.model.classes + k
                total = doubles(totals) + point * self.block + k * span
                for j in range(self.model.rows.width if centre.slots else 0):
                    if centre.slots[j] < 0:
                        total[j] += sums[SHARE] * centre.offset[j] - sums[WEIGHT] * centre.shift[j]
        return totals

    def sums(self):
        """The weighted sums of the deviations and of their squared norms."""
        cdef cnp.ndarray totals = self.add_up()
        return totals[:self.model.size], doubles(totals)[self.block - MAX_LANES + SQUARES]

    def squares(self):
        """Each deviation's squared norm, without its weight."""
        cdef cnp.ndarray squares = new_array(cnp.NPY_DOUBLE, self.count)
        self.out = doubles(squares)
        try:
            self.add_up()
        finally:
            self.out = NULL
        return squares

    def spreads(self):
        """For each point, the weighted mean as the sum of a shift and a small drift, and the variance.

        The variance is NaN or infinite if the data is. Dense rows start from the mean of their first few.
        """
        cdef int64_t size = self.model.size, count = self.count, point, attempt
        cdef bint pilot = not self.model.rows.sparse, settled = False
        cdef double weight, second, drift
        cdef cnp.ndarray totals
        cdef double* total
        for attempt in range(MOST_PASSES):
            self.count = min(count, PILOT_ROWS) if pilot else count
            try:
                totals = self.add_up()
            finally:
                self.count = count
            settled, variances = not pilot, []
            for point in range(self.point_count):
                total = doubles(totals) + point * self.block
                weight = total[self.block - MAX_LANES + WEIGHT]
                second = total[self.block - MAX_LANES + SQUARES] / weight if weight else 0
                divide(total, weight or 1, size)
                if not pilot:
                    drift = weighted_sum(total, total, size)
                    # What is left of equal rows is only the rounding of this subtraction.
                    variances.append(0.0 if second - drift < 64 * EPSILON * second else second - drift)
                    settled &= not drift > TOLERATED_DRIFT * (second - drift) or is_absorbed(
                        self.shift_of(point), total, size
                    )
            if settled or attempt == MOST_PASSES - 1:
                break
            for point in range(self.point_count):
                add_scaled(self.shift_of(point), 1, doubles(totals) + point * self.block, 1, size)
            pilot = False
        return [
            (self.shifts[point], totals[point * self.block:point * self.block + size], variances[point])
            for point in range(self.point_count)
        ]


cdef inline void divide(double* values, double divisor, int64_t count) noexcept:
    cdef int64_t j
    for j in range(count):
        values[j] /= divisor


cdef bint is_absorbed(const double* shift, const double* drift, int64_t size) noexcept:
    """Whether no representable shift lies nearer to the mean."""
    cdef int64_t j
    for j in range(size):
        if shift[j] + drift[j] != shift[j]:
            return False
    return True


@cython.final
cdef class DenseDeviations(Deviations):
    """Writes one point's deviations out, each times the root of its weight."""

    cdef int64_t step

    cdef void consume(self, Worker* worker, int64_t position, double* total) noexcept nogil:
        cdef int64_t span = self.model.span, count = worker.tile.count, i, k
        cdef Terms terms = self.prepare(worker, position, 0)
        cdef double* rows = worker.extra + 4 * self.stride
        cdef double* out = self.out + position * self.step if self.out else rows + self.tile_rows * span + MAX_LANES
        cdef double root
        if not self.out:
            out = <double*>round_up(<int64_t>out, 64)
        worker.tile.kernels.expand(&worker.tile, rows, span)
        for i in range(count):
            if self.model.intercept:
                rows[i * span + span - 1] = 1
            root = sqrt(terms.weight[i]) if self.general else 1
            for k in range(self.model.classes):
                scale_and_centre(
                    rows + i * span, worker.residuals[k * worker.stride + i], terms.centre[k].shift,
                    terms.share[i], terms.centre[k].offset, root, span, out + i * self.step + k * span,
                )
        if not self.out:
            add_outer_products(out, count, self.step, total)

    cdef cnp.ndarray write(self, int64_t tile_rows, int64_t step, int64_t total_size):
        self.tile_rows, self.step = tile_rows, step
        self.stride = round_up(tile_rows, MAX_LANES) + MAX_LANES
        self.extra = 4 * self.stride + tile_rows * (self.model.span + (0 if self.out else step)) + 2 * MAX_LANES
        cdef double entries = self.model.classes * (self.model.rows.entries_per_row + 8)
        return self.run(total_size, 1 + (2 * step + total_size / 8) / entries)

    def matrix(self):
        """The deviations as the rows of a matrix."""
        cdef cnp.ndarray matrix = new_array(cnp.NPY_DOUBLE, self.count, self.model.size)
        self.out = doubles(matrix)
        self.write(min(self.tile_rows, MAX_LANES if self.model.span > 1024 else 32), self.model.size, 0)
        return matrix

    def scatter(self):
        """The weighted sum of the deviations' outer products, for narrow models."""
        cdef int64_t size = self.model.size, step = round_up(size, MAX_LANES)
        self.out = NULL
        upper = self.write(48, step, step * step)[:step * step].reshape(step, step)[:size, :size]
        return np.triu(upper) + np.triu(upper, 1).T
