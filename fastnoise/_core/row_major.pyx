"""Kernels for rows that are contiguous. They take LANES rows at a time, so one vector holds their row sums."""

from libc.stdint cimport int64_t

from .simd cimport (
    CACHE_LINE,
    LANES,
    MAX_LANES,
    add_to,
    load_doubles,
    load_some,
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
    CHAINS = 4  # independent sums, to cover the latency of an addition


cdef inline void look_ahead(const char** ahead, int64_t step, int size) noexcept nogil:
    """Prefetch half as much as the `size` bytes just read: each row is read twice. `step` is 1, or 0 to idle."""
    cdef int line
    for line from 0 <= line < size // 2 by CACHE_LINE:
        prefetch(ahead[0] + line)
    ahead[0] += step * (size // 2)


cdef inline void dot_block(const real** rows, int64_t j, int n, const double* w, vec* dots) noexcept nogil:
    cdef vec weights = load_some(w + j, n)
    cdef int i
    for i in range(LANES):
        dots[i] += load_some(rows[i] + j, n) * weights


cdef inline double dot(const real* row, const double* w, int64_t width) noexcept nogil:
    cdef vec[CHAINS] sums
    cdef int64_t j = 0
    cdef int i
    for i in range(CHAINS):
        sums[i] = splat(0)
    while j + CHAINS * LANES <= width:
        for i in range(CHAINS):
            sums[i] += load_some(row + j + i * LANES, LANES) * load_doubles(w + j + i * LANES)
        j += CHAINS * LANES
    for i in range(CHAINS - 1):
        if j + LANES <= width:
            sums[i] += load_some(row + j, LANES) * load_doubles(w + j)
            j += LANES
    if j < width:
        sums[CHAINS - 1] += load_some(row + j, width - j) * load_some(w + j, width - j)
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]))


