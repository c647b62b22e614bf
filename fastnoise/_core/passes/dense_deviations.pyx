"""Deviations written out in full, as a matrix or to form their outer products."""

cimport cython
cimport numpy as cnp
from libc.math cimport sqrt
from libc.stdint cimport int64_t

from ..runtime.arguments cimport checked_out, doubles, new_array
from .deviations cimport Deviations
from .model cimport Worker
from ..simd.vectors cimport CACHE_LINE, MAX_LANES, round_up
from ..matrix.tile cimport Terms, Vectors
from ..simd.tile_math cimport add_outer_products, scale_and_centre

cnp.import_array()

cdef enum:
    WRITTEN_TILE_NUMBERS = 2048
    COLUMN_STRETCH = 64  # rows: memory delivers shorter pieces of a column slowly
    SCATTER_TILE_ROWS = 48
    ALIASED_STEP = 128  # rows this far apart would compete for a few sets of the cache


@cython.final
cdef class DenseDeviations(Deviations):
    """Writes one point's deviations out, each times the root of its weight."""

    cdef int64_t step
    cdef readonly bint finite  # whether all of the last `matrix` is

    cdef void consume(self, Worker* worker, int64_t position, double* total) noexcept nogil:
        cdef int64_t span = self.model.n_coef, count = worker.tile.count, i, k
        cdef Terms terms = self.prepare(worker, position, 0)
        cdef const double* weights = terms.weight
        cdef double* roots = worker.extra
        cdef double root = sqrt(weights[0])
        cdef double* rows = <double*>round_up(<int64_t>(worker.extra + 4 * self.stride), CACHE_LINE)
        if self.out:
            rows = self.out + position * self.step
        worker.tile.kernels.expand(&worker.tile, rows, self.step)
        for i in range(count if self.model.intercept else 0):
            rows[i * self.step + span - 1] = 1
        if self.row_weights is not None:
            for i in range(count):
                roots[i] = sqrt(weights[i])
        elif roots[0] != root:
            for i in range(worker.tile_rows):
                roots[i] = root
        # The first class overwrites the rows of X, so it comes last.
        for k in range(self.model.classes - 1, -1, -1):
            if not scale_and_centre(
                Vectors(rows, self.step, count), span,
                Terms(worker.residuals + k * worker.stride, terms.share, roots, terms.centre + k), rows + k * span,
            ):
                self.finite = False
        if not self.out:
            add_outer_products(rows, count, self.step, total)

    cdef cnp.ndarray write(self, int64_t tile_rows, int64_t step, int64_t total_size):
        self.tile_rows, self.step, self.finite = tile_rows, step, True
        self.stride = round_up(tile_rows, MAX_LANES) + MAX_LANES
        self.extra = 4 * self.stride + (0 if self.out else tile_rows * step + MAX_LANES)
        cdef double entries = self.model.classes * (self.model.rows.entries_per_row + 8)
        return self.run(total_size, 1 + (2 * step + total_size / 8) / entries)

    def matrix(self, out=None):
        """The deviations as the rows of a matrix."""
        cdef int64_t size = self.model.n_params
        cdef cnp.ndarray matrix
        if out is None:
            matrix = new_array(cnp.NPY_DOUBLE, self.count, size)
        else:
            matrix = checked_out(out, cnp.NPY_DOUBLE, (self.count, size))
        self.out = doubles(matrix)
        cdef int64_t tile_rows = round_up(WRITTEN_TILE_NUMBERS // size + 1, MAX_LANES)
        if self.model.rows.by_column:
            tile_rows = max(tile_rows, COLUMN_STRETCH)
        self.write(min(self.tile_rows, tile_rows), size, 0)
        return matrix

    def scatter(self):
        """The weighted sum of the deviations' outer products."""
        cdef int64_t size = self.model.n_params, step = round_up(size, MAX_LANES), top, i, j
        self.out = NULL
        if step % ALIASED_STEP == 0:
            step += MAX_LANES
        cdef cnp.ndarray upper = self.write(SCATTER_TILE_ROWS * (4 if step == MAX_LANES else 1), step, step * step)
        cdef cnp.ndarray matrix = new_array(cnp.NPY_DOUBLE, size, size)
        for top from 0 <= top < size by MAX_LANES:
            for j in range(top, size):
                for i in range(top, min(top + MAX_LANES, j + 1)):
                    doubles(matrix)[i * size + j] = doubles(matrix)[j * size + i] = doubles(upper)[i * step + j]
        return matrix
