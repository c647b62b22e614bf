"""The moments of a few groups of dense rows, from one walk through X in its own order."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int8_t, int64_t

from .deviations cimport Deviations
from .model cimport Model, Worker
from ..matrix.tile cimport Vectors
from ..simd.tile_math cimport select_group

cnp.import_array()


@cython.final
cdef class GroupedDeviations(Deviations):
    """Each group stands for a point, at which the rows of the other groups have no residual."""

    cdef const int8_t* codes

    cdef void consume(self, Worker* worker, int64_t position, double* total) noexcept nogil:
        cdef int64_t classes = self.model.classes, stride = worker.stride, members = 0, group, k
        cdef Vectors residuals = Vectors(worker.extra + 4 * self.stride, stride, self.point_count * classes)
        self.model.residuals(worker, self.w, self.v)
        for group in range(self.point_count):
            for k in range(classes):
                members = select_group(
                    worker.residuals + k * stride, self.codes + position, group, worker.tile.count,
                    residuals.first + (group * classes + k) * stride,
                )
            self.tally(total, group).weight += members
        self.add_unshifted(worker, residuals, total)


def spreads_of_groups(Model model not None, w, anchor, cnp.ndarray codes not None, int64_t groups):
    """`Deviations.spreads` for the rows of each of the contiguous int8 `codes`; None if it would lose digits."""
    cdef GroupedDeviations walk = GroupedDeviations(model, w, anchor, groups=groups)
    walk.codes, walk.unshifted = <const int8_t*>cnp.PyArray_DATA(codes), True
    cdef cnp.ndarray totals = walk.drifts()
    return walk.spreads_in(totals) if walk.is_accurate(totals) else None
