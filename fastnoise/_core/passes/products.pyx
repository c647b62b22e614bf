"""Products with X that solvers are made of. Each is one pass for all classes, and sums over the chosen rows.

X includes the intercept's column of ones. Vectors are flattened like w, and per-row numbers have the shape
(classes, rows). `curvatures` are the rows' weighted second derivatives, or with several classes their
probabilities p, which stand for the matrix `sample_weight * (diag(p) - p p')`.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport sqrt
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy

from ..runtime.arguments cimport doubles, new_array
from .model cimport Model, Worker
from .walk cimport Pass
from ..matrix.row_major cimport point_at
from ..matrix.rows cimport DenseRows
from ..simd.vectors cimport (
    LANES, MAX_LANES, less, load_doubles, maximum, round_up, splat, store, vec, where,
)
from ..matrix.sparse cimport add_interleaved, interleaved_margins
from ..matrix.tile cimport Tile, Vectors
from ..simd.small_sums cimport contiguous
from ..simd.tile_math cimport add_outer_products, add_scaled, weighted_sum

cnp.import_array()

cdef enum:
    SQUARED_TILE_NUMBERS = 2048
    GRAM_TILE_ROWS = 64
    # Rows that store under one column in so many have their outer products formed entry by entry.
    SPARSE_GRAM = 6
    TRANSPOSED_BLOCK = 64


cdef cnp.ndarray transposed(cnp.ndarray matrix, int64_t height, int64_t width):
    """Flat. NumPy takes several times as long if one side is short."""
    cdef cnp.ndarray result = new_array(cnp.NPY_DOUBLE, height * width)
    cdef const double* source = doubles(matrix)
    cdef double* out = doubles(result)
    cdef int64_t top, left, i, j
    for top from 0 <= top < height by TRANSPOSED_BLOCK:
        for left from 0 <= left < width by TRANSPOSED_BLOCK:
            for i in range(top, min(top + TRANSPOSED_BLOCK, height)):
                for j in range(left, min(left + TRANSPOSED_BLOCK, width)):
                    out[j * height + i] = source[i * width + j]
    return result


cdef class Product(Pass):
    """The stages that the products share. They pass each row's numbers on in the worker's residuals."""

    cdef cnp.ndarray vector, factor_array
    cdef const double* v
    cdef const double* factors
    cdef bint interleaved

    def __init__(self, Model model not None, rows=None, vector=None, factors=None):
        self.select(model, rows)
        self.interleaved = model.rows.sparse and model.classes > 1
        if vector is not None:
            self.vector = contiguous(vector, model.n_params)
            if self.interleaved:
                self.vector = transposed(self.vector, model.classes, model.n_coef)
        if factors is not None:
            self.factor_array = contiguous(factors, model.classes * self.count)
        self.v, self.factors = doubles(self.vector), doubles(self.factor_array)

    cdef inline Vectors residuals(self, Worker* worker) noexcept nogil:
        return Vectors(worker.residuals, worker.stride, self.model.classes)

    cdef inline void multiply(self, Worker* worker) noexcept nogil:
        if self.interleaved:
            interleaved_margins(&worker.tile, self.v, self.model.intercept, self.residuals(worker))
        else:
            self.model.margins(worker, 1, self.v, worker.residuals)

    cdef inline void fetch_factors(self, Worker* worker, int64_t position, double* out) noexcept nogil:
        cdef int64_t size = worker.tile.count * sizeof(double), k
        for k in range(self.model.classes):
            memcpy(out + k * worker.stride, self.factors + k * self.count + position, size)

    cdef inline void add(self, Worker* worker, double* total) noexcept nogil:
        if self.interleaved:
            add_interleaved(&worker.tile, self.residuals(worker), self.model.intercept, total)
        else:
            self.model.add_gradients(worker, 0, worker.tile.count, 1, worker.residuals, total)

    def sums(self):
        cdef cnp.ndarray totals = self.run(self.model.n_params)
        if self.interleaved:
            return transposed(totals, self.model.n_coef, self.model.classes)
        return totals[:self.model.n_params]


@cython.final
cdef class Margins(Product):
    """X vector."""

    cdef double* out

    cdef void consume(self, Worker* worker, int64_t position, double* total) noexcept nogil:
        cdef int64_t size = worker.tile.count * sizeof(double), k
        self.multiply(worker)
        for k in range(self.model.classes):
            memcpy(self.out + k * self.count + position, worker.residuals + k * worker.stride, size)

    def per_row(self):
        cdef cnp.ndarray margins = new_array(cnp.NPY_DOUBLE, self.model.classes, self.count)
        self.out = doubles(margins)
        self.run(0)
        return margins


def times(cnp.ndarray matrix not None, vector):
    """A float64 matrix times a vector. BLAS would round differently for each number of its threads."""
    return Margins(Model(DenseRows(matrix)), None, vector).per_row()[0]


@cython.final
cdef class Combination(Product):
    """X' factors."""

    cdef void consume(self, Worker* worker, int64_t position, double* total) noexcept nogil:
        self.fetch_factors(worker, position, worker.residuals)
        self.add(worker, total)


