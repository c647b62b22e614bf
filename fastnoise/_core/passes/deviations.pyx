"""The centered passes. Every scheme's noise is a weighted moment of the deviations

    u[i] = data_coef[i] * data_term[i] + penalty_coef[i] * penalty_grad - center,

where a data term is a row's gradient without the penalty. `Deviations` describes them and never changes. Each
question about them makes a pass, which runs once:

    Deviations --+-- CenteredSums     the sums of weight * u and of weight * |u|^2
                 +-- SquaredNorms     each |u|^2
                 +-- UncenteredSums   the same sums about zero, where many classes or points share each row
                 +-- Writer, Scatter  u as a matrix, and the sum of weight * u u'  (dense_deviations.pyx)

A variance is the mean of |u|^2 less |mean of u|^2, which cancels unless the center is near the mean.
`mean_and_variance` therefore guesses a center, and tries again from the mean it found if the guess was poor.

For a new statistic, subclass `DeviationPass`: `terms` gives a tile's coefficients, and leaves its residuals in the
worker.
"""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.float cimport DBL_EPSILON
from libc.math cimport isfinite
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy, memset

from ..matrix.sparse cimport add_interleaved, add_light_columns, interleaved_margins, sum_columns
from ..matrix.tile cimport Centering, Terms, Vectors
from ..runtime.arguments cimport as_floats, doubles, integers, new_array
from ..simd.small_sums cimport contiguous
from ..simd.tile_math cimport add_scaled, divide, weighted_squares, weighted_sum
from ..simd.vectors cimport MAX_LANES, round_up
from .losses cimport SLOPE
from .model cimport Model, Worker, row_stride
from .walk cimport ChosenRows, Pass

from itertools import pairwise

import numpy as np

cnp.import_array()

cdef enum:
    PILOT_ROWS = 16      # their mean is the first center
    PILOTED_ROWS = 2048  # on fewer, a pilot costs more than the rare second pass that it saves
    TOLERATED_DRIFT = 8  # |mean - center|^2 in variances; it costs a variance about three bits
    MOST_PASSES = 3
    MANY_VECTORS = 3     # classes times points, from which `UncenteredSums` is the faster pass
    # Its tiles have enough rows to pay for loading all those vectors, but must fit in L2.
    SHARED_TILE_ROWS = 32
    SHARED_TILE_ENTRIES = 1 << 15
    # Its residuals, for the tall tiles of a Python loss.
    MOST_RESIDUALS = 1 << 19


cdef object checked_coef(object given, int64_t count):
    if isinstance(given, float):
        return float(given)
    given = as_floats(given, "a row's factor")
    if given.shape != (count,):
        raise ValueError(f"{count} rows cannot take factors of shape {given.shape}")
    return given


cdef inline cnp.ndarray flat(object values, int64_t size):
    cdef cnp.ndarray array = contiguous(values, size)
    return array if array.ndim == 1 else array.ravel()


cdef inline object part_of(object coef, int64_t start, int64_t stop):
    return coef if type(coef) is float else coef[start:stop]


cdef inline bint is_always(object coef, double value) except -1:
    return type(coef) is float and <double>coef == value


cdef inline bint is_plain(Deviations deviations) except -1:
    return is_always(deviations.penalty_coef, 0) and is_always(deviations.weight, 1)


