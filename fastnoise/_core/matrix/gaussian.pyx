"""Gaussian rows and their targets, generated from their row numbers and never stored.

A tile is made in place, in columns, so that each stage is a vector loop down the rows:

    row numbers --Philox--> random words --Box-Muller--> normals z --factor--> x --w_true, noise--> target

Philox's counter is the row's number and the number of a group of four columns. It gives two words, and each word two
normals. A row therefore depends on the key and its number alone, however rows are cut into tiles. These bits are a
stored format: changing a stage changes every seeded result.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from ..random.philox cimport philox
from ..runtime.arguments cimport doubles
from ..simd.vector_math cimport exp, log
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
from .column_major cimport COLUMN_MAJOR, Strided
from .rows cimport Request, Rows, copy_rows, copy_size, row_number
from .tile cimport Tile

import numpy as np

cnp.import_array()

cdef enum:
    VECTORS = 4          # at a time, to cover the latency of Philox's multiplications
    BLOCK = 32           # rows: VECTORS of the widest vectors
    TILE_NUMBERS = 2048  # half of L1
    MOST_ROWS = 256

# One tile's working space. Each column has `step` rows.
cdef struct Scratch:
    int64_t step
    double* columns
    uint64_t* row_numbers
    double* margins
    char* row_major  # for `copy_rows`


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
    cdef int64_t n_columns
    cdef bint diagonal, labelled

    def __init__(self, uint64_t key, int64_t first, int64_t n, factor, w_true, noise_std=None):
        self.key, self.first, self.n, self.labelled = key, first, n, noise_std is None
        self.factor_array = np.array(factor, np.float64, order="C")
        self.target_array = np.append(np.asarray(w_true, np.float64), noise_std or 0.0)
        self.factor, self.target_weights = doubles(self.factor_array), doubles(self.target_array)
        self.n_features, self.diagonal = len(w_true), self.factor_array.ndim == 1
        # A word makes two columns. The noise takes one more column, and a label one more word.
        self.n_columns = round_up(round_up(self.n_features, 2) + 1 if self.labelled else self.n_features + 1, 4)
        self.entries_per_row = self.n_features * (8 if self.diagonal else 8 + self.n_features / 8)
        self.tile_rows = self.gather_rows = min(max(TILE_NUMBERS // self.n_columns & -BLOCK, BLOCK), MOST_ROWS)

    cdef size_t scratch_size(self, int64_t rows, bint gather) noexcept nogil:
        return (self.n_columns + 2) * round_up(rows, BLOCK) * sizeof(double) + copy_size(rows, self.n_features)

    cdef inline Scratch divide(self, char* memory, int64_t rows) noexcept nogil:
        cdef Scratch scratch
        scratch.step, scratch.columns = round_up(rows, BLOCK), <double*>memory
        scratch.row_numbers = <uint64_t*>(scratch.columns + self.n_columns * scratch.step)
        scratch.margins = <double*>(scratch.row_numbers + scratch.step)
        scratch.row_major = <char*>(scratch.margins + scratch.step)
        return scratch

    cdef inline void draw_words(self, Scratch scratch, Request* request) noexcept nogil:
        """Fill every other column."""
        cdef uvec[VECTORS] low, high
        cdef int64_t i, j
        cdef int v
        for i in range(request.count):
            scratch.row_numbers[i] = self.first + row_number(request, i)
        for i in range(request.count, scratch.step):
            scratch.row_numbers[i] = 0
        for j in range(0, self.n_columns, 4):
            for i from 0 <= i < scratch.step by VECTORS * LANES:
                for v in range(VECTORS):
                    low[v], high[v] = load_words(scratch.row_numbers + i + v * LANES), splat_word(j // 4)
                philox(self.key, low, high, VECTORS)
                for v in range(VECTORS):
                    store_words(scratch.columns + j * scratch.step + i + v * LANES, low[v])
                    store_words(scratch.columns + (j + 2) * scratch.step + i + v * LANES, high[v])

    cdef void load(self, Tile* tile, Request* request, char* memory, double* targets) noexcept nogil:
        cdef Scratch scratch = self.divide(memory, request.count)
        cdef int64_t step = scratch.step, n_features = self.n_features, i, j
        cdef int64_t n_normals = n_features + (not self.labelled)
        cdef double* columns = scratch.columns
        cdef const double* label_words = columns + round_up(n_features, 2) * step
        cdef vec target
        self.draw_words(scratch, request)
        for j in range(0, n_normals, 2):
            box_muller(columns + j * step, columns + (j + 1) * step, step)
        # The last column first, since each needs the normals of those before it.
        for j in reversed(range(n_features)):
            if self.diagonal:
                combine(columns, step, self.factor, j, j + 1, columns + j * step)
            else:
                combine(columns, step, self.factor + j * n_features, 0, j + 1, columns + j * step)
        combine(columns, step, self.target_weights, 0, n_normals, scratch.margins)
        for i from 0 <= i < request.count by LANES:
            target = load_doubles(scratch.margins + i)
            if self.labelled:
                target = open_fraction(load_words(label_words + i)) * (1.0 + exp(-target))
                target = where(less(target, splat(1)), splat(1), splat(-1))
            store(targets + i, target)
        cdef Strided made = Strided(<const char*>columns, sizeof(double), step * sizeof(double), False)
        if request.indices or request.count % MAX_LANES:
            copy_rows(tile, &made, NULL, request.count, scratch.row_major)
        else:
            tile.kernels, tile.count, tile.is_float32 = &COLUMN_MAJOR, request.count, False
            tile.first_column, tile.column_step, tile.prefetches = made.first, made.column_step, False
