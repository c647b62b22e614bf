"""Passes over the deviations `scale[i] * data_term[i] + share[i] * offset - shift`, with a weight for each row.

Every scheme's noise is a weighted moment of such vectors. Subtracting a shift near their mean before squaring
is what keeps one pass accurate.
"""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport isfinite
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy, memset

from ..runtime.arguments cimport as_floats, as_indices, doubles, integers, new_array
from .losses cimport SLOPE
from .model cimport Model, Worker
from .walk cimport Pass
from ..simd.vectors cimport MAX_LANES, round_up
from ..matrix.sparse cimport add_interleaved, interleaved_margins
from ..matrix.tile cimport Centre, Terms, Vectors
from ..simd.tile_math cimport add_scaled, divide, weighted_squares, weighted_sum

import numpy as np

cnp.import_array()

cdef enum:
    PILOT_ROWS = 16
    PILOTED_ROWS = 2048  # on fewer, a pilot costs more than the rare second pass that it saves
    MOST_PASSES = 3
    MANY_VECTORS = 3
    MANY_TILE_ROWS = 32

# A pass is repeated about its own mean if that lay so far, squared and in variances, from the shift.
cdef double TOLERATED_DRIFT = 8
cdef double EPSILON = 2.0 ** -52


def heavy_columns(Model model not None, double entries, shift, offset):
    """The columns of a sparse model that are treated as dense: those where the centre is largest.

    A column loses digits only if most rows store it, and there are at most twice a row's `entries` of those.
    """
    cdef int64_t width = model.rows.n_features, count = int(2 * entries) + 2
    heavy = np.zeros(width, bool)
    for centre in (shift, offset):
        sizes = np.abs(centre.reshape(model.classes, -1)[:, :width]).max(axis=0)
        if sizes.any():
            largest = np.argpartition(sizes, width - count)[width - count:] if count < width else np.arange(width)
            heavy[largest[sizes[largest] > 0]] = True
    return np.flatnonzero(heavy)


cdef void add_products(const double* offset, const double* shift, const int32_t* slots, int64_t count,
                       double* sums) noexcept:
    """Add offset^2, offset * shift and shift^2 to the three `sums`, for the columns without a slot."""
    cdef double offsets = 0, mixed = 0, shifts = 0
    cdef int64_t j
    for j in range(count):
        if not slots or slots[j] < 0:
            offsets += offset[j] * offset[j]
            mixed += offset[j] * shift[j]
            shifts += shift[j] * shift[j]
    sums[0], sums[1], sums[2] = sums[0] + offsets, sums[1] + mixed, sums[2] + shifts


