"""Products with X and Hessians of a linear risk, for any layout and a bounded number of rows at a time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from .._core import passes
from .._core.aliases import Array, Floats
from .._core.losses import Loss
from .._core.model import Model
from ..gradients.cloud import Cloud, require_covariance
from ..gradients.lazy import BLOCK_NUMBERS, SLOPE, Gradients, blocks

if TYPE_CHECKING:
    from .linear import LinearRisk

CURVATURE = 2
EPSILON = 2.0**-52
# Beyond this size a Newton step is found by conjugate gradients, and no Hessian is formed.
DIRECT_SIZE = 1500
# Eigenvalues of a Hessian with a unit diagonal: those that rounding blurs, and those that count as zero.
BLURRED, NULL = 1e-11, 1e-25
SHIFT = 1e-12
# Above this reciprocal condition number, a Cholesky factor serves in place of the eigenvectors.
FACTORED = 1e-9
# The length, over that of the n-th longest column, from which a column of wide data is preconditioned.
STANDS_OUT = 10.0


class Design:
    """The matrix X of a risk, with a column of ones for the intercept."""

    def __init__(self, risk: LinearRisk) -> None:
        self.risk, self.X, model = risk, risk.X, risk._model
        self.n, self.classes, self.span = risk.n, model.classes, model.span
        self._model = Model(model.rows, intercept=model.intercept)
        self._doubling = Model(model.rows, Loss("quadratic"), intercept=model.intercept)
        self.penalised: Array = np.tile(np.arange(model.span) < model.rows.width, model.classes)

    def _difference(self, w: Floats, anchor: Floats) -> NoReturn:
        # Its rows pass for gradients, so that clouds can weight them.
        raise ValueError("the rows of X have no points to subtract")

    def blocks(self, numbers_per_row: float = 1) -> Iterator[range]:
        height = max(1, int(2 * BLOCK_NUMBERS / numbers_per_row))
        return (range(start, min(start + height, self.n)) for start in range(0, self.n, height))

    def weights(self, rows: range) -> Floats:
        weights = self.risk.sample_weight
        return np.ones(len(rows)) if weights is None else weights[rows.start : rows.stop]

    def margins(self, w: Floats, rows: range) -> Floats:
        """X w, shape (rows, classes)."""
        # The quadratic loss has the slope 2 (margin - y). A huge w drowns the y that generated rows bring along.
        power = 0 if self.X is not None else 200 - math.frexp(np.abs(w).max())[1]
        slopes = [
            passes.loss_terms(self._doubling, v, rows, SLOPE) for v in np.ldexp(w, power).reshape(self.classes, -1)
        ]
        margins: Floats = np.ldexp(np.stack(slopes).T, -power - 1)
        return margins

    def combination(self, factors: Floats, rows: range) -> Floats:
        """The rows' share of X' factors / n, flattened like w."""
        zero = np.zeros(self.span)
        sums = [passes.gradient(self._model, zero, rows, column / self.n, None) for column in factors.T]
        return np.concatenate([np.full(self.span, np.nan) if total is None else total for total in sums])

    def gram(self, weights: Floats, rows: range) -> Floats:
        """The rows' share of X' diag(weights) X / n."""
        return Cloud(Gradients(self, None, None), rows, np.ascontiguousarray(weights / self.n)).scatter()

    def explicit(self, rows: range) -> Any:
        """A float64 copy of the rows, sparse if X is."""
        if self._model.rows.sparse:
            return Gradients(self, None, None)._sparse_terms(rows, np.ones(len(rows)))
        return Cloud(Gradients(self, None, None), rows).matrix()

    def squares(self, weights: Floats, rows: range) -> Floats:
        """The rows' share of the diagonals of `gram`, for each column of weights, flattened like w."""
        total = np.zeros((self.span, weights.shape[1]))
        height = max(1, int(BLOCK_NUMBERS / (self._model.rows.entries_per_row + 1)))
        for place, block in blocks(rows, self.n, height):
            total += (self.explicit(range(block[0], block[-1] + 1)) ** 2).T @ weights[place]
        return total.T.ravel() / self.n


def loss_curvatures(design: Design, w: Floats, rows: range) -> Floats:
    """Each row's weighted second derivative, shape (rows, 1); with several classes, their probabilities."""
    if design.classes == 1:
        return passes.loss_terms(design.risk._model, w, rows, CURVATURE)[:, None]
    from scipy.special import softmax

    probabilities: Floats = softmax(design.margins(w, rows), axis=1)
    return probabilities