@cython.final
cdef class ColumnSquares(Product):
    """X' factors, with each entry of X squared."""

    cdef void make_room_for_squares(self) noexcept:
        cdef int64_t width = self.model.rows.n_features
        if self.model.rows.sparse:
            # A sparse loader has room to copy a tile's entries.
            self.extra = self.model.rows.scratch_size(self.tile_rows, False) // sizeof(double)
        else:
            self.tile_rows = min(self.tile_rows, round_up(SQUARED_TILE_NUMBERS // (width + 1) + 1, MAX_LANES))
            self.extra = self.tile_rows * (width + 1)

    cdef void square_tile(self, Worker* worker) noexcept nogil:
        """Point the tile at the squares of its entries."""
        cdef Tile* tile = &worker.tile
        cdef double* squares = worker.extra
        cdef const double* values = tile.values
        cdef int64_t i
        if self.model.rows.sparse:
            for i in range(tile.starts[tile.count]):
                squares[i] = values[i] * values[i]
            tile.values = squares
            return
        squares += self.tile_rows
        tile.kernels.expand(tile, squares, tile.n_features)
        for i in range(tile.count * tile.n_features):
            squares[i] *= squares[i]
        point_at(tile, squares, tile.count, <const char**>worker.extra)

    cdef void consume(self, Worker* worker, int64_t position, double* total) noexcept nogil:
        self.fetch_factors(worker, position, worker.residuals)
        self.square_tile(worker)
        self.add(worker, total)

    def sums(self):
        self.make_room_for_squares()
        return Product.sums(self)


cdef inline void curve_softmax(const double* probabilities, vec weights, Vectors moves) noexcept nogil:
    """Multiply a vector of rows' moves by their matrices. The likeliest class's move would cancel, so it goes first."""
    cdef vec top = splat(-1), base = splat(0), mean = splat(0), p
    cdef int64_t at
    for at from 0 <= at < moves.count * moves.step by moves.step:
        p = load_doubles(probabilities + at)
        base, top = where(less(top, p), load_doubles(moves.first + at), base), maximum(top, p)
    for at from 0 <= at < moves.count * moves.step by moves.step:
        mean += load_doubles(probabilities + at) * (load_doubles(moves.first + at) - base)
    for at from 0 <= at < moves.count * moves.step by moves.step:
        p = load_doubles(probabilities + at)
        store(moves.first + at, weights * p * (load_doubles(moves.first + at) - base - mean))


@cython.final
cdef class HessianProduct(Product):
    """X' curvatures X vector, with the curvatures as factors."""

    cdef void consume(self, Worker* worker, int64_t position, double* total) noexcept nogil:
        cdef int64_t i
        self.multiply(worker)
        if self.model.classes == 1:
            self.model.scale_residuals(worker, self.factors + position)
        else:
            self.fetch_factors(worker, position, worker.spare)
            for i from 0 <= i < worker.tile.count by LANES:
                curve_softmax(
                    worker.spare + i,
                    load_doubles(worker.sample_weights + i) if self.model.sample_weights else splat(1),
                    Vectors(worker.residuals + i, worker.stride, self.model.classes),
                )
        self.add(worker, total)


cdef void add_sparse_products(Tile* tile, const double* factors, bint intercept, int64_t step,
                              double* total) noexcept nogil:
    """Each product of two entries of a row goes to one side of the diagonal."""
    cdef const int32_t* columns = tile.columns
    cdef const double* values = tile.values
    cdef int64_t row, stop, a, b
    cdef double* line
    cdef double scale
    for row in range(tile.count):
        stop = tile.starts[row + 1]
        for a in range(tile.starts[row], stop):
            scale, line = factors[row] * values[a], total + columns[a] * step
            for b in range(a, stop):
                line[columns[b]] += scale * values[b]
            if intercept:
                line[tile.n_features] += scale
    if intercept:
        total[tile.n_features * step + tile.n_features] += weighted_sum(factors, NULL, tile.count)


cdef bint any_below_zero(const double* values, int64_t count) noexcept nogil:
    cdef int64_t negatives = 0, i
    for i in range(count):
        negatives += values[i] < 0
    return negatives > 0


def is_mostly_zero(Model model not None):
    """Whether `Grams` works on the stored entries alone."""
    return model.rows.sparse and SPARSE_GRAM * model.rows.entries_per_row < model.n_coef


@cython.final
cdef class Grams(Product):
    """X' diag(curvatures) X; with several classes, one matrix for each pair j < k, weighted by p[j] p[k]."""

    cdef int64_t step
    cdef bint by_entry, has_negatives

    cdef void consume(self, Worker* worker, int64_t position, double* total) noexcept nogil:
        cdef int64_t count = worker.tile.count, stride = worker.stride, j, k, i
        cdef const double* p = worker.spare
        if not self.by_entry:
            worker.tile.kernels.expand(&worker.tile, worker.extra, self.step)
            if self.model.intercept:
                for i in range(count):
                    worker.extra[i * self.step + worker.tile.n_features] = 1
        if self.model.classes == 1:
            self.add_gram(worker, self.factors + position, total)
            return
        self.fetch_factors(worker, position, worker.spare)
        for j in range(self.model.classes):
            for k in range(j + 1, self.model.classes):
                for i in range(count):
                    worker.residuals[i] = p[j * stride + i] * p[k * stride + i]
                if self.model.sample_weights:
                    for i in range(count):
                        worker.residuals[i] *= worker.sample_weights[i]
                self.add_gram(worker, worker.residuals, total)
                total += self.step * self.step

    cdef void add_gram(self, Worker* worker, const double* factors, double* total) noexcept nogil:
        if self.by_entry:
            add_sparse_products(&worker.tile, factors, self.model.intercept, self.step, total)
            return
        # The kernel takes roots of the factors, so negative ones, which a Hessian never has, are summed apart.
        cdef int64_t size = self.step * self.step
        cdef double* scaled = worker.extra + self.tile_rows * self.step
        add_outer_products(scaled, self.scale_rows(worker, factors, 1, scaled), self.step, total)
        if self.has_negatives:
            add_outer_products(scaled, self.scale_rows(worker, factors, -1, scaled), self.step, total + size)

    cdef inline int64_t scale_rows(self, Worker* worker, const double* factors, double sign,
                                   double* out) noexcept nogil:
        """Write the rows whose factors have this sign, or are NaN, times their roots. Returns how many they are."""
        cdef int64_t step = self.step, count = 0, i, j
        cdef const double* rows = worker.extra
        cdef double root
        for i in range(worker.tile.count):
            root = sqrt(abs(factors[i]))
            for j from 0 <= j < step by LANES:
                store(out + count * step + j, root * load_doubles(rows + i * step + j))
            count += not sign * factors[i] <= 0
        return count

    def matrices(self):
        cdef int64_t classes = self.model.classes, pairs = max(1, classes * (classes - 1) // 2)
        cdef int64_t span = self.model.n_coef, step = round_up(span, MAX_LANES), pair, i, j
        cdef double entries = self.model.rows.entries_per_row + 1, products = step * step / 8.0
        self.step, self.by_entry = step, is_mostly_zero(self.model)
        if self.by_entry:
            products = entries * entries
        else:
            self.tile_rows, self.extra = GRAM_TILE_ROWS, 2 * (GRAM_TILE_ROWS * step + MAX_LANES)
            self.has_negatives = classes == 1 and any_below_zero(self.factors, self.count)
        cdef int64_t size = pairs * step * step
        cdef cnp.ndarray totals = self.run(size << self.has_negatives, 1 + pairs * products / (classes * (entries + 8)))
        if self.has_negatives:
            add_scaled(doubles(totals), 1, doubles(totals) + size, -1, size)
        cdef cnp.ndarray result = new_array(cnp.NPY_DOUBLE, pairs * span, span)
        cdef const double* total
        cdef double* out
        for pair in range(pairs):
            total, out = doubles(totals) + pair * step * step, doubles(result) + pair * span * span
            for i in range(span):
                for j in range(i, span):
                    out[i * span + j] = out[j * span + i] = (
                        total[i * step + j] + (total[j * step + i] if self.by_entry and j > i else 0)
                    )
        return result.reshape(pairs, span, span)


cdef double sparse_form(Tile* tile, int64_t row, const double* matrix, bint intercept) noexcept nogil:
    cdef int64_t span = tile.n_features + intercept, a, b
    cdef const double* line
    cdef double form = matrix[span * span - 1] / 2 if intercept else 0, half
    for a in range(tile.starts[row], tile.starts[row + 1]):
        line = matrix + tile.columns[a] * span
        half = tile.values[a] * line[tile.columns[a]] / 2 + (line[span - 1] if intercept else 0)
        for b in range(tile.starts[row], a):
            half += tile.values[b] * line[tile.columns[b]]
        form += tile.values[a] * half
    return 2 * form


@cython.final
cdef class QuadraticForms(Product):
    """x' matrix x for each row x of a model with one class, and a symmetric matrix."""

    cdef const double* matrix
    cdef double* out

    cdef void consume(self, Worker* worker, int64_t position, double* total) noexcept nogil:
        cdef int64_t count = worker.tile.count, width = worker.tile.n_features, stride = worker.stride, i, j
        cdef double* forms = self.out + position
        cdef double* images = worker.extra + self.tile_rows * width
        if self.model.rows.sparse:
            for i in range(count):
                forms[i] = sparse_form(&worker.tile, i, self.matrix, self.model.intercept)
            return
        worker.tile.kernels.expand(&worker.tile, worker.extra, width)
        self.model.margins(worker, self.model.n_coef, self.matrix, images)
        for i in range(count):
            forms[i] = images[width * stride + i] if self.model.intercept else 0
        for j in range(width):
            for i in range(count):
                forms[i] += worker.extra[i * width + j] * images[j * stride + i]

    def of(self, matrix):
        cdef int64_t span = self.model.n_coef
        cdef cnp.ndarray entries = contiguous(matrix, span * span), forms = new_array(cnp.NPY_DOUBLE, self.count)
        if not self.model.rows.sparse:
            self.tile_rows = min(self.tile_rows, GRAM_TILE_ROWS)
            self.extra = 2 * span * (round_up(self.tile_rows, MAX_LANES) + MAX_LANES)
        self.matrix, self.out = doubles(entries), doubles(forms)
        self.run(0, 1 + self.model.rows.entries_per_row / 4)
        return forms
