"""Kernels for columns that are contiguous. Vectors run down the rows, and a tile has whole vectors of them."""

from libc.stdint cimport int64_t

from .simd cimport (
    LANES,
    MAX_LANES,
    add_to,
    load,
    load_doubles,
    prefetch,
    real,
    splat,
    store,
    sum_each,
    sum_lanes,
    vec,
)
from .tile cimport Kernels, Terms, Tile


cdef enum:
    GROUP = 4 + 4 * (LANES // 8)  # columns at a time, as registers allow


cdef inline const real* column(const real* first, Tile* tile, int64_t j) noexcept nogil:
    return <const real*>(<const char*>first + j * tile.column_step)


cdef inline void look_ahead(const real** columns, int count, int half, int64_t row) noexcept nogil:
    """Prefetch a later row of every other column; the tile's second reading takes the other half.

    A vector may straddle two cache lines. The first came with the vector before it, so its end is what is missing.
    """
    cdef int c
    for c in range(half if count > 1 else 0, count, 2):
        prefetch(columns[c] + row + LANES - 1)


cdef inline void dot_columns(const real* first, Tile* tile, int64_t j, int count, const double* w,
                             double* out) noexcept nogil:
    cdef const real* columns[MAX_LANES]
    cdef vec[MAX_LANES] weights
    cdef vec total, values
    cdef int64_t rows = tile.count, ahead = tile.ahead_step * rows, i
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
        look_ahead(columns, count, 0, i + ahead)


cdef inline void margins(const real* first, Tile* tile, const double* w, double* out) noexcept nogil:
    """Without `w`, each row times itself."""
    cdef int64_t whole = tile.width & -GROUP, j
    for j in range(tile.count):
        out[j] = 0
    for j from 0 <= j < whole by GROUP:
        dot_columns(first, tile, j, GROUP, w, out)
    for j from whole <= j < (tile.width & -2) by 2:
        dot_columns(first, tile, j, 2, w, out)
    if tile.width & 1:
        dot_columns(first, tile, tile.width - 1, 1, w, out)


cdef enum Mode:
    SUM_ONLY, PLAIN, GENERAL


cdef inline void sum_columns(const real* first, Tile* tile, int64_t j, int count, const Terms* terms, Mode mode,
                             double* total, double* squares) noexcept nogil:
    cdef const real* columns[MAX_LANES]
    cdef vec[MAX_LANES] shifts, sums, column_squares
    cdef vec scale, deviation
    cdef bint only_reading = tile.ahead_step > 1
    cdef int64_t rows = tile.count, ahead = rows if tile.ahead_step else 0, i
    cdef int c
    for c in range(count):
        columns[c] = column(first, tile, j + c)
        shifts[c] = splat(0 if mode == SUM_ONLY else terms.centre.shift[j + c])
        sums[c] = column_squares[c] = splat(0)
    for i from 0 <= i < rows by LANES:
        scale = load_doubles(terms.scale + i)
        for c in range(count):
            deviation = scale * load(columns[c] + i) - shifts[c]
            if mode == GENERAL:
                deviation += load_doubles(terms.share + i) * terms.centre.offset[j + c]
                sums[c] += load_doubles(terms.weight + i) * deviation
                add_to(squares + i, deviation * deviation)
            else:
                sums[c] += deviation
                column_squares[c] += deviation * deviation
        look_ahead(columns, count, 1, i + ahead)
        if only_reading:
            look_ahead(columns, count, 0, i + ahead)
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


cdef inline void sum_all(const real* first, Tile* tile, Terms terms, Mode mode, double* total,
                         double* squares) noexcept nogil:
    cdef int64_t whole = tile.width & -GROUP, j
    for j from 0 <= j < whole by GROUP:
        sum_columns(first, tile, j, GROUP, &terms, mode, total, squares)
    for j from whole <= j < (tile.width & -2) by 2:
        sum_columns(first, tile, j, 2, &terms, mode, total, squares)
    if tile.width & 1:
        sum_columns(first, tile, tile.width - 1, 1, &terms, mode, total, squares)


cdef inline void reduce(Tile* tile, Terms terms, Mode mode, double* total, double* squares) noexcept nogil:
    if tile.single:
        sum_all(<const float*>tile.first_column, tile, terms, mode, total, squares)
    else:
        sum_all(<const double*>tile.first_column, tile, terms, mode, total, squares)


cdef inline void expand(const real* first, Tile* tile, double* out, int64_t step) noexcept nogil:
    cdef int64_t rows, i, j
    for rows from 0 <= rows < tile.count by MAX_LANES:
        for j in range(tile.width):
            for i in range(rows, rows + MAX_LANES):
                out[i * step + j] = column(first, tile, j)[i]


cdef void any_margins(Tile* tile, int64_t _begin, int64_t _end, const double* w, double* out) noexcept nogil:
    if tile.single:
        margins(<const float*>tile.first_column, tile, w, out)
    else:
        margins(<const double*>tile.first_column, tile, w, out)


cdef void any_lengths(Tile* tile, double* out) noexcept nogil:
    any_margins(tile, 0, tile.count, NULL, out)


cdef void any_add_rows(Tile* tile, int64_t _begin, int64_t _end, const double* scale, double* total) noexcept nogil:
    reduce(tile, Terms(scale, NULL, NULL, NULL), SUM_ONLY, total, NULL)


cdef void any_deviate(Tile* tile, const Terms* terms, double* total, double* squares) noexcept nogil:
    if terms.share:
        reduce(tile, terms[0], GENERAL, total, squares)
    else:
        reduce(tile, terms[0], PLAIN, total, squares)


cdef void any_expand(Tile* tile, double* out, int64_t step) noexcept nogil:
    if tile.single:
        expand(<const float*>tile.first_column, tile, out, step)
    else:
        expand(<const double*>tile.first_column, tile, out, step)


COLUMN_MAJOR = Kernels(any_margins, NULL, any_lengths, any_add_rows, NULL, any_deviate, any_expand)