class Hessian:
    """X' diag(curvatures) X / n + diag(ridge), for flattened w. `curvatures(rows)` is like `loss_curvatures`."""

    def __init__(self, design: Design, curvatures: Callable[[range], Floats], ridge: Floats) -> None:
        self.design, self.curvatures, self.ridge = design, functools.lru_cache(1)(curvatures), ridge
        # What `solve` found: the rank, and the length of the scaled b's part in the null space.
        self.rank, self.ignored = 0, 0.0

    def _blocks(self) -> Iterator[tuple[range, Floats]]:
        return ((rows, self.curvatures(rows)) for rows in self.design.blocks(self.design.classes))

    def matrix(self) -> Floats:
        require_covariance(len(self.ridge))
        total = np.diag(self.ridge)
        total += self._data_matrix
        return total

    @functools.cached_property
    def _data_matrix(self) -> Floats:
        design, size = self.design, len(self.ridge)
        total = np.zeros((size, size))
        parts = total.reshape(design.classes, design.span, design.classes, design.span)
        for rows, curvatures in self._blocks():
            if design.classes == 1:
                total += design.gram(curvatures[:, 0], rows)
            # diag(p) - p p' is a sum over pairs of classes, in which nothing cancels.
            for j, k in itertools.combinations(range(design.classes), 2):
                gram = design.gram(design.weights(rows) * curvatures[:, j] * curvatures[:, k], rows)
                parts[j, :, j] += gram
                parts[k, :, k] += gram
                parts[j, :, k] -= gram
                parts[k, :, j] -= gram
        return total

    def diagonal(self) -> Floats:
        design, total = self.design, self.ridge.copy()
        for rows, c in self._blocks():
            total += design.squares(c if design.classes == 1 else design.weights(rows)[:, None] * c * (1 - c), rows)
        return total

    def times(self, v: Floats) -> Floats:
        design, total = self.design, self.ridge * v
        for rows, curvatures in self._blocks():
            moves = design.margins(v, rows)
            if design.classes > 1:
                moves -= np.take_along_axis(moves, curvatures.argmax(axis=1)[:, None], axis=1)
                moves -= np.einsum("ij,ij->i", curvatures, moves)[:, None]
                moves *= design.weights(rows)[:, None]
            total += design.combination(curvatures * moves, rows)
        return total

    def _scaled(self, diagonal: Floats) -> tuple[Array, Floats, Callable[[Floats], Floats]]:
        """The entries that have curvature, the units that give them a unit diagonal, and the product in those."""
        used = np.flatnonzero(diagonal > 1e-300)
        units, padded = diagonal[used] ** -0.5, np.zeros_like(diagonal)

        def product(v: Floats) -> Floats:
            padded[used] = units * v
            return units * self.times(padded)[used]

        return used, units, product

    def iterate(self, b: Floats, accuracy: float, most_products: int) -> tuple[Floats, bool]:
        """A solution of H x = b by conjugate gradients, and whether it reached the relative `accuracy`."""
        from scipy.sparse import diags_array
        from scipy.sparse.linalg import LinearOperator, cg

        (used, units, product), solution = self._scaled(self.diagonal()), np.zeros_like(b)
        # Without a shift, the part of b that rounding puts in the null space would grow without bound.
        operator = LinearOperator((len(units),) * 2, lambda v: product(v) + SHIFT * v, dtype=float)
        # On wide data most eigenvalues are the penalty's, and a unit diagonal would scatter them. So only the
        # columns that stand out are scaled down.
        rank, preconditioner = self.design.n * self.design.classes, None
        if rank < len(units):
            preconditioner = diags_array(np.minimum(1, (np.partition(units, rank)[rank] / STANDS_OUT / units) ** 2))
        scaled, unfinished = cg(operator, units * b[used], rtol=accuracy, maxiter=most_products, M=preconditioner)
        solution[used], self.rank = units * scaled, len(units)
        return solution, not unfinished

    def solve(self, b: Floats, accuracy: float) -> Floats:
        """A solution of H x = b that leaves out the null space. Only wide problems stop at `accuracy`."""
        if len(b) > DIRECT_SIZE:
            return self.iterate(b, accuracy, 1000)[0]
        matrix = self.matrix()
        (used, units, product), solution = self._scaled(matrix.diagonal()), np.zeros_like(b)
        matrix = (matrix if len(used) == len(b) else matrix[np.ix_(used, used)]) * units * units[:, None]
        scaled, self.rank, self.ignored = _solve_directly(matrix, product, units * b[used])
        solution[used] = units * scaled
        return solution


def _solve_directly(matrix: Floats, product: Callable[[Floats], Floats], b: Floats) -> tuple[Floats, int, float]:
    from scipy.linalg.lapack import dpocon, dpotrf, dpotrs

    factor, indefinite = dpotrf(matrix.T)
    if len(b) and not indefinite and dpocon(factor, np.linalg.norm(matrix, 1))[0] > FACTORED:
        return dpotrs(factor, b)[0], len(b), 0.0
    values, vectors = np.linalg.eigh(matrix)
    blurred = values < BLURRED
    if blurred.any():
        # Forming X'X squared the condition number. Products with X itself tell a column with a large offset,
        # whose eigenvalue is merely small, from dependent columns.
        basis, sharp = vectors[:, blurred], vectors[:, ~blurred]
        products = np.array([product(v) for v in basis.T])
        basis -= sharp @ (products @ sharp / values[~blurred]).T
        values[blurred], turn = np.linalg.eigh(products @ basis)
        vectors[:, blurred] = basis @ turn
    kept = values > NULL
    parts = b @ vectors
    return vectors[:, kept] @ (parts[kept] / values[kept]), int(kept.sum()), float(np.linalg.norm(parts[~kept]))


def hessian(risk: LinearRisk, w: Floats) -> Floats:
    design = Design(risk)
    return Hessian(design, functools.partial(loss_curvatures, design, w), 2 * risk.l2 * design.penalised).matrix()