cdef class Deviations(ChosenRows):
    """The deviations of `rows` of a model, at each of `points`, less the data terms at `anchor`.

    The coefficients and `weight` have an entry for each chosen row, or are one float for all. The center is zero.
    """

    def __init__(self, Model model not None, cnp.ndarray points, cnp.ndarray anchor=None, rows=None,
                 data_coef=1.0, penalty_coef=0.0, weight=1.0, penalty_grad=None):
        self.select(model, rows)
        self.points, self.anchor = points, anchor
        self.n_points = 1 if points is None else cnp.PyArray_SIZE(points) // model.n_params
        self.data_coef = checked_coef(data_coef, self.count)
        self.penalty_coef = checked_coef(penalty_coef, self.count)
        self.weight = checked_coef(weight, self.count)
        # Zeros that are never written cost no memory, which matters for wide sparse data.
        cdef cnp.npy_intp size = self.n_points * model.n_params
        self.center = self.zeros = cnp.PyArray_ZEROS(1, &size, cnp.NPY_DOUBLE, 0)
        self.penalty_grad = self.zeros if penalty_grad is None else flat(penalty_grad, model.n_params)

    cpdef Deviations part(self, int64_t start, int64_t stop):
        """Those of the chosen rows from number `start` to `stop`."""
        cdef Deviations other = Deviations.__new__(Deviations)
        other.select_part(self, start, stop)
        other.points, other.anchor, other.n_points = self.points, self.anchor, self.n_points
        other.center, other.penalty_grad, other.zeros = self.center, self.penalty_grad, self.zeros
        other.data_coef = part_of(self.data_coef, start, stop)
        other.penalty_coef = part_of(self.penalty_coef, start, stop)
        other.weight = part_of(self.weight, start, stop)
        return other

    cpdef Deviations about(self, center):
        """The same rows about another center, which has a part for each point."""
        cdef Deviations other = self.part(0, self.count)
        other.center = flat(center, len(self.zeros))
        return other

    def sums(self):
        """The weighted sums of one point's deviations and of their squared norms."""
        cdef cnp.ndarray totals = CenteredSums().totals(self)
        return totals[:self.model.n_params], tallies(self, doubles(totals)).squares

    def squares(self):
        """The squared norm of each of one point's deviations, without its weight."""
        cdef SquaredNorms walk = SquaredNorms()
        cdef cnp.ndarray squares = new_array(cnp.NPY_DOUBLE, self.count)
        cdef Deviations weightless = self.part(0, self.count)
        weightless.weight = 0.0  # which spares sparse rows their sums
        walk.out = doubles(squares)
        walk.totals(weightless)
        return squares

    def mean_and_variance(self):
        """For each point, the weighted mean as the sum of a center and a small drift, and the variance.

        The variance is NaN or infinite if the data is.
        """
        return accurate_moments(self)

    def pooled_variance(self, bounds, factors):
        """The sum of `factors[g]` times the variance of the part from `bounds[g]` to `bounds[g + 1]`."""
        total = 0.0
        for (start, stop), factor in zip(pairwise(bounds.tolist()), factors.tolist()):
            PyErr_CheckSignals()
            total += factor * accurate_moments(self.part(start, stop))[0][2]
        return total


cdef class DeviationPass(Pass):
    """What the passes about a center share."""

    cdef int prepare(self, Deviations deviations, int64_t tile_rows) except -1:
        """Choose the rows. `penalty_coef` and `weight` are left to subclasses, since some can do without."""
        cdef int64_t n_coef = deviations.model.n_coef, classes = deviations.model.classes, k
        self.select_part(deviations, 0, deviations.count)
        self.deviations, self.tile_rows, self.arrays = deviations, tile_rows, []
        self.points, self.anchor = doubles(deviations.points), doubles(deviations.anchor)
        self.centerings = <Centering*>PyMem_Calloc(deviations.n_points * classes, sizeof(Centering))
        if not self.centerings:
            raise MemoryError
        for k in range(deviations.n_points * classes):
            self.centerings[k].center = doubles(deviations.center) + k * n_coef
            self.centerings[k].penalty_grad = doubles(deviations.penalty_grad) + k % classes * n_coef
        if not is_always(deviations.data_coef, 1):
            self.data_coef = self.per_row(deviations.data_coef)
        return 0

    def __dealloc__(self):
        PyMem_Free(self.centerings)

    cdef PerRow per_row(self, object numbers) except *:
        if type(numbers) is not float:
            return PerRow(doubles(numbers), 1)
        cdef int64_t count = min(self.tile_rows, self.count), i
        cdef cnp.ndarray repeated = new_array(cnp.NPY_DOUBLE, count)
        cdef double constant = numbers
        for i in range(count):
            doubles(repeated)[i] = constant
        self.arrays.append(repeated)
        return PerRow(doubles(repeated), 0)

    cdef Terms terms(self, Worker* worker, int64_t position, int64_t point) noexcept nogil:
        """The tile's terms at one point, but for `data_coef`: that of each class is in the worker's residuals."""
        self.model.residuals(worker, self.points + point * self.model.n_params, self.anchor)
        if self.data_coef.values:
            self.model.scale_residuals(worker, at(self.data_coef, position))
        cdef Centering* centering = self.centerings + point * self.model.classes
        return Terms(NULL, at(self.penalty_coef, position), at(self.weight, position), centering)


