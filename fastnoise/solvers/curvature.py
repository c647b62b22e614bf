"""The Hessian of a problem."""

from collections.abc import Callable
from functools import cached_property, lru_cache, partial

import numpy as np

from .._core.passes import products, walk
from .._core.runtime.aliases import Floats
from ..gradients.weighted_rows import require_covariance
from ..losses.base import CURVATURE, SLOPE
from .design import Design
from .problem import Problem

# The relative step of a difference quotient.
NUDGE = 1e-6


def loss_curvatures(design: Design, w: Floats, rows: range) -> Floats:
    """Each row's weighted second derivative; with several classes, their probabilities.

    A loss without a curvature gets difference quotients, which serve to steer a solver.
    """
    if design.loss.is_quadratic and design.loss.max_curvature:
        return design.loss.max_curvature * design.weights(rows)[None]
    if design.classes > 1:
        from scipy.special import softmax

        probabilities: Floats = softmax(design.margins(w, rows), axis=0)
        return probabilities
    if design.loss.has_curvature:
        return walk.loss_terms(design.model, w, rows, CURVATURE)[None]
    assert design.model.loss is not None
    margins, y = design.margins(w, rows)[0] + design.offsets(rows), design.targets(rows)
    nudges = NUDGE * (1 + np.abs(margins))
    above, below = (design.model.loss.terms(SLOPE, margins + side * nudges, y) for side in (1, -1))
    return np.where(design.weights(rows) > 0, design.weights(rows) * (above - below) / (2 * nudges), 0)[None]


def _over_pairs(parts: Floats, classes: int) -> Floats:
    """diag(p) - p p' is a sum over pairs of classes, in which nothing cancels. This joins the pairs' matrices."""
    n_coef, each = parts.shape[1], np.arange(classes)
    blocks, (j, k) = np.zeros((classes, n_coef, classes, n_coef)), np.nonzero(each[:, None] < each)
    blocks[j, :, k] = blocks[k, :, j] = -parts
    blocks[each, :, each] = -blocks.sum(axis=2)
    return blocks.reshape(classes * n_coef, -1)


class Hessian:
    """X' diag(curvatures) X / n + diag(ridge), for flattened w. `curvatures(rows)` is like `loss_curvatures`."""

    def __init__(self, design: Design, curvatures: Callable[[range], Floats], ridge: Floats | float = 0.0) -> None:
        # Most data is one block, whose curvatures are then computed once.
        self.design, self.curvatures = design, lru_cache(1)(curvatures)
        self.ridge = ridge + np.zeros(design.n_params)

    @cached_property
    def _data_matrix(self) -> Floats:
        design = self.design
        require_covariance(design.n_params)
        grams = design.mean(lambda rows: products.Grams(design.model, rows, None, self.curvatures(rows)).matrices())
        return grams[0] if design.classes == 1 else _over_pairs(grams, design.classes)

    @cached_property
    def _data_diagonal(self) -> Floats:
        def factors(rows: range) -> Floats:
            c = self.curvatures(rows)
            return c if self.design.classes == 1 else self.design.weights(rows) * c * (1 - c)

        return self.design.column_squares(factors)

    def matrix(self) -> Floats:
        total = self._data_matrix.copy()
        total.ravel()[:: len(total) + 1] += self.ridge
        return total

    def diagonal(self) -> Floats:
        return self._data_diagonal + self.ridge

    def times(self, v: Floats) -> Floats:
        design = self.design
        total = design.mean(lambda rows: products.HessianProduct(design.model, rows, v, self.curvatures(rows)).sums())
        total += self.ridge * v
        return total


def smooth_hessian(design: Design, w: Floats) -> Hessian:
    """That of the loss and the l2 penalty at w."""
    return Hessian(design, partial(loss_curvatures, design, w), 2 * design.risk.l2 * design.penalised)


@np.errstate(over="ignore", invalid="ignore")
def hessian(risk: Problem, w: Floats) -> Floats:
    if not risk.loss_function.has_curvature:
        raise ValueError("the Hessian needs the loss's curvature: pass it to Loss")
    return risk.gradients(w).require_finite(smooth_hessian(Design(risk), w.ravel()).matrix(), None)
