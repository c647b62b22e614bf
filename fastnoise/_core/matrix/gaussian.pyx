"""Gaussian rows and their targets, generated from their row numbers and never stored."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from ..runtime.arguments cimport doubles
from .column_major cimport COLUMN_MAJOR
from ..random.philox cimport philox
from .rows cimport Request, Rows, copy_rows, copy_size, row_number
from ..simd.vectors cimport (
    LANES,
    MAX_LANES,
    as_doubles,
    as_words,
    less,
    less_signed,
    load_doubles,
    load_words,
    round_up,
    splat,
    splat_word,
    square_root,
    store,
    store_words,
    uvec,
    vec,
    where,
)
from .tile cimport Tile
from ..simd.vector_math cimport exp, log

import numpy as np

cnp.import_array()

cdef enum:
    VECTORS = 4
    BLOCK = 32  # VECTORS of the widest vectors
    TILE_NUMBERS = 2048


cdef inline vec open_fraction(uvec word) noexcept nogil:
    """Uniform on (0, 1), from the top 42 bits."""
    return as_doubles(word >> 22 << 10 | splat_word(0x3FF0000000000200ULL)) - 1.0


cdef inline void box_muller(double* first, double* second, int64_t count) noexcept nogil:
    """Turn the words at `first` into pairs of normals: 42 bits give the radius and 22 the direction."""
    cdef uvec word, swap
    cdef vec radius, t, z, sine, cosine
    cdef int64_t i
    for i from 0 <= i < count by LANES:
        store(second + i, square_root(-2.0 * log(open_fraction(load_words(first + i)))))
    for i from 0 <= i < count by LANES:
        word = load_words(first + i)
        radius = load_doubles(second + i)
        # An angle within 45 degrees of the first axis; two more bits choose among the four half-axes.
        t = as_doubles(word << 44 >> 12 | splat_word(0x3FF0000080000000ULL))
        t = (t - 1.5) * 1.5707963267948966
        z = t * t
        sine = (-1.0 / 6 + z * (1.0 / 120)) + z * z * (
            -1.0 / 5040 + z * (1.0 / 362880 + z * (-1.0 / 39916800 + z * (1.0 / 6227020800.0)))
        )
        cosine = (-1.0 / 2 + z * (1.0 / 24)) + z * z * (
            -1.0 / 720 + z * (1.0 / 40320 + z * (-1.0 / 3628800 + z * (1.0 / 479001600)))
        )
        radius = as_doubles(as_words(radius) | word >> 20 << 63)
        sine = radius * (t + t * z * sine)
        cosine = radius * (1.0 + z * cosine)
        swap = less_signed(word << 42, splat_word(0))
        store(first + i, where(swap, sine, cosine))
        store(second + i, where(swap, cosine, sine))


cdef inline void combine(const double* columns, int64_t step, const double* weights, int64_t begin, int64_t end,
                         double* out) noexcept nogil:
    """out = the weighted sum of columns `begin` to `end`. It may be one of them."""
    cdef vec[VECTORS] sums
    cdef int64_t first, j
    cdef int v
    for first from 0 <= first < step by VECTORS * LANES:
        for v in range(VECTORS):
            sums[v] = splat(0)
        for j in range(begin, end):
            for v in range(VECTORS):
                sums[v] += weights[j] * load_doubles(columns + j * step + first + v * LANES)
        for v in range(VECTORS):
            store(out + first + v * LANES, sums[v])


@cython.final
cdef class GaussianRows(Rows):
    """Rows `first` to `first + n` of the population `factor @ z`, for a lower triangular or 1-D `factor`.

    A target is `row @ w_true` plus normal noise, or without `noise_std`, a logistic label of -1 or 1.
    """

    cdef cnp.ndarray factor_array, target_array
    cdef const double* factor
    cdef const double* target_weights
    cdef uint64_t key, first
    cdef int64_t columns
    cdef bint diagonal, labelled

    def __init__(self, uint64_t key, int64_t first, int64_t n, factor, w_true, noise_std=None):
        self.key, self.first, self.n, self.labelled = key, first, n, noise_std is None
        self.factor_array = np.array(factor, np.float64, order="C")
        self.target_array = np.append(np.asarray(w_true, np.float64), noise_std or 0.0)
        self.factor, self.target_weights = doubles(self.factor_array), doubles(self.target_array)
        self.n_features, self.diagonal = len(w_true), self.factor_array.ndim == 1
        # A word makes two columns. The noise takes one more column, and a label one more word.
        self.columns = round_up(round_up(self.n_features, 2) + 1 if self.labelled else self.n_features + 1, 4)
        self.entries_per_row = self.n_features * (8 if self.diagonal else 8 + self.n_features / 8)
        self.tile_rows = self.gather_rows = min(max(TILE_NUMBERS // self.columns & -BLOCK, BLOCK), 256)

    cdef size_t scratch_size(self, int64_t rows, bint gather) noexcept nogil:
        return (self.columns + 1) * round_up(rows, BLOCK) * sizeof(double) + copy_size(rows, self.n_features)

    cdef void load(self, Tile* tile, Request* request, char* scratch, double* targets) noexcept nogil:
        cdef int64_t step = round_up(request.count, BLOCK), width = self.n_features, i, j
        cdef double* columns = <double*>scratch
        cdef double* spare = columns + self.columns * step
        cdef uvec[VECTORS] low, high
        cdef vec margin
        cdef int v
        for i in range(request.count):
            (<uint64_t*>spare)[i] = self.first + row_number(request, i)
        for i in range(request.count, step):
            spare[i] = 0
        for j in range(0, self.columns, 4):
            for i from 0 <= i < step by VECTORS * LANES:
                for v in range(VECTORS):
                    low[v], high[v] = load_words(spare + i + v * LANES), splat_word(j // 4)
                philox(self.key, low, high, VECTORS)
                for v in range(VECTORS):
                    store_words(columns + j * step + i + v * LANES, low[v])
                    store_words(columns + (j + 2) * step + i + v * LANES, high[v])
        for j in range(0, width + (not self.labelled), 2):
            box_muller(columns + j * step, columns + (j + 1) * step, step)
        for j in range(width - 1, -1, -1):
            if self.diagonal:
                combine(columns, step, self.factor, j, j + 1, columns + j * step)
            else:
                combine(columns, step, self.factor + j * width, 0, j + 1, columns + j * step)
        combine(columns, step, self.target_weights, 0, width + (not self.labelled), spare)
        for i from 0 <= i < request.count by LANES:
            margin = load_doubles(spare + i)
            if self.labelled:
                margin = open_fraction(load_words(columns + round_up(width, 2) * step + i)) * (1.0 + exp(-margin))
                margin = where(less(margin, splat(1)), splat(1), splat(-1))
            store(targets + i, margin)
        if request.indices or request.count % MAX_LANES:
            request.first, request.indices = 0, NULL
            copy_rows(tile, scratch, sizeof(double), step * sizeof(double), False, request, <char*>(spare + step))
        else:
            tile.kernels, tile.count, tile.is_float32 = &COLUMN_MAJOR, request.count, False
            tile.first_column, tile.column_step, tile.ahead_step = scratch, step * sizeof(double), 0
