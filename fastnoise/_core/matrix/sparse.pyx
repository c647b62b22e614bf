"""Kernels for sparse rows, which cost their stored entries."""

from libc.stdint cimport int32_t, int64_t
from libc.string cimport memset

from ..simd.vectors cimport (
    LANES,
    MAX_LANES,
    add_to,
    lane,
    load_doubles,
    load_some,
    prefetch,
    prefetch_once,
    splat,
    sum_lanes,
    vec,
)
from .tile cimport Centre, Kernels, Terms, Tile, Vectors


cdef enum:
    CHAINS = 4
    STREAM_AHEAD = 1400  # entries
    CACHED_COLUMNS = 1 << 17
    MOST_CANCELLED = 16
    GATHERED_LEAD = 48  # the columns of the next tile are not known, so a long lead would miss much of each


cdef inline const int32_t* later_columns(Tile* tile, int64_t row) noexcept nogil:
    """`tile.columns`, moved on to entries whose place in a vector should be prefetched; NULL if it is in cache."""
    cdef int64_t lead = GATHERED_LEAD if tile.gathered else COLUMN_LEAD
    if tile.n_features <= CACHED_COLUMNS:
        return NULL
    return tile.columns + min(lead, tile.known_entries - tile.starts[row + 1])


cdef inline double dot(Tile* tile, int64_t row, const double* w, const int32_t* later) noexcept nogil:
    cdef const int32_t* columns = tile.columns
    cdef const double* values = tile.values
    cdef double[CHAINS] sums
    cdef int64_t at = tile.starts[row], stop = tile.starts[row + 1], ahead = 0 if tile.gathered else STREAM_AHEAD
    cdef int c
    for c in range(CHAINS):
        sums[c] = 0
    while at + CHAINS <= stop:
        for c in range(CHAINS):
            sums[c] += values[at + c] * w[columns[at + c]]
            if later:
                prefetch(w + later[at + c])
        prefetch_once(values + at + ahead)
        prefetch_once(columns + at + ahead)
        at += CHAINS
    while at < stop:
        sums[0] += values[at] * w[columns[at]]
        if later:
            prefetch(w + later[at])
        at += 1
    return (sums[0] + sums[1]) + (sums[2] + sums[3])


cdef inline double margin(Tile* tile, int64_t row, const double* w) noexcept nogil:
    cdef const int32_t* later = later_columns(tile, row)
    return dot(tile, row, w, later) if later else dot(tile, row, w, NULL)


cdef void margins(Tile* tile, int64_t begin, int64_t end, Vectors w, Vectors out) noexcept nogil:
    cdef int64_t row, k
    for k in range(w.count):
        for row in range(begin, end):
            out.first[k * out.step + row] = margin(tile, row, w.first + k * w.step)


cdef inline void add_row(Tile* tile, int64_t row, double scale, double* total) noexcept nogil:
    cdef const int32_t* columns = tile.columns
    cdef const int32_t* later = later_columns(tile, row)
    cdef const double* values = tile.values
    cdef int64_t at
    for at in range(tile.starts[row], tile.starts[row + 1]):
        total[columns[at]] += scale * values[at]
        if later:
            prefetch(total + later[at])


cdef void add_rows(Tile* tile, int64_t begin, int64_t end, Vectors scales, Vectors totals) noexcept nogil:
    cdef int64_t row, k
    for k in range(totals.count):
        for row in range(begin, end):
            add_row(tile, row, scales.first[k * scales.step + row], totals.first + k * totals.step)


cdef inline vec scaled_squares(Tile* tile, int64_t row, double scale) noexcept nogil:
    """Lanes that add up to the scaled row's squared norm."""
    cdef const double* values = tile.values + tile.starts[row]
    cdef int64_t count = tile.starts[row + 1] - tile.starts[row]
    cdef vec square = splat(0), value
    cdef int64_t whole = count & -LANES, at
    for at from 0 <= at < whole by LANES:
        value = scale * load_doubles(values + at)
        square += value * value
    if whole < count:
        value = scale * load_some(values + whole, count - whole)
        square += value * value
    return square


cdef void lengths(Tile* tile, double* out) noexcept nogil:
    cdef int64_t row
    for row in range(tile.count):
        out[row] = sum_lanes(scaled_squares(tile, row, 1))