cdef inline void margins(const real** table, Tile* tile, int64_t begin, int64_t end, const double* w,
                         double* out) noexcept nogil:
    cdef const real* rows[MAX_LANES]
    cdef vec[MAX_LANES] dots
    cdef const char* ahead = tile.ahead
    cdef int64_t width = tile.width, whole = width & -LANES, step = tile.ahead_step, i, j
    while begin + LANES <= end:
        for i in range(LANES):
            rows[i] = table[begin + i]
            dots[i] = splat(0)
        for j from 0 <= j < whole by LANES:
            dot_block(rows, j, LANES, w, dots)
            look_ahead(&ahead, step, LANES * LANES * sizeof(real))
        if whole < width:
            dot_block(rows, whole, width & (LANES - 1), w, dots)
            look_ahead(&ahead, step, LANES * LANES * sizeof(real))
            ahead -= step * (whole + LANES - width) * (LANES * sizeof(real) // 2)
        store(out + begin, sum_each(dots))
        begin += LANES
    for i in range(begin, end):
        out[i] = dot(table[i], w, width)
    tile.ahead = ahead


cdef inline void add_block(const real** table, int64_t begin, int64_t end, int64_t j, int vectors, int n,
                           const double* scale, double* total, const char** ahead, int64_t step) noexcept nogil:
    cdef vec[CHAINS] sums
    cdef vec factor
    cdef int64_t i
    cdef int v
    for v in range(vectors):
        sums[v] = load_doubles(total + j + v * LANES)
    for i in range(begin, end):
        factor = splat(scale[i])
        for v in range(vectors):
            sums[v] += factor * load_some(table[i] + j + v * LANES, n)
        look_ahead(ahead, step, vectors * LANES * sizeof(real))
    for v in range(vectors):
        store(total + j + v * LANES, sums[v])


cdef inline void add_rows(const real** table, Tile* tile, int64_t begin, int64_t end, const double* scale,
                          double* total) noexcept nogil:
    cdef const char* ahead = tile.ahead
    cdef int64_t width = tile.width, step = tile.ahead_step, j = 0
    while j + CHAINS * LANES <= width:
        add_block(table, begin, end, j, CHAINS, LANES, scale, total, &ahead, step)
        j += CHAINS * LANES
    while j + LANES <= width:
        add_block(table, begin, end, j, 1, LANES, scale, total, &ahead, step)
        j += LANES
    if j < width:
        add_block(table, begin, end, j, 1, width & (LANES - 1), scale, total, &ahead, step)
    tile.ahead = ahead


cdef inline void deviate_block(const real** rows, int height, int64_t j, int n, const Terms* terms, int64_t first,
                               const vec* scales, bint general, double* total, vec* squares) noexcept nogil:
    cdef vec shift = load_some(terms.centre.shift + j, n), offset = shift, deviation
    cdef vec[2] sums
    cdef int i
    if general:
        offset = load_some(terms.centre.offset + j, n)
    sums[0], sums[1] = splat(0), splat(0)
    for i in range(height):
        deviation = scales[i] * load_some(rows[i] + j, n) - shift
        if general:
            deviation += terms.share[first + i] * offset
            sums[i % 2] += terms.weight[first + i] * deviation
        elif i < 2:
            sums[i] = deviation
        else:
            sums[i % 2] += deviation
        squares[i] += deviation * deviation
    add_to(total + j, sums[0] + sums[1])


cdef inline void deviate_rows(const real** table, int64_t first, int height, int64_t width, const Terms* terms,
                              bint general, double* total, double* out, const char** ahead,
                              int64_t step) noexcept nogil:
    cdef const real* rows[MAX_LANES]
    cdef vec[MAX_LANES] scales, squares
    cdef int64_t whole = width & -LANES, j
    cdef int i
    for i in range(height):
        rows[i] = table[first + i]
        scales[i] = splat(terms.scale[first + i])
        squares[i] = splat(0)
    for j from 0 <= j < whole by LANES:
        deviate_block(rows, height, j, LANES, terms, first, scales, general, total, squares)
        look_ahead(ahead, step, height * LANES * sizeof(real))
    if whole < width:
        deviate_block(rows, height, whole, width & (LANES - 1), terms, first, scales, general, total, squares)
        look_ahead(ahead, step, height * LANES * sizeof(real))
        ahead[0] -= step * (whole + LANES - width) * (height * sizeof(real) // 2)
    if height == 1:
        out[first] += sum_lanes(squares[0])
    else:
        add_to(out + first, sum_each(squares))


cdef inline void deviate(const real** table, Tile* tile, const Terms* given, double* total,
                         double* squares) noexcept nogil:
    cdef Terms terms = given[0]
    cdef const char* ahead = tile.ahead
    cdef int64_t width = tile.width, step = tile.ahead_step, whole = tile.count & -LANES, i
    if terms.share:
        for i from 0 <= i < whole by LANES:
            deviate_rows(table, i, LANES, width, &terms, True, total, squares, &ahead, step)
    else:
        for i from 0 <= i < whole by LANES:
            deviate_rows(table, i, LANES, width, &terms, False, total, squares, &ahead, step)
    for i in range(whole, tile.count):
        deviate_rows(table, i, 1, width, &terms, terms.share != NULL, total, squares, &ahead, 0)
    tile.ahead = ahead


cdef inline void expand(const real** table, Tile* tile, double* out, int64_t step) noexcept nogil:
    cdef int64_t width = tile.width, i, j
    for i in range(tile.count):
        for j from 0 <= j < width by LANES:
            store(out + i * step + j, load_some(table[i] + j, min(width - j, LANES)))
            look_ahead(&tile.ahead, tile.ahead_step, LANES * sizeof(real))


cdef void any_margins(Tile* tile, int64_t begin, int64_t end, const double* w, double* out) noexcept nogil:
    if tile.single:
        margins(<const float**>tile.rows, tile, begin, end, w, out)
    else:
        margins(<const double**>tile.rows, tile, begin, end, w, out)


cdef double any_margin(Tile* tile, int64_t row, const double* w) noexcept nogil:
    if tile.single:
        return dot(<const float*>tile.rows[row], w, tile.width)
    return dot(<const double*>tile.rows[row], w, tile.width)


cdef void any_add_rows(Tile* tile, int64_t begin, int64_t end, const double* scale, double* total) noexcept nogil:
    if tile.single:
        add_rows(<const float**>tile.rows, tile, begin, end, scale, total)
    else:
        add_rows(<const double**>tile.rows, tile, begin, end, scale, total)


cdef void any_deviate(Tile* tile, const Terms* terms, double* total, double* squares) noexcept nogil:
    if tile.single:
        deviate(<const float**>tile.rows, tile, terms, total, squares)
    else:
        deviate(<const double**>tile.rows, tile, terms, total, squares)


cdef void any_expand(Tile* tile, double* out, int64_t step) noexcept nogil:
    if tile.single:
        expand(<const float**>tile.rows, tile, out, step)
    else:
        expand(<const double**>tile.rows, tile, out, step)


ROW_MAJOR = Kernels(any_margins, any_margin, any_add_rows, any_deviate, any_expand)
