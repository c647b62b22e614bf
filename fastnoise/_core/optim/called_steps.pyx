"""The loop of SGD for steps that ask a function for their gradient. A few runs advance in step."""

cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from ..runtime.arguments cimport doubles
from ..matrix.row_major cimport point_at
from ..simd.vectors cimport MAX_LANES
from ..matrix.tile cimport Tile, Vectors

import numpy as np

cnp.import_array()


def descend(gradient, cnp.ndarray hessian, cnp.ndarray w not None, cnp.ndarray noises, cnp.ndarray sizes not None):
    """The iterates after steps along `gradient(w[run]) + noises[t, run]`, with the shape (steps, runs, M).

    With a constant `hessian`, only the gradient at 0 is asked for. Once a gradient overflows, its run is not finite.
    """
    cdef int64_t runs = w.shape[0], size = w.shape[1], numbers = runs * size, t, j
    cdef cnp.ndarray path = np.empty((len(sizes), runs, size)), slopes = np.empty((runs, size))
    cdef cnp.ndarray space = np.zeros((2, numbers + MAX_LANES))
    cdef double* pull = doubles(space)  # the Hessian times each run's w
    cdef double* after = doubles(path)
    cdef const double* before = doubles(w)
    cdef const double* slope = doubles(slopes)
    cdef const double* noise = doubles(noises)
    cdef double step
    cdef Tile curvatures
    if hessian is not None:
        curvatures.n_features = size
        point_at(&curvatures, doubles(hessian), size, <const char**>(pull + numbers + MAX_LANES))
        slopes[:] = gradient(np.zeros(size))
    for t in range(len(sizes)):
        if hessian is None:
            ask(gradient, path[t - 1] if t else w, slopes)
        else:
            curvatures.kernels.margins(
                &curvatures, 0, size, Vectors(<double*>before, size, runs), Vectors(pull, size, runs)
            )
        step = doubles(sizes)[t]
        for j in range(numbers):
            after[j] = before[j] - step * (slope[j] + pull[j] + (noise[t * numbers + j] if noise else 0))
        before, after = after, after + numbers
    return path


cdef int ask(gradient, cnp.ndarray points, cnp.ndarray slopes) except -1:
    for run in range(len(points)):
        try:
            slopes[run] = gradient(points[run])
        except MemoryError:  # TooLargeError is a ValueError too
            raise
        except ValueError:
            slopes[run] = INFINITY
    return 0
