"""Minimisers of a smooth function with a known Hessian plus l1 ‖w‖₁."""

import math
from typing import Protocol

import numpy as np

from .._core.runtime.aliases import Floats
from ..gradients.lazy import Gradients
from ..gradients.statistics import moments
from .active_set import active_set, least_subgradient, soft_threshold
from .background import on_matrices
from .problem import EPSILON, ConvergenceError

__all__ = ["lasso_minimum", "proximal_newton", "soft_threshold"]

# The quadrature's relative error, by which a step may seem to raise the risk.
QUADRATURE_ERROR = 1e-12


class Stream(Protocol):
    """A risk whose value and derivatives are integrals over its rows' law."""

    @property
    def covariance(self) -> Floats: ...
    @property
    def l1(self) -> float: ...
    def value(self, w: Floats) -> float: ...
    def gradients(self, w: Floats) -> Gradients: ...
    def hessian_matrix(self, w: Floats) -> Floats: ...


def lasso_minimum(hessian: Floats, pull: Floats, l1: float) -> Floats:
    """The minimiser of w' hessian w / 2 - pull' w + l1 ‖w‖₁. Entries that should vanish are exactly 0."""
    if not l1:
        units = np.sqrt(hessian.diagonal())
        try:
            return np.asarray(on_matrices(np.linalg.solve, hessian / units / units[:, None], pull / units) / units)
        except np.linalg.LinAlgError:
            raise ConvergenceError("minimize met a singular Hessian; rescale the covariance, or add to l2") from None
    if (w := active_set(hessian, -pull, np.zeros_like(pull), l1, EPSILON)) is None:
        raise ConvergenceError("minimize could not settle which entries of w the l1 penalty sets to 0; add to l2")
    return w


def proximal_newton(risk: Stream, tol: float, max_iter: int) -> Floats:
    """Newton's method from 0, until a step changes the margins by less than `tol` of their spread."""
    covariance = risk.covariance
    w = np.zeros(len(covariance))
    value = risk.value(w)

    def spread(vector: Floats) -> float:
        return math.sqrt(abs(vector @ covariance @ vector))

    for _ in range(max_iter):
        known = moments(risk.gradients(w))
        smooth = known.mean - risk.l1 * np.sign(w)
        residual = math.sqrt(np.sum(least_subgradient(smooth, w, risk.l1) ** 2 / covariance.diagonal()))
        if residual <= 4 * EPSILON * math.sqrt(len(w) * known.variance / covariance.trace()):
            return w
        # Where the risk is flat, damping keeps a step about as long as w. It fades with the gradient.
        hessian = risk.hessian_matrix(w) + residual / (1 + spread(w)) * covariance
        if risk.l1:
            step = lasso_minimum(hessian, hessian @ w - smooth, risk.l1) - w
        else:
            step = lasso_minimum(hessian, -smooth, 0.0)
        if spread(step) <= tol * spread(w + step):
            return w + step
        while (found := risk.value(w + step)) > value * (1 + QUADRATURE_ERROR):
            step /= 2
        w, value = w + step, found
    raise ConvergenceError(f"minimize did not converge within max_iter={max_iter} steps; raise max_iter or tol")
