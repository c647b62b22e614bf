# A tile is a few rows of X that fit in cache. A layout supplies a few kernels on them, from which every pass
# is composed. Per-row arrays are indexed from the tile's first row, and all buffers are padded by a vector.
from libc.stdint cimport int32_t, int64_t

from ..simd.vectors cimport CACHE_LINE, prefetch


# `count` vectors, `step` numbers apart.
cdef struct Vectors:
    double* first
    int64_t step, count

# Row i's deviation is scale[i] * x[i] + share[i] * offset - shift.
cdef struct Centre:
    const double* shift
    const double* offset
    # A sparse row enters through its stored entries and the `whole` sums of offset^2, offset * shift and shift^2.
    # If that would cancel, it treats the heavy columns as dense, and takes the sums over the `light` ones.
    # `slots` gives each column's place among the heavy ones, or -1.
    int64_t heavy_count
    const int64_t* heavy
    const int32_t* slots
    double[3] whole, light

cdef struct Terms:
    const double* scale
    const double* share   # NULL for none and unit weights, which is the fast case
    const double* weight
    const Centre* centre

cdef struct Tile:
    const Kernels* kernels
    int64_t count, n_features
    bint is_float32            # dense
    const char** rows          # row-major: the address of each row
    const char* first_column   # column-major
    int64_t column_step
    const int64_t* starts      # sparse: row i has entries starts[i] to starts[i + 1]
    const int32_t* columns
    const double* values
    double* heavy_values       # sparse: zeros, one for each heavy column
    bint uncached              # column-major: it outgrows the cache, so each reading comes from memory
    bint gathered              # the rows are not consecutive
    # Kernels prefetch the next tile as they go, so that memory is busy during the arithmetic too.
    int64_t ahead_step         # halves of it for each reading of this one; 0 to idle
    const char* ahead          # consecutive row-major rows: where to prefetch next
    const char** later_rows    # gathered ones: the row to prefetch beside each
    int64_t known_entries      # sparse: `columns` may be read so far, although only this tile's are checked

cdef struct Kernels:
    # out[k][i] = x[i] . w[k], for rows `begin` to `end`. Column-major tiles take only the whole tile.
    void (*margins)(Tile* tile, int64_t begin, int64_t end, Vectors w, Vectors out) noexcept nogil
    # One margin, in a register, which a step of SGD is waiting for. Column-major tiles lack it.
    double (*margin)(Tile* tile, int64_t row, const double* w) noexcept nogil
    # out[i] = |x[i]|^2.
    void (*lengths)(Tile* tile, double* out) noexcept nogil
    # totals[k] += the sum of scales[k][i] * x[i], for rows `begin` to `end` likewise.
    void (*add_rows)(Tile* tile, int64_t begin, int64_t end, Vectors scales, Vectors totals) noexcept nogil
    # The same for one row and a scale in a register. Column-major tiles lack it.
    void (*add_row)(Tile* tile, int64_t row, double scale, double* total) noexcept nogil
    # total += the sum of weight[i] * deviation[i], and squares[i] += |deviation[i]|^2.
    # In the fast case squares[0] takes them all.
    void (*accumulate_centered)(Tile* tile, const Terms* terms, double* total, double* squares) noexcept nogil
    # Row i, dense and in float64, at out + i * step.
    void (*expand)(Tile* tile, double* out, int64_t step) noexcept nogil


cdef inline Vectors one(const double* vector) noexcept nogil:
    return Vectors(<double*>vector, 0, 1)


cdef inline void prefetch_span(const char* start, int64_t size) noexcept nogil:
    """The count of lines depends on the size alone, so that its branch is predictable."""
    cdef int64_t at
    for at from 0 <= at < size by CACHE_LINE:
        prefetch(start + at)
    prefetch(start + size - 1)