cdef inline const double* at(PerRow numbers, int64_t position) noexcept nogil:
    return numbers.values + position * numbers.step if numbers.step else numbers.values


# Totals hold each point's sum of weight * u, then padding for the kernels to spill into, then each point's tally.
cdef struct Tally:
    double squares, weight, penalty_coef  # weighted sums


cdef inline int64_t tallies_start(Deviations deviations) noexcept nogil:
    return round_up(deviations.n_points * deviations.model.n_params, MAX_LANES) + 2 * MAX_LANES


cdef inline Tally* tallies(Deviations deviations, double* totals) noexcept nogil:
    return <Tally*>(totals + tallies_start(deviations))


cdef inline int64_t totals_size(Deviations deviations) noexcept:
    return tallies_start(deviations) + deviations.n_points * (sizeof(Tally) // sizeof(double))


cdef double typical_entries(Deviations deviations) except -1:
    """The entries of a sparse row. Those that are chosen, or weigh most, may be fuller than the rest."""
    cdef double typical = deviations.model.rows.entries_per_row
    cdef int64_t first = deviations.first, count = deviations.count
    cdef bint weighted = type(deviations.weight) is not float
    if not count or not (weighted or deviations.indices or count < deviations.model.rows.n):
        return typical
    starts = (<object>deviations.model.rows).arrays[2]
    rows = deviations.index_array if deviations.indices else slice(first, first + count)
    entries, weights = starts[1:][rows] - starts[rows], np.abs(deviations.weight)
    if not weighted:
        return max(typical, <double>entries.mean())
    return max(typical, <double>np.average(entries, weights=weights / weights.max())) if weights.any() else typical


cdef cnp.ndarray heavy_columns(Deviations deviations, int64_t point):
    """The columns where the point's center, or the penalty's gradient, is largest.

    A column loses digits only if most rows store it, and there are at most twice a row's entries of those.
    """
    cdef Model model = deviations.model
    cdef int64_t n_features = model.rows.n_features, n_light = n_features - int(2 * typical_entries(deviations)) - 2
    heavy = np.zeros(n_features, bool)
    for vector in (deviations.center[point * model.n_params:], deviations.penalty_grad):
        sizes = np.abs(vector[:model.n_params].reshape(model.classes, -1)[:, :n_features]).max(axis=0)
        if sizes.any():
            largest = np.argpartition(sizes, n_light)[n_light:] if n_light > 0 else np.arange(n_features)
            heavy[largest[sizes[largest] > 0]] = True
    return np.flatnonzero(heavy)


@cython.internal
cdef class CenteredSums(DeviationPass):
    """The worker's extra space holds a sparse row's heavy columns."""

    cdef void consume(self, Worker* worker, int64_t position, double* total) noexcept nogil:
        cdef int64_t count = worker.tile.count, point
        cdef Tally* tally
        cdef Terms terms
        worker.tile.heavy_values = worker.extra
        for point in range(self.deviations.n_points):
            terms, tally = self.terms(worker, position, point), tallies(self.deviations, total) + point
            if terms.weight:
                memset(worker.squares, 0, count * sizeof(double))
                self.model.accumulate_centered(worker, terms, total + point * self.model.n_params, worker.squares)
                tally.squares += weighted_sum(worker.squares, terms.weight, count)
                tally.weight += weighted_sum(terms.weight, NULL, count)
                tally.penalty_coef += weighted_sum(terms.penalty_coef, terms.weight, count)
            else:
                worker.squares[0] = 0
                self.model.accumulate_centered(worker, terms, total + point * self.model.n_params, worker.squares)
                tally.squares += worker.squares[0]
                tally.weight += count
            worker.tile.prefetches = False

    cdef int split_columns(self, int64_t point) except -1:
        cdef cnp.ndarray heavy = heavy_columns(self.deviations, point)
        cdef cnp.ndarray slots = np.full(self.model.rows.n_features, -1, np.int32)
        cdef int64_t k
        slots[heavy] = np.arange(len(heavy))
        self.arrays += [heavy, slots]
        self.extra = max(self.extra, len(heavy))
        for k in range(point * self.model.classes, (point + 1) * self.model.classes):
            self.centerings[k].n_heavy, self.centerings[k].heavy = len(heavy), integers(heavy)
            self.centerings[k].slots = <const int32_t*>cnp.PyArray_DATA(slots)
            sum_columns(self.centerings + k, self.model.rows.n_features)
        return 0

    cdef cnp.ndarray totals(self, Deviations deviations):
        cdef Model model = deviations.model
        cdef int64_t k
        cdef Tally tally
        self.prepare(deviations, deviations.tile_rows)
        if not is_plain(deviations):
            self.penalty_coef, self.weight = self.per_row(deviations.penalty_coef), self.per_row(deviations.weight)
        has_vectors = deviations.center is not deviations.zeros or deviations.penalty_grad is not deviations.zeros
        if not (model.rows.sparse and has_vectors):
            return self.run(totals_size(deviations), deviations.n_points)
        for k in range(deviations.n_points):
            self.split_columns(k)
        cdef cnp.ndarray totals = self.run(totals_size(deviations), deviations.n_points)
        for k in range(deviations.n_points * model.classes):
            tally = tallies(deviations, doubles(totals))[k // model.classes]
            add_light_columns(
                self.centerings + k, model.rows.n_features, tally.penalty_coef, tally.weight,
                doubles(totals) + k * model.n_coef,
            )
        return totals


@cython.internal
cdef class SquaredNorms(CenteredSums):
    cdef double* out

    cdef void consume(self, Worker* worker, int64_t position, double* total) noexcept nogil:
        CenteredSums.consume(self, worker, position, total)
        memcpy(self.out + position, worker.squares, worker.tile.count * sizeof(double))


@cython.internal
cdef class UncenteredSums(Pass):
    """About zero, |u|^2 is residual^2 * |row|^2, so all classes and points share one reading of a row.

    The worker's extra space holds all their residuals.
    """

    cdef Deviations deviations
    cdef const double* points  # for sparse rows, column by column

    cdef void consume(self, Worker* worker, int64_t position, double* total) noexcept nogil:
        cdef int64_t count = worker.tile.count, classes = self.model.classes, n_points = self.deviations.n_points, k, i
        cdef Vectors residuals = Vectors(worker.extra, worker.stride, n_points * classes)
        cdef Tally* tally = tallies(self.deviations, total)
        if self.model.rows.sparse:
            interleaved_margins(&worker.tile, self.points, self.model.intercept, residuals)
        else:
            self.model.margins(worker, n_points, self.points, residuals.first)
        for k in range(n_points):
            self.model.apply_loss(worker, SLOPE, 0, count, residuals.first + k * classes * residuals.step)
            tally[k].weight += count
        if self.model.rows.sparse:
            add_interleaved(&worker.tile, residuals, self.model.intercept, total)
        else:
            self.model.add_gradients(worker, 0, count, n_points, residuals.first, total)
        worker.tile.prefetches = False
        worker.tile.kernels.squared_row_norms(&worker.tile, worker.squares)
        if self.model.intercept:
            for i in range(count):
                worker.squares[i] += 1
        for k in range(residuals.count):
            tally[k // classes].squares += weighted_squares(residuals.first + k * residuals.step, worker.squares, count)

    cdef cnp.ndarray totals(self, Deviations deviations):
        cdef int64_t n_coef = deviations.model.n_coef, vectors = deviations.n_points * deviations.model.classes
        self.select_part(deviations, 0, deviations.count)
        self.deviations = deviations
        self.tile_rows = max(
            min(self.tile_rows, round_up(MOST_RESIDUALS // vectors + 1, SHARED_TILE_ROWS)),
            min(SHARED_TILE_ROWS, round_up(SHARED_TILE_ENTRIES // n_coef + 1, MAX_LANES)),
        )
        self.extra = vectors * row_stride(min(self.tile_rows, self.count))
        points = deviations.points.reshape(-1, n_coef).T.copy() if self.model.rows.sparse else deviations.points
        self.points = doubles(points)
        cdef cnp.ndarray totals = self.run(totals_size(deviations), deviations.n_points)
        if self.model.rows.sparse:
            totals[:points.size] = totals[:points.size].reshape(n_coef, -1).T.ravel()
        return totals


cdef bint suits_uncentered(Deviations deviations) except -1:
    return (
        deviations.n_points * deviations.model.classes >= MANY_VECTORS and is_plain(deviations)
        and is_always(deviations.data_coef, 1) and deviations.anchor is None and deviations.center is deviations.zeros
    )


cdef tuple moments_in(Deviations deviations, cnp.ndarray totals):
    """Each point's center, drift and variance, and whether a pass about those means would be no better.

    It turns the sums in `totals` into the drifts.
    """
    cdef int64_t size = deviations.model.n_params, point, start
    cdef double second, squared_drift, variance
    cdef double* drift
    cdef Tally tally
    cdef bint is_accurate = True
    found = []
    for point in range(deviations.n_points):
        start, tally = point * size, tallies(deviations, doubles(totals))[point]
        drift = doubles(totals) + start
        divide(drift, tally.weight or 1, size)
        second, squared_drift = tally.squares / (tally.weight or 1), weighted_sum(drift, drift, size)
        variance = second - squared_drift
        if squared_drift > TOLERATED_DRIFT * variance:
            is_accurate &= is_absorbed(doubles(deviations.center) + start, drift, size)
        # Squares that overflow about zero may not do so about the mean.
        if not isfinite(second) and deviations.center is deviations.zeros:
            is_accurate = False
        # What is left of equal rows is only the rounding of the subtraction.
        if variance < 64 * DBL_EPSILON * second:
            variance = 0
        center = deviations.center if deviations.n_points == 1 else deviations.center[start:start + size]
        found.append((center, totals[start:start + size], variance))
    return found, is_accurate


cdef bint is_absorbed(const double* center, const double* drift, int64_t size) noexcept:
    """Whether no representable center lies nearer to the mean."""
    cdef int64_t j
    for j in range(size):
        if center[j] + drift[j] != center[j]:
            return False
    return True


cdef list accurate_moments(Deviations deviations):
    """Few rows, sparse ones, and many classes or points are much faster about zero, so they try that first."""
    cdef bint is_accurate = False
    found = None
    if suits_uncentered(deviations):
        found, is_accurate = moments_in(deviations, UncenteredSums().totals(deviations))
    elif deviations.model.rows.sparse or deviations.count < PILOTED_ROWS:
        found, is_accurate = moments_in(deviations, CenteredSums().totals(deviations))
    if is_accurate:
        return found
    cdef Deviations trial = deviations.part(0, min(deviations.count, PILOT_ROWS))
    cdef cnp.ndarray totals = CenteredSums().totals(trial)
    moments_in(trial, totals)
    for _ in range(MOST_PASSES):
        add_scaled(doubles(totals), 1, doubles(trial.center), 1, len(trial.center))  # the drifts become the means
        trial = deviations.about(totals[:len(trial.center)])
        totals = CenteredSums().totals(trial)
        found, is_accurate = moments_in(trial, totals)
        if is_accurate:
            break
    return found