cdef class Deviations(Pass):
    """The deviations of `rows` of a model, at each of `points`, less the gradients at `anchor`.

    `scale`, `share` and `weight` have an entry for each chosen row, or are one number for all. `groups` is for
    `GroupedDeviations`.
    """

    def __init__(self, Model model not None, cnp.ndarray points, cnp.ndarray anchor=None, rows=None,
                 data_coef=1.0, penalty_coef=0.0, weight=1.0, cnp.ndarray penalty_grad=None, int64_t groups=1):
        self.select(model, rows)
        self.points, self.anchor, self.w, self.v = points, anchor, doubles(points), doubles(anchor)
        self.point_count = groups * (1 if points is None else cnp.PyArray_SIZE(points) // model.n_params)
        self.tally_at = round_up(self.point_count * model.n_params, MAX_LANES) + 2 * MAX_LANES
        self.kept = []
        self.take_factors(SCALE, data_coef)
        self.take_factors(SHARE, penalty_coef)
        self.take_factors(WEIGHT, weight)
        self.row_weights = self.kept[len(self.kept) - 1] if self.arrays[WEIGHT] else None
        self.general = not (self.is_always(SHARE, 0) and self.is_always(WEIGHT, 1))
        # Zeros that are never written cost no memory, which matters for wide sparse data.
        cdef cnp.npy_intp[2] shape = [self.point_count + 1, model.n_params]
        self.shifts = cnp.PyArray_ZEROS(2, shape, cnp.NPY_DOUBLE, 0)
        self.offset, self.centred = penalty_grad, penalty_grad is not None
        shape[0] = self.point_count * model.classes * sizeof(Centre)
        self.centres = cnp.PyArray_ZEROS(1, shape, cnp.NPY_UINT8, 0)
        self.centre = <Centre*>cnp.PyArray_DATA(self.centres)
        cdef const double* offsets = doubles(penalty_grad) if self.centred else self.shift_of(self.point_count)
        cdef int64_t k
        for k in range(self.point_count * model.classes):
            self.centre[k].shift = doubles(self.shifts) + k * model.n_coef
            self.centre[k].offset = offsets + k % model.classes * model.n_coef

    cdef int take_factors(self, int which, object given) except -1:
        if isinstance(given, float):
            self.constants[which] = given
            return 0
        given = as_floats(given, "a row's factor")
        if given.shape != (self.count,):
            raise ValueError(f"{self.count} rows cannot take factors of shape {given.shape}")
        self.kept.append(given)
        self.arrays[which] = doubles(given)
        return 0

    cdef bint is_always(self, int which, double value) noexcept nogil:
        return not self.arrays[which] and self.constants[which] == value

    cdef double* shift_of(self, int64_t point) noexcept:
        return doubles(self.shifts) + point * self.model.n_params

    cdef double typical_entries(self) except -1:
        """The entries of a sparse row. Those that are chosen, or weigh most, may be fuller than the rest."""
        cdef double typical = self.model.rows.entries_per_row
        if not self.count or not (self.indices or self.arrays[WEIGHT] or self.count < self.model.rows.n):
            return typical
        starts = (<object>self.model.rows).arrays[2]
        cdef int64_t first = self.indices - integers(self.index_array) if self.indices else self.first
        rows = self.index_array[first:first + self.count] if self.indices else slice(first, first + self.count)
        lengths = starts[1:][rows] - starts[rows]
        if not self.arrays[WEIGHT]:
            return max(typical, <double>lengths.mean())
        weights = np.abs(self.row_weights[:self.count])
        return max(typical, <double>np.average(lengths, weights=weights / weights.max())) if weights.any() else typical

    cdef int split_columns(self, int64_t point) except -1:
        """Prepare a sparse model's centres, once the point's shift is set."""
        cdef Model model = self.model
        cdef Centre* centre
        cdef int64_t k, i
        shift = self.shifts[point]
        offset = self.shifts[self.point_count] if self.offset is None else self.offset
        heavy = heavy_columns(model, self.typical_entries(), shift, offset)
        slots = np.full(model.rows.n_features, -1, np.int32)
        slots[heavy] = np.arange(len(heavy))
        self.kept += [heavy, slots]
        for k in range(model.classes):
            centre = self.centre + point * model.classes + k
            centre.heavy_count, centre.heavy = len(heavy), integers(heavy)
            centre.slots = <const int32_t*>cnp.PyArray_DATA(slots)
            memset(centre.light, 0, sizeof(centre.light))
            add_products(centre.offset, centre.shift, centre.slots, model.rows.n_features, centre.light)
            memcpy(centre.whole, centre.light, sizeof(centre.light))
            for i in range(centre.heavy_count):
                add_products(centre.offset + centre.heavy[i], centre.shift + centre.heavy[i], NULL, 1, centre.whole)
        return 0

    def about(self, cnp.ndarray shift):
        """Set the one point's shift; None stands for zero. Returns self."""
        if shift is not None:
            shift = cnp.PyArray_FROM_OTF(shift, cnp.NPY_DOUBLE, cnp.NPY_ARRAY_CARRAY_RO)
            memcpy(self.shift_of(0), doubles(shift), min(cnp.PyArray_SIZE(shift), self.model.n_params) * sizeof(double))
            self.centred = True
        return self

    cdef Terms prepare(self, Worker* worker, int64_t position, int64_t point) noexcept nogil:
        """Scale the tile's residuals at one point, and spell out the rows' shares and weights."""
        cdef double* factors[3]
        cdef int64_t count = worker.tile.count, i
        cdef int which
        self.model.residuals(worker, self.w + point * self.model.n_params, self.v)
        for which in range(3):
            factors[which] = worker.extra + (1 + which) * self.stride
            if self.arrays[which]:
                memcpy(factors[which], self.arrays[which] + position, count * sizeof(double))
            elif factors[which][0] != self.constants[which]:
                for i in range(worker.tile_rows):
                    factors[which][i] = self.constants[which]
        if not self.is_always(SCALE, 1):
            self.model.scale_residuals(worker, factors[SCALE])
        return Terms(NULL, factors[SHARE], factors[WEIGHT], self.centre + point * self.model.classes)

    cdef Tally* tally(self, double* total, int64_t point) noexcept nogil:
        return <Tally*>(total + self.tally_at) + point

    cdef void consume(self, Worker* worker, int64_t position, double* total) noexcept nogil:
        cdef int64_t count = worker.tile.count, point
        cdef double* squares = worker.extra
        cdef Tally* tally
        cdef Terms terms
        if self.unshifted:
            self.consume_unshifted(worker, position, total)
            return
        worker.tile.heavy_values = worker.extra + 4 * self.stride
        for point in range(self.point_count):
            terms, tally = self.prepare(worker, position, point), self.tally(total, point)
            if self.general:
                memset(squares, 0, count * sizeof(double))
                self.model.accumulate_centered(worker, terms, total + point * self.model.n_params, squares)
                tally.squares += weighted_sum(squares, terms.weight, count)
                tally.weight += weighted_sum(terms.weight, NULL, count)
                tally.share += weighted_sum(terms.share, terms.weight, count)
            else:
                terms.share, terms.weight, squares[0] = NULL, NULL, 0
                self.model.accumulate_centered(worker, terms, total + point * self.model.n_params, squares)
                tally.squares += squares[0]
                tally.weight += count
            worker.tile.ahead_step = 0
        if self.out:
            memcpy(self.out + position, squares, count * sizeof(double))

    cdef void consume_unshifted(self, Worker* worker, int64_t position, double* total) noexcept nogil:
        """About zero, a square is residual^2 * |row|^2, so many classes or points share one reading of a row."""
        cdef int64_t count = worker.tile.count, classes = self.model.classes, point
        cdef double* residuals = worker.extra + 4 * self.stride
        cdef Vectors vectors = Vectors(residuals, worker.stride, self.point_count * classes)
        if self.interleaved:
            interleaved_margins(&worker.tile, self.interleaved, self.model.intercept, vectors)
        else:
            self.model.margins(worker, self.point_count, self.w, residuals)
        for point in range(self.point_count):
            self.model.apply_loss(worker, SLOPE, 0, count, residuals + point * classes * worker.stride)
            self.tally(total, point).weight += count
        self.add_unshifted(worker, vectors, total)

    cdef void add_unshifted(self, Worker* worker, Vectors residuals, double* total) noexcept nogil:
        cdef int64_t count = worker.tile.count, k, i
        cdef double* norms = worker.extra
        if self.interleaved:
            add_interleaved(&worker.tile, residuals, self.model.intercept, total)
        else:
            self.model.add_gradients(worker, 0, count, self.point_count, residuals.first, total)
        worker.tile.ahead_step = 0
        worker.tile.kernels.lengths(&worker.tile, norms)
        for i in range(count if self.model.intercept else 0):
            norms[i] += 1
        for k in range(residuals.count):
            self.tally(total, k // self.model.classes).squares += weighted_squares(
                residuals.first + k * residuals.step, norms, count
            )

    cdef cnp.ndarray add_up(self):
        cdef int64_t span = self.model.n_coef, heavy_count = 0, point, k, j
        cdef const Centre* centre
        cdef double* total
        cdef Tally* tally
        for point in range(self.point_count if self.model.rows.sparse and self.centred else 0):
            self.split_columns(point)
            heavy_count = max(heavy_count, self.centre[point * self.model.classes].heavy_count)
        self.stride = round_up(self.tile_rows, MAX_LANES) + MAX_LANES
        self.extra = 4 * self.stride + heavy_count
        if self.unshifted:
            self.extra += self.point_count * self.model.classes * self.stride
        by_column = None
        if self.unshifted and self.model.rows.sparse:
            by_column = np.ascontiguousarray(self.points.reshape(-1, span).T)
        self.interleaved = doubles(by_column)
        cdef cnp.ndarray totals = self.run(self.tally_at + 3 * self.point_count, self.point_count)
        if self.interleaved:
            totals[:by_column.size] = totals[:by_column.size].reshape(span, -1).T.ravel()
        # Sparse rows left the light columns' part of the centre out of their sums.
        for k in range(self.point_count * self.model.classes):
            centre, total = self.centre + k, doubles(totals) + k * span
            tally = self.tally(doubles(totals), k // self.model.classes)
            for j in range(self.model.rows.n_features if centre.slots else 0):
                if centre.slots[j] < 0:
                    total[j] += tally.share * centre.offset[j] - tally.weight * centre.shift[j]
        return totals

    def sums(self):
        """The weighted sums of the deviations and of their squared norms."""
        cdef cnp.ndarray totals = self.add_up()
        return totals[:self.model.n_params], self.tally(doubles(totals), 0).squares

    def squares(self):
        """Each deviation's squared norm, without its weight."""
        cdef cnp.ndarray squares = new_array(cnp.NPY_DOUBLE, self.count)
        self.out, self.general = doubles(squares), True
        # Without weights, sparse rows are spared their sums.
        self.arrays[WEIGHT], self.constants[WEIGHT] = NULL, 0
        try:
            self.add_up()
        finally:
            self.out = NULL
        return squares

    cdef cnp.ndarray drifts(self):
        """The totals, with each point's sums turned into means."""
        cdef cnp.ndarray totals = self.add_up()
        cdef int64_t size = self.model.n_params, point
        cdef Tally* tally
        for point in range(self.point_count):
            tally = self.tally(doubles(totals), point)
            if tally.weight:
                divide(doubles(totals) + point * size, tally.weight, size)
                tally.squares /= tally.weight
        return totals

    cdef void move_shifts(self, cnp.ndarray totals) noexcept:
        add_scaled(doubles(self.shifts), 1, doubles(totals), 1, self.point_count * self.model.n_params)
        self.centred = True

    cdef bint is_accurate(self, cnp.ndarray totals) noexcept:
        """Whether a pass about the means found would be no better. It leaves each variance in its tally."""
        cdef int64_t size = self.model.n_params, point
        cdef double second, drift
        cdef double* mean
        cdef Tally* tally
        cdef bint accurate = True
        for point in range(self.point_count):
            mean, tally = doubles(totals) + point * size, self.tally(doubles(totals), point)
            second, drift = tally.squares, weighted_sum(mean, mean, size)
            if drift > TOLERATED_DRIFT * (second - drift) and not is_absorbed(self.shift_of(point), mean, size):
                accurate = False
            if not isfinite(second) and not self.centred:
                accurate = False
            # What is left of equal rows is only the rounding of this subtraction.
            tally.squares = 0 if second - drift < 64 * EPSILON * second else second - drift
        return accurate

    cdef cnp.ndarray accurate_drifts(self):
        """`drifts` from shifts near the means, with each point's variance in its tally.

        Few rows, sparse ones, and many classes or points are much faster about zero, which is tried first.
        Otherwise the first shift is the mean of the first few rows.
        """
        cdef int64_t count = self.count, attempt
        cdef bint plain = self.is_always(SCALE, 1) and not (self.general or self.v)
        self.unshifted = plain and self.point_count * self.model.classes >= MANY_VECTORS
        if self.unshifted:
            self.tile_rows = max(self.tile_rows, min(MANY_TILE_ROWS, round_up(2**15 // self.model.n_coef + 1, MAX_LANES)))
        if self.unshifted or self.model.rows.sparse or count < PILOTED_ROWS:
            totals = self.drifts()
            if self.is_accurate(totals):
                return totals
            self.unshifted = False
        self.count = min(count, PILOT_ROWS)
        try:
            self.move_shifts(self.drifts())
        finally:
            self.count = count
        for attempt in range(1, MOST_PASSES + 1):
            totals = self.drifts()
            if self.is_accurate(totals) or attempt == MOST_PASSES:
                return totals
            self.move_shifts(totals)

    def mean_and_variance(self):
        """For each point, the weighted mean as the sum of a shift and a small drift, and the variance.

        The variance is NaN or infinite if the data is.
        """
        return self.spreads_in(self.accurate_drifts())

    cdef list spreads_in(self, cnp.ndarray totals):
        cdef int64_t size = self.model.n_params, point
        return [
            (
                view(self.shifts, self.shift_of(point), size),
                view(totals, doubles(totals) + point * size, size),
                self.tally(doubles(totals), point).squares,
            )
            for point in range(self.point_count)
        ]

    cdef int choose_group(self, cnp.ndarray bounds, int64_t group) except -1:
        """Walk only the chosen rows from `bounds[group]` to `bounds[group + 1]`."""
        cdef const int64_t* ends = integers(bounds) + group
        self.indices, self.count, self.kept = integers(self.index_array) + ends[0], ends[1] - ends[0], []
        return PyErr_CheckSignals()

    def pooled_variance(self, bounds, cnp.ndarray factors not None):
        """The sum of `factors[g]` times the variance of group g, for rows that are chosen group by group."""
        cdef cnp.ndarray ends = as_indices(bounds, self.count + 1, "bounds"), totals
        cdef double pooled = 0
        cdef int64_t group, k
        for group in range(len(ends) - 1):
            if self.centred:
                memset(self.shift_of(0), 0, self.model.n_params * sizeof(double))
                self.centred = False
                for k in range(self.model.classes):
                    self.centre[k].slots = NULL
            self.choose_group(ends, group)
            totals = self.accurate_drifts()
            pooled += doubles(factors)[group] * self.tally(doubles(totals), 0).squares
        return pooled

    def add_sums_by_group(self, bounds, cnp.ndarray sums not None, cnp.ndarray squares not None):
        """Add each group's `sums` to its row of the two arrays."""
        cdef cnp.ndarray ends = as_indices(bounds, self.count + 1, "bounds"), totals
        cdef int64_t size = self.model.n_params, group
        for group in range(len(ends) - 1):
            self.choose_group(ends, group)
            if self.count:
                totals = self.add_up()
                add_scaled(doubles(sums) + group * size, 1, doubles(totals), 1, size)
                doubles(squares)[group] += self.tally(doubles(totals), 0).squares


cdef cnp.ndarray view(cnp.ndarray owner, double* start, cnp.npy_intp size):
    cdef cnp.ndarray part = cnp.PyArray_SimpleNewFromData(1, &size, cnp.NPY_DOUBLE, start)
    cnp.set_array_base(part, owner)
    return part


cdef bint is_absorbed(const double* shift, const double* drift, int64_t size) noexcept:
    """Whether no representable shift lies nearer to the mean."""
    cdef int64_t j
    for j in range(size):
        if shift[j] + drift[j] != shift[j]:
            return False
    return True
