"""Solves a Hessian's linear system, whatever the units of the columns, and although it may be singular."""

import math
from typing import NamedTuple

import numpy as np

from .._core.passes.products import is_mostly_zero
from .._core.runtime.aliases import Array, Floats
from .._core.simd.small_sums import is_finite
from .background import on_matrices, product
from .cholesky import PACKED_SIZE, trusted_cholesky
from .curvature import Hessian
from .design import Design
from .krylov import Operator, conjugate_gradients

# Beyond this size a step is found by conjugate gradients, and no Hessian is formed.
DIRECT_SIZE = PACKED_SIZE
MOST_PRODUCTS = 1000
# Below this, an entry of the diagonal has no reciprocal to scale it by.
NO_CURVATURE = 1e-300
# Eigenvalues of a Hessian with a unit diagonal: those that rounding blurs, and those that count as zero.
BLURRED, NULL = 1e-11, 1e-25
# Added to a unit diagonal, or the part of b that rounding puts in the null space would grow without bound.
SHIFT = 1e-12
# The curvature, over that of the n-th most curved column, from which a column of wide data is preconditioned.
STANDS_OUT = 100.0
# Measured costs, in units of an entry of a dense X in a pass: of a row, a stored entry of a sparse X, and a call;
ROW_COST, STORED_COST, CALL_COST = 10, 6, 1e5
# in a Hessian, of copying an entry, and of a product of two entries of a dense and of a sparse row;
COPY_COST, DENSE_PAIR_COST, STORED_PAIR_COST = 3, 1 / 14, 2
# and of a Cholesky factor, over its order cubed.
FACTOR_COST = 1 / 14
# About how many products conjugate gradients take for one step.
ITERATED_COST = 20
OVERFLOW = "the risk's curvature overflows float64; rescale X or y"


class Solution(NamedTuple):
    """x with H x = b, apart from the null space, in which the scaled b has a part of length `ignored`."""

    x: Floats
    rank: int
    ignored: float = 0.0
    inverse: Operator | None = None  # if further systems are cheap to solve


def pass_cost(design: Design) -> float:
    rows = design.model.rows
    return CALL_COST + design.n * design.classes * (
        rows.entries_per_row * (STORED_COST if rows.sparse else 1) + ROW_COST
    )


def gram_cost(design: Design) -> float:
    """About how many passes take as long as forming a Hessian."""
    per_row = DENSE_PAIR_COST * design.n_coef**2 + COPY_COST * (design.n_coef + ROW_COST)
    if is_mostly_zero(design.model):
        per_row = STORED_PAIR_COST * design.model.rows.entries_per_row**2
    return design.n * max(1, math.comb(design.classes, 2)) * per_row / pass_cost(design)


def step_cost(design: Design) -> float:
    """The same for a Newton step, whose gradient and curvatures take one each."""
    if design.n_params > DIRECT_SIZE:
        return ITERATED_COST
    return 2 + gram_cost(design) + FACTOR_COST * design.n_params**3 / pass_cost(design)


def diagonal_preconditioner(design: Design, diagonal: Floats) -> Operator:
    """It leaves out the entries without curvature."""
    used, rank = diagonal > NO_CURVATURE, design.n * design.classes
    # On wide data most eigenvalues are the penalty's, and a unit diagonal would scatter them. So only the columns
    # that stand out are scaled down.
    if rank < np.count_nonzero(used):
        diagonal = np.maximum(diagonal, STANDS_OUT * np.partition(diagonal, -1 - rank)[-1 - rank])
    factors = used / np.maximum(diagonal, NO_CURVATURE)
    return lambda v: factors * v


def solve(hessian: Hessian, b: Floats, accuracy: float) -> Solution:
    """Only systems that are too large to form stop at the relative `accuracy`."""
    return _iterated(hessian, b, accuracy) if len(b) > DIRECT_SIZE else _direct(hessian, b)


def _curved(diagonal: Floats) -> Array:
    """Which entries have curvature."""
    if not is_finite(diagonal):
        raise ValueError(OVERFLOW)
    return diagonal > NO_CURVATURE


def _iterated(hessian: Hessian, b: Floats, accuracy: float) -> Solution:
    diagonal = hessian.diagonal()
    shifted = Hessian(hessian.design, hessian.curvatures, hessian.ridge + SHIFT * diagonal)
    precondition = diagonal_preconditioner(hessian.design, diagonal)
    x, _ = conjugate_gradients(shifted.times, b, accuracy, MOST_PRODUCTS, precondition)
    return Solution(x, int(_curved(diagonal).sum()))


def _direct(hessian: Hessian, b: Floats) -> Solution:
    matrix = hessian.matrix()
    used = _curved(matrix.diagonal())
    units = used / np.sqrt(np.maximum(matrix.diagonal(), NO_CURVATURE))
    matrix *= units
    matrix *= units[:, None]
    # Directions that are known to be flat get a curvature of 1. That changes no other, and spares the eigenvectors.
    matrix.ravel()[:: len(b) + 1] = 1
    if hessian.design.classes > 1:
        _curve_common_moves(hessian, units, matrix)
    empty = int(np.sum(~used))
    if factor := trusted_cholesky(matrix):
        return Solution(units * factor.solve(units * b), len(b) - empty, 0.0, lambda v: units * factor.solve(units * v))
    x, rank, ignored, _ = _by_eigenvectors(matrix, lambda v: units * hessian.times(units * v), units * b)
    return Solution(units * x, rank - empty, ignored)


def _curve_common_moves(hessian: Hessian, units: Floats, matrix: Floats) -> None:
    """Moving all classes' weights of a column alike changes no loss, so only a ridge resists it."""
    classes, span = hessian.design.classes, hessian.design.n_coef
    units = units.reshape(classes, span)
    free = np.flatnonzero(units.all(axis=0) & ~hessian.ridge.reshape(classes, span).any(axis=0))
    moves = 1 / units[:, free]
    moves /= np.sqrt(np.sum(moves * moves, axis=0))
    matrix.reshape(classes, span, classes, span)[:, free, :, free] += np.einsum("jc,kc->cjk", moves, moves)


def _by_eigenvectors(matrix: Floats, times: Operator, b: Floats) -> Solution:
    values, vectors = on_matrices(np.linalg.eigh, matrix)
    blurred = values < BLURRED
    if blurred.any():
        # Forming X'X squared the condition number. Products with X itself tell a column with a large offset,
        # whose eigenvalue is merely small, from dependent columns.
        basis, sharp = vectors[:, blurred], vectors[:, ~blurred]
        products = np.array([times(v) for v in basis.T])
        basis -= product(sharp, (product(products, sharp) / values[~blurred]).T)
        values[blurred], turn = on_matrices(np.linalg.eigh, product(products, basis))
        vectors[:, blurred] = product(basis, turn)
    kept, parts = values > NULL, b @ vectors
    x = vectors[:, kept] @ (parts[kept] / values[kept])
    return Solution(x, int(kept.sum()), float(np.linalg.norm(parts[~kept])))
