"""The Hessian of a linear risk."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from .._core.passes import products, walk
from .._core.runtime.aliases import Floats
from ..gradients.weighted_rows import require_covariance
from .design import Design, keeping_last

if TYPE_CHECKING:
    from ..risks.linear import LinearRisk

CURVATURE = 2


def loss_curvatures(design: Design, w: Floats, rows: range) -> Floats:
    """Each row's weighted second derivative; with several classes, their probabilities."""
    if design.risk.loss_function.is_quadratic:
        return design.risk.loss_function.max_curvature * design.weights(rows)[None]
    if design.classes == 1:
        return walk.loss_terms(design.model, w, rows, CURVATURE)[None]
    from scipy.special import softmax

    probabilities: Floats = softmax(design.margins(w, rows), axis=0)
    return probabilities


def _over_pairs(parts: Floats, classes: int) -> Floats:
    """diag(p) - p p' is a sum over pairs of classes, in which nothing cancels. This joins the pairs' matrices."""
    span, each = parts.shape[1], np.arange(classes)
    blocks, (j, k) = np.zeros((classes, span, classes, span)), np.nonzero(each[:, None] < each)
    blocks[j, :, k] = blocks[k, :, j] = -parts
    blocks[each, :, each] = -blocks.sum(axis=2)
    return blocks.reshape(classes * span, -1)


class Hessian:
    """X' diag(curvatures) X / n + diag(ridge), for flattened w. `curvatures(rows)` is like `loss_curvatures`."""

    def __init__(self, design: Design, curvatures: Callable[[range], Floats], ridge: Floats) -> None:
        self.design, self.ridge = design, ridge
        self.curvatures = keeping_last(curvatures)
        self._data_matrix: Floats | None = None

    def matrix(self) -> Floats:
        require_covariance(self.design.n_params)
        if self._data_matrix is None:
            design = self.design
            grams = design.mean(lambda rows: products.Grams(design.model, rows, None, self.curvatures(rows)).matrices())
            self._data_matrix = grams[0] if design.classes == 1 else _over_pairs(grams, design.classes)
        total = self._data_matrix.copy()
        total.ravel()[:: len(total) + 1] += self.ridge
        return total

    def diagonal(self) -> Floats:
        return self._data_diagonal + self.ridge

    @functools.cached_property
    def _data_diagonal(self) -> Floats:
        def factors(rows: range) -> Floats:
            c = self.curvatures(rows)
            return c if self.design.classes == 1 else self.design.weights(rows) * c * (1 - c)

        return self.design.column_squares(factors)

    def of_intercepts(self) -> Floats:
        """The rows and columns that belong to the intercepts, without reading X."""
        design = self.design
        if design.classes == 1:
            return design.mean(lambda rows: self.curvatures(rows).sum(keepdims=True))
        pairs = design.mean(lambda rows: np.einsum("ji,ki", (p := self.curvatures(rows)) * design.weights(rows), p))
        return _over_pairs(pairs[np.triu_indices(design.classes, 1)][:, None, None], design.classes)

    def times(self, v: Floats) -> Floats:
        design = self.design
        total = design.mean(lambda rows: products.HessianProduct(design.model, rows, v, self.curvatures(rows)).sums())
        total += self.ridge * v
        return total


def smooth_hessian(design: Design, w: Floats) -> Hessian:
    """That of the loss and the l2 penalty at w."""
    return Hessian(design, functools.partial(loss_curvatures, design, w), 2 * design.risk.l2 * design.penalised)


def hessian(risk: LinearRisk, w: Floats) -> Floats:
    with np.errstate(over="ignore", invalid="ignore"):
        return risk.gradients(w).require_finite(smooth_hessian(Design(risk), w.ravel()).matrix(), None)
