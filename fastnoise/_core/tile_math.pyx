"""Vector loops on short float64 arrays, for the passes to compose."""

from libc.stdint cimport int64_t, uint64_t

from .simd cimport LANES, MAX_LANES, add_to, lane, load_doubles, load_some, splat, sum_lanes, vec


cdef inline vec product(const double* values, const double* weights, int64_t at, int n) noexcept nogil:
    return load_some(values + at, n) * load_some(weights + at, n) if weights else load_some(values + at, n)


cdef double weighted_sum(const double* values, const double* weights, int64_t count) noexcept nogil:
    """Without weights, the plain sum."""
    cdef vec total = splat(0)
    cdef int64_t whole = count & -LANES, at
    for at from 0 <= at < whole by LANES:
        total += product(values, weights, at, LANES)
    if whole < count:
        total += product(values, weights, whole, count - whole)
    return sum_lanes(total)


cdef double weighted_squares(const double* values, const double* weights, int64_t count) noexcept nogil:
    cdef vec total = splat(0)
    cdef int64_t at
    cdef int n
    for at from 0 <= at < count by LANES:
        n = min(count - at, LANES)
        total += product(values, weights, at, n) * load_some(values + at, n)
    return sum_lanes(total)


cdef void add_with_squares(
    const double* rows, int64_t count, int64_t width, double* sums, double* squares, double* row_squares
) noexcept nogil:
    """Add a few rows to `sums` and their squares to `squares`, and write each row's own sum of squares."""
    cdef vec values, total, square
    cdef int64_t i, j
    cdef int n, k
    for i in range(count):
        row_squares[i] = weighted_sum(rows + i * width, rows + i * width, width)
    for j from 0 <= j < width by LANES:
        n, total, square = min(width - j, LANES), splat(0), splat(0)
        for i in range(count):
            values = load_some(rows + i * width + j, n)
            total += values
            square += values * values
        for k in range(n):
            sums[j + k] += lane(total, k)
            squares[j + k] += lane(square, k)


cdef bint all_finite(const double* values, int64_t count) noexcept nogil:
    cdef int64_t bad = 0, i
    for i in range(count):
        bad |= not values[i] - values[i] == 0
    return not bad


cdef bint all_below(const int64_t* values, int64_t count, int64_t n) noexcept nogil:
    """Whether all are from 0 to n - 1."""
    cdef uint64_t signs = 0
    cdef int64_t i
    for i in range(count):
        signs |= <uint64_t>values[i] | (<uint64_t>(n - 1) - <uint64_t>values[i])
    return not signs >> 63


cdef void divide(double* values, double divisor, int64_t count) noexcept nogil:
    cdef int64_t j
    for j in range(count):
        values[j] /= divisor


cdef void add_scaled(double* total, double keep, const double* values, double factor, int64_t count) noexcept nogil:
    """total = keep * total + factor * values. A `keep` of 0 ignores what was there."""
    cdef int64_t i
    for i in range(count):
        total[i] = (keep * total[i] if keep else 0) + factor * values[i]


cdef void scale_and_centre(
    const double* row, double scale, const double* shift, double share, const double* offset, double root,
    int64_t count, double* out,
) noexcept nogil:
    """out = root * (scale * row - shift + share * offset)."""
    cdef int64_t j
    for j in range(count):
        out[j] = root * ((scale * row[j] - shift[j]) + share * offset[j])


cdef inline void add_block(const double* rows, int64_t count, int64_t step, int64_t i, int64_t j, int vectors,
                           double* total) noexcept nogil:
    cdef vec[MAX_LANES][2] sums
    cdef int64_t row
    cdef int a, b
    for a in range(LANES):
        for b in range(vectors):
            sums[a][b] = splat(0)
    for row in range(count):
        for a in range(LANES):
            for b in range(vectors):
                sums[a][b] += rows[row * step + i + a] * load_doubles(rows + row * step + j + b * LANES)
    for a in range(LANES):
        for b in range(vectors):
            add_to(total + (i + a) * step + j + b * LANES, sums[a][b])


cdef void add_outer_products(const double* rows, int64_t count, int64_t step, double* total) noexcept nogil:
    """Add rows' @ rows to the upper triangle of `total`. Both have `step` columns, a multiple of MAX_LANES.

    BLAS serves wide matrices. For narrow ones it spends its time packing, and cannot join our threads' tiles.
    """
    cdef int64_t i, j
    for i from 0 <= i < step by LANES:
        j = i
        while j + 2 * LANES <= step:
            add_block(rows, count, step, i, j, 2, total)
            j += 2 * LANES
        if j < step:
            add_block(rows, count, step, i, j, 1, total)
