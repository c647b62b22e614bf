"""Kernels for columns that are contiguous. Vectors run down the rows, and a tile has whole vectors of them."""

from libc.stdint cimport int64_t
from libc.string cimport memset

from ..simd.vectors cimport (
    LANES,
    MAX_LANES,
    add_to,
    load,
    load_doubles,
    prefetch,
    real,
    round_up,
    splat,
    store,
    sum_each,
    sum_lanes,
    vec,
)
from .tile cimport Kernels, Terms, Tile, Vectors


cdef enum:
    GROUP = 4 + 4 * (LANES // 8)  # columns at a time, as registers allow
    COLUMN_LEAD = 16
    SLAB_NUMBERS = 1 << 15  # many vectors of weights meet so much of a tile at a time, while it is in cache

# How many bytes past each vector to prefetch, and whether for every column or only for every other one.
cdef struct Prefetcher:
    int64_t offset
    bint every


cdef inline const real* column(const real* first, Tile* tile, int64_t j) noexcept nogil:
    return <const real*>(<const char*>first + j * tile.column_step)


cdef inline Prefetcher plan_ahead(Tile* tile, int item_size) noexcept nogil:
    """The next tile, half in each of two readings; or, if a tile does not stay in cache, its own next columns.

    A vector may straddle two cache lines. The first came with the vector before it, so its end is what is missing.
    """
    cdef int64_t end = (LANES - 1) * item_size
    if tile.uncached:
        return Prefetcher(COLUMN_LEAD * tile.column_step + end, True)
    return Prefetcher((tile.count * item_size if tile.ahead_step else 0) + end, tile.ahead_step > 1)


cdef inline void look_ahead(Prefetcher ahead, const real** columns, int count, int half, int64_t row) noexcept nogil:
    cdef int c
    for c in range(count):
        if c % 2 == half or ahead.every:
            prefetch(<const char*>(columns[c] + row) + ahead.offset)


cdef inline void dot_columns(const real* first, Tile* tile, int64_t j, int count, const double* w,
                             double* out) noexcept nogil:
    cdef const real* columns[MAX_LANES]
    cdef vec[MAX_LANES] weights
    cdef vec total, values
    cdef Prefetcher ahead = plan_ahead(tile, sizeof(real))
    cdef int64_t rows = tile.count, i
    cdef int c
    for c in range(count):
        columns[c] = column(first, tile, j + c)
        weights[c] = splat(w[j + c] if w else 0)
    for i from 0 <= i < rows by LANES:
        total = load_doubles(out + i)
        for c in range(count):
            values = load(columns[c] + i)
            if w:
                total += weights[c] * values
            else:
                total += values * values
        store(out + i, total)
        look_ahead(ahead, columns, count, 0, i)


cdef inline void add_products(const real* first, Tile* tile, int64_t start, int64_t stop, const double* w,
                              double* out) noexcept nogil:
    """Add each row's columns `start` to `stop`, times those of `w`; without `w`, times themselves."""
    while start + GROUP <= stop:
        dot_columns(first, tile, start, GROUP, w, out)
        start += GROUP
    while start + 2 <= stop:
        dot_columns(first, tile, start, 2, w, out)
        start += 2
    if start < stop:
        dot_columns(first, tile, start, 1, w, out)


cdef enum Mode:
    SUM_ONLY, PLAIN, GENERAL


cdef inline void sum_columns(const real* first, Tile* tile, int64_t j, int count, const Terms* terms, Mode mode,
                             double* total, double* squares) noexcept nogil:
    cdef const real* columns[MAX_LANES]
    cdef vec[MAX_LANES] shifts, sums, column_squares
    cdef vec scale, share, weight, deviation, row_squares
    cdef Prefetcher ahead = plan_ahead(tile, sizeof(real))
    cdef const double* offsets = terms.centre.offset + j if mode == GENERAL else NULL
    cdef int64_t rows = tile.count, i
    cdef int c
    for c in range(count):
        columns[c] = column(first, tile, j + c)
        shifts[c] = splat(0 if mode == SUM_ONLY else terms.centre.shift[j + c])
        sums[c] = column_squares[c] = splat(0)
    for i from 0 <= i < rows by LANES:
        scale = load_doubles(terms.scale + i)
        if mode == GENERAL:
            share, weight, row_squares = load_doubles(terms.share + i), load_doubles(terms.weight + i), splat(-0.0)
        for c in range(count):
            deviation = scale * load(columns[c] + i) - shifts[c]
            if mode == GENERAL:
                deviation += share * offsets[c]
                sums[c] += weight * deviation
                row_squares += deviation * deviation
            else:
                sums[c] += deviation
                column_squares[c] += deviation * deviation
        if mode == GENERAL:
            add_to(squares + i, row_squares)
        look_ahead(ahead, columns, count, 1, i)
    if count >= LANES:
        for c from 0 <= c < count by LANES:
            add_to(total + j + c, sum_each(sums + c))
    else:
        for c in range(count):
            total[j + c] += sum_lanes(sums[c])
    if mode == PLAIN:
        for c in range(1, count):
            column_squares[0] += column_squares[c]
        squares[0] += sum_lanes(column_squares[0])


cdef inline void sum_all(const real* first, Tile* tile, int64_t start, int64_t stop, Terms terms, Mode mode,
                         double* total, double* squares) noexcept nogil:
    while start + GROUP <= stop:
        sum_columns(first, tile, start, GROUP, &terms, mode, total, squares)
        start += GROUP
    while start + 2 <= stop:
        sum_columns(first, tile, start, 2, &terms, mode, total, squares)
        start += 2
    if start < stop:
        sum_columns(first, tile, start, 1, &terms, mode, total, squares)


cdef inline void reduce(Tile* tile, int64_t start, int64_t stop, Terms terms, Mode mode, double* total,
                        double* squares) noexcept nogil:
    if tile.is_float32:
        sum_all(<const float*>tile.first_column, tile, start, stop, terms, mode, total, squares)
    else:
        sum_all(<const double*>tile.first_column, tile, start, stop, terms, mode, total, squares)


cdef inline void multiply(Tile* tile, int64_t start, int64_t stop, const double* w, double* out) noexcept nogil:
    if start == 0:
        memset(out, 0, tile.count * sizeof(double))
    if tile.is_float32:
        add_products(<const float*>tile.first_column, tile, start, stop, w, out)
    else:
        add_products(<const double*>tile.first_column, tile, start, stop, w, out)


cdef inline int64_t slab_width(Tile* tile) noexcept nogil:
    return round_up(SLAB_NUMBERS // tile.count + 1, MAX_LANES) if tile.uncached else tile.n_features


cdef inline void expand(const real* first, Tile* tile, double* out, int64_t step) noexcept nogil:
    """A few columns at a time: their cache lines serve all the rows, and each row gets a whole line."""
    cdef int64_t whole = tile.n_features & -MAX_LANES, start, i, j
    for start from 0 <= start < whole by MAX_LANES:
        for i in range(tile.count):
            for j in range(MAX_LANES):
                out[i * step + start + j] = column(first, tile, start + j)[i]
            if tile.uncached:
                prefetch(column(first, tile, start + COLUMN_LEAD + i % MAX_LANES) + i)
    for j in range(whole, tile.n_features):
        for i in range(tile.count):
            out[i * step + j] = column(first, tile, j)[i]


cdef void any_margins(Tile* tile, int64_t _begin, int64_t _end, Vectors w, Vectors out) noexcept nogil:
    cdef int64_t slab = slab_width(tile), start, k
    for start from 0 <= start < tile.n_features by slab:
        for k in range(w.count):
            multiply(tile, start, min(start + slab, tile.n_features), w.first + k * w.step, out.first + k * out.step)


cdef void any_lengths(Tile* tile, double* out) noexcept nogil:
    multiply(tile, 0, tile.n_features, NULL, out)


cdef void any_add_rows(Tile* tile, int64_t _begin, int64_t _end, Vectors scales, Vectors totals) noexcept nogil:
    cdef int64_t slab = slab_width(tile), start, k
    for start from 0 <= start < tile.n_features by slab:
        for k in range(totals.count):
            reduce(
                tile, start, min(start + slab, tile.n_features), Terms(scales.first + k * scales.step, NULL, NULL, NULL),
                SUM_ONLY, totals.first + k * totals.step, NULL,
            )


cdef void any_deviate(Tile* tile, const Terms* terms, double* total, double* squares) noexcept nogil:
    if terms.share:
        reduce(tile, 0, tile.n_features, terms[0], GENERAL, total, squares)
    else:
        reduce(tile, 0, tile.n_features, terms[0], PLAIN, total, squares)


cdef void any_expand(Tile* tile, double* out, int64_t step) noexcept nogil:
    if tile.is_float32:
        expand(<const float*>tile.first_column, tile, out, step)
    else:
        expand(<const double*>tile.first_column, tile, out, step)


COLUMN_MAJOR = Kernels(any_margins, NULL, any_lengths, any_add_rows, NULL, any_deviate, any_expand)
