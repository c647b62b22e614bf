"""Kernels for columns that are contiguous. Vectors run down the rows, and a tile has whole vectors of them.

    columns   j .. j + GROUP      Both kernels take a GROUP of columns down the whole tile, then the next.
               | | | | | | |      `dot_columns` adds each row's products to `out`, a vector of rows at a time.
               | | | | | | |      `sum_columns` keeps a vector of sums for each column, and adds up their lanes
               v v v v v v v      at the bottom. Its `Mode` says what else it finds.

As in row_major.pyx, `count`, `mode` and a NULL `w` are constants at each call, which specialise the inline functions.
A single row has no vector here, so `margin` and `add_row` are missing: loaders copy gathered rows with `copy_columns`.
"""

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
from .tile cimport Kernels, Terms, Tile, Vectors, fetches_whole_tile


cdef enum:
    GROUP = 4 + 4 * (LANES // 8)  # columns at a time, as registers allow
    LEAD_COLUMNS = 16  # far enough ahead to cover the latency of memory
    SLAB_NUMBERS = 1 << 15  # many vectors of weights meet so much of a tile at a time, while it is in cache

# How many bytes past each vector to prefetch, and whether for every column or only for every other one.
cdef struct Lead:
    int64_t offset
    bint every


cdef inline const real* column(const real* first, Tile* tile, int64_t j) noexcept nogil:
    return <const real*>(<const char*>first + j * tile.column_step)


cdef inline Lead plan_ahead(Tile* tile, int item_size) noexcept nogil:
    """The next tile, half in each of two readings; or, if a tile does not stay in cache, its own next columns.

    A vector may straddle two cache lines. The first came with the vector before it, so its end is what is missing.
    """
    cdef int64_t end = (LANES - 1) * item_size
    if tile.uncached:
        return Lead(LEAD_COLUMNS * tile.column_step + end, True)
    return Lead((tile.count * item_size if tile.prefetches else 0) + end, fetches_whole_tile(tile))


cdef inline void look_ahead(Lead ahead, const real** columns, int count, int half, int64_t row) noexcept nogil:
    cdef int c
    for c in range(count):
        if c % 2 == half or ahead.every:
            prefetch(<const char*>(columns[c] + row) + ahead.offset)


cdef inline void dot_columns(const real* first, Tile* tile, int64_t j, int count, const double* w,
                             double* out) noexcept nogil:
    cdef const real* columns[MAX_LANES]
    cdef vec[MAX_LANES] weights
    cdef vec total, values
    cdef Lead ahead = plan_ahead(tile, sizeof(real))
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


# Sums of scaled rows; of deviations in the plain case of `Terms`, with their squares' sum; or with each row's square.
cdef enum Mode:
    SUM_ONLY, PLAIN, GENERAL


cdef inline void sum_columns(const real* first, Tile* tile, int64_t j, int count, const Terms* terms, Mode mode,
                             double* total, double* squares) noexcept nogil:
    cdef const real* columns[MAX_LANES]
    cdef vec[MAX_LANES] centers, sums, column_squares
    cdef vec data_coef, penalty_coef, weight, deviation, row_squares
    cdef Lead ahead = plan_ahead(tile, sizeof(real))
    cdef const double* penalty_grad = terms.centering.penalty_grad + j if mode == GENERAL else NULL
    cdef int64_t rows = tile.count, i
    cdef int c
    for c in range(count):
        columns[c] = column(first, tile, j + c)
        centers[c] = splat(0 if mode == SUM_ONLY else terms.centering.center[j + c])
        sums[c] = column_squares[c] = splat(0)
    for i from 0 <= i < rows by LANES:
        data_coef = load_doubles(terms.data_coef + i)
        if mode == GENERAL:
            penalty_coef, weight = load_doubles(terms.penalty_coef + i), load_doubles(terms.weight + i)
            row_squares = splat(-0.0)
        for c in range(count):
            deviation = data_coef * load(columns[c] + i) - centers[c]
            if mode == GENERAL:
                deviation += penalty_coef * penalty_grad[c]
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


cdef inline void copy_strips(const real* first, int64_t row_step, int64_t column_step, const int64_t* indices,
                             int64_t n_features, Vectors out) noexcept nogil:
    """A few columns at a time: their cache lines serve all the rows, and each row gets a whole line."""
    cdef int64_t whole = n_features & -MAX_LANES, lead = LEAD_COLUMNS * column_step, start, i, j
    cdef bint shares_lines = not indices and row_step == sizeof(real), is_last
    cdef const char* entry
    for start from 0 <= start < whole by MAX_LANES:
        is_last = start + LEAD_COLUMNS >= whole
        for i in range(out.count):
            entry = <const char*>first + (indices[i] if indices else i) * row_step + start * column_step
            for j in range(MAX_LANES):
                out.first[i * out.step + start + j] = (<const real*>(entry + j * column_step))[0]
            if is_last:
                continue
            if shares_lines:
                prefetch(entry + lead + i % MAX_LANES * column_step)
            else:
                for j in range(MAX_LANES):
                    prefetch(entry + lead + j * column_step)
    if shares_lines:
        for j in range(whole, n_features):
            for i in range(out.count):
                out.first[i * out.step + j] = (<const real*>(<const char*>first + j * column_step))[i]
    elif whole < n_features:
        for i in range(out.count):
            entry = <const char*>first + (indices[i] if indices else i) * row_step + whole * column_step
            for j in range(min(n_features - whole, <int64_t>MAX_LANES)):  # the bound lets the compiler unroll it
                out.first[i * out.step + whole + j] = (<const real*>(entry + j * column_step))[0]


cdef inline void copy_either(Strided* matrix, const int64_t* indices, int64_t n_features, Vectors out) noexcept nogil:
    if matrix.is_float32:
        copy_strips(<const float*>matrix.first, matrix.row_step, matrix.column_step, indices, n_features, out)
    else:
        copy_strips(<const double*>matrix.first, matrix.row_step, matrix.column_step, indices, n_features, out)


cdef void copy_columns(Strided* matrix, const int64_t* indices, int64_t n_features, Vectors out) noexcept nogil:
    """Copy the rows `indices` of a matrix, or without them its first rows, to `out`."""
    copy_either(matrix, indices, n_features, out)


cdef void any_margins(Tile* tile, int64_t _begin, int64_t _end, Vectors w, Vectors out) noexcept nogil:
    cdef int64_t slab = slab_width(tile), start, k
    for start from 0 <= start < tile.n_features by slab:
        for k in range(w.count):
            multiply(tile, start, min(start + slab, tile.n_features), w.first + k * w.step, out.first + k * out.step)


cdef void any_squared_row_norms(Tile* tile, double* out) noexcept nogil:
    multiply(tile, 0, tile.n_features, NULL, out)


cdef void any_add_rows(Tile* tile, int64_t _begin, int64_t _end, Vectors scales, Vectors totals) noexcept nogil:
    cdef Terms terms = Terms(NULL, NULL, NULL, NULL)
    cdef int64_t slab = slab_width(tile), start, k
    for start from 0 <= start < tile.n_features by slab:
        for k in range(totals.count):
            terms.data_coef = scales.first + k * scales.step
            reduce(
                tile, start, min(start + slab, tile.n_features), terms, SUM_ONLY, totals.first + k * totals.step, NULL
            )


cdef void any_accumulate_centered(Tile* tile, const Terms* terms, double* total, double* squares) noexcept nogil:
    if terms.penalty_coef:
        reduce(tile, 0, tile.n_features, terms[0], GENERAL, total, squares)
    else:
        reduce(tile, 0, tile.n_features, terms[0], PLAIN, total, squares)


cdef void any_expand(Tile* tile, double* out, int64_t step) noexcept nogil:
    cdef Strided matrix = Strided(tile.first_column, 4 if tile.is_float32 else 8, tile.column_step, tile.is_float32)
    copy_either(&matrix, NULL, tile.n_features, Vectors(out, step, tile.count))


COLUMN_MAJOR = Kernels(
    any_margins, NULL, any_squared_row_norms, any_add_rows, NULL, any_accumulate_centered, any_expand
)
