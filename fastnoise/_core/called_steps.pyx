"""The loop of SGD for steps that ask a function for their gradient."""

cimport numpy as cnp
from libc.stdint cimport int64_t

from .arguments cimport doubles
from .tile_math cimport weighted_sum

import numpy as np

cnp.import_array()


def descend(gradient, cnp.ndarray hessian, cnp.ndarray w not None, cnp.ndarray noises, cnp.ndarray sizes not None):
    """The iterates after steps along `gradient(w) + noises[t]`. They are infinite once a gradient overflows.

    A constant `hessian` gives all gradients but the first.
    """
    cdef int64_t size = len(w), t, j
    cdef cnp.ndarray path = np.full((len(sizes), size), np.inf), point = w.copy(), moved = np.zeros(size), slope
    cdef double* v = doubles(point)
    cdef double* moves = doubles(moved)
    cdef double move
    for t in range(len(sizes)):
        if t == 0 or hessian is None:
            try:
                slope = gradient(point)
            except ValueError:
                break
        for j in range(size):
            move = doubles(slope)[j] + (0 if noises is None else doubles(noises)[t * size + j])
            if hessian is not None:
                move += weighted_sum(doubles(hessian) + j * size, moves, size)
            v[j] = doubles(path)[t * size + j] = v[j] - doubles(sizes)[t] * move
        for j in range(0 if hessian is None else size):
            moves[j] = v[j] - doubles(w)[j]
    return path