cdef double deviate_carefully(Tile* tile, int64_t row, double scale, double share, double weight,
                              const Centre* centre, double* total) noexcept nogil:
    """One row about a centre. The light columns' part of the centre is left out of `total`."""
    cdef double light = share * (share * centre.light[0] - 2 * centre.light[1]) + centre.light[2]
    cdef double heavy = 0, value
    cdef int64_t at, j
    for at in range(tile.starts[row], tile.starts[row + 1]):
        j = tile.columns[at]
        if centre.slots[j] >= 0:
            tile.heavy_values[centre.slots[j]] = tile.values[at]
        else:
            value = scale * tile.values[at]
            total[j] += weight * value
            light += value * (value + 2 * (share * centre.offset[j] - centre.shift[j]))
    for at in range(centre.heavy_count):
        j = centre.heavy[at]
        value = (scale * tile.heavy_values[at] - centre.shift[j]) + share * centre.offset[j]
        tile.heavy_values[at] = 0
        total[j] += weight * value
        heavy += value * value
    return heavy + (0 if light < 0 else light)


cdef inline double expanded_square(Tile* tile, int64_t row, double scale, double share,
                                   const Centre* centre) noexcept nogil:
    """A row's squared deviation, from its products with the centre; -1 if those would cancel."""
    cdef double square = sum_lanes(scaled_squares(tile, row, scale)), cross = 0
    if not centre.slots:
        return square
    square += share * share * centre.whole[0] + centre.whole[2]
    if share and centre.whole[0]:
        cross += share * (scale * margin(tile, row, centre.offset) - centre.whole[1])
    if centre.whole[2]:
        cross -= scale * margin(tile, row, centre.shift)
    return square + 2 * cross if square + 2 * cross >= square / MOST_CANCELLED else -1


cdef void accumulate_centered(Tile* tile, const Terms* terms, double* total, double* squares) noexcept nogil:
    cdef const Centre* centre = terms.centre
    cdef double share = 0, weight = 1, weights = 0, shares = 0, square
    cdef vec all_squares = splat(0)
    cdef int64_t row, at, j
    if not (terms.share or centre.slots):
        for row in range(tile.count):
            add_row(tile, row, terms.scale[row], total)
            all_squares += scaled_squares(tile, row, terms.scale[row])
        squares[0] += sum_lanes(all_squares)
        return
    for row in range(tile.count):
        if terms.share:
            share, weight = terms.share[row], terms.weight[row]
        square = expanded_square(tile, row, terms.scale[row], share, centre)
        if square < 0:
            square = deviate_carefully(tile, row, terms.scale[row], share, weight, centre, total)
        elif weight:
            add_row(tile, row, weight * terms.scale[row], total)
            weights += weight
            shares += weight * share
        squares[row if terms.share else 0] += square
    for at in range(centre.heavy_count if centre.slots else 0):
        j = centre.heavy[at]
        total[j] += shares * centre.offset[j] - weights * centre.shift[j]


cdef void expand(Tile* tile, double* out, int64_t step) noexcept nogil:
    cdef int64_t row
    for row in range(tile.count):
        memset(out + row * step, 0, tile.n_features * sizeof(double))
        add_row(tile, row, 1, out + row * step)


SPARSE = Kernels(margins, margin, lengths, add_rows, add_row, accumulate_centered, expand)


# Many classes or points, stored column by column, so that an entry of X touches one place and not one for each.

cdef void interleaved_margins(Tile* tile, const double* weights, bint intercept, Vectors out) noexcept nogil:
    cdef int64_t count = out.count, row, k, at
    cdef vec total
    cdef int n, i
    for row in range(tile.count):
        for k from 0 <= k < count by LANES:
            n = min(count - k, LANES)
            total = splat(0)
            if intercept:
                total = load_some(weights + tile.n_features * count + k, n)
            for at in range(tile.starts[row], tile.starts[row + 1]):
                total += tile.values[at] * load_some(weights + tile.columns[at] * count + k, n)
            for i in range(n):
                out.first[(k + i) * out.step + row] = lane(total, i)


cdef void add_interleaved(Tile* tile, Vectors scales, bint intercept, double* totals) noexcept nogil:
    cdef const int32_t* columns = tile.columns
    cdef const double* values = tile.values
    cdef int64_t count = scales.count, row, k, at
    cdef double[MAX_LANES] lanes
    cdef vec scale
    cdef int i
    for row in range(tile.count):
        for k from 0 <= k < count by LANES:
            for i in range(LANES):
                lanes[i] = scales.first[(k + i) * scales.step + row] if k + i < count else 0
            scale = load_doubles(lanes)
            for at in range(tile.starts[row], tile.starts[row + 1]):
                add_to(totals + columns[at] * count + k, values[at] * scale)
            if intercept:
                add_to(totals + tile.n_features * count + k, scale)
