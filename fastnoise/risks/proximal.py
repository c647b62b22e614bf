"""Minimisers of a smooth function with a known Hessian plus l1 ‖w‖₁."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from .._core.aliases import Floats
from .._core.small_sums import squared_norm
from .curvature import EPSILON
from .minimization import ConvergenceError

if TYPE_CHECKING:
    from .gaussian import GaussianRisk


def shrunk(values: Floats, amount: float) -> Floats:
    return values - np.clip(values, -amount, amount)


def lasso_minimum(hessian: Floats, pull: Floats, l1: float) -> Floats:
    """The minimiser of w' hessian w / 2 - pull' w + l1 ‖w‖₁. Entries that should vanish are exactly 0."""
    from scipy.optimize import lsq_linear

    units = np.sqrt(hessian.diagonal())
    hessian, pull, limits = hessian / np.outer(units, units), pull / units, l1 / units
    signs, free = np.zeros_like(pull), np.full(len(pull), not l1)
    if l1 and (np.abs(pull) > limits).any():
        # The dual is least squares in a box. An entry of w is non-zero only where the dual touches a wall.
        whiten, size = np.linalg.inv(np.linalg.cholesky(hessian)), limits.max()
        box = (-limits / size, limits / size)
        dual = lsq_linear(whiten, whiten @ pull / size, box, "bvls", tol=1e-15, max_iter=10 * len(pull))
        if not dual.success:
            raise ConvergenceError("minimize could not settle which entries of w the l1 penalty sets to 0")
        signs, free = dual.active_mask.astype(float), dual.active_mask != 0
    w = np.zeros_like(pull)
    w[free] = np.linalg.solve(hessian[np.ix_(free, free)], (pull - limits * signs)[free])
    result: Floats = w / units
    return result


def proximal_newton(risk: GaussianRisk, tol: float, max_iter: int) -> Floats:
    """Newton's method from 0, until a step changes the margins by less than `tol` of their spread."""
    features, w = risk._features, np.zeros(risk.w_shape)
    covariance, value = features.matrix(), risk.value(w)

    def spread(vector: Floats) -> float:
        return math.sqrt(squared_norm(features.whitened(vector)))

    for _ in range(max_iter):
        known = risk.gradients(w)._moments(False, False)
        smooth = known.mean - risk.l1 * np.sign(w)
        least_subgradient = np.where(w, known.mean, shrunk(smooth, risk.l1))
        residual = math.sqrt(np.sum(least_subgradient**2 / covariance.diagonal()))
        if residual <= 4 * EPSILON * math.sqrt(len(w) * known.variance / features.trace):
            return w
        # Where the risk is flat, damping keeps a step about as long as w. It fades with the gradient.
        hessian = risk._hessian(w) + residual / (1 + spread(w)) * covariance
        if risk.l1:
            step = lasso_minimum(hessian, hessian @ w - smooth, risk.l1) - w
        else:
            step = lasso_minimum(hessian, -smooth, 0.0)
        if spread(step) <= tol * spread(w + step):
            return w + step
        while (found := risk.value(w + step)) > value * (1 + 1e-12):
            step /= 2
        w, value = w + step, found
    raise ConvergenceError(f"minimize did not converge within max_iter={max_iter} steps; raise max_iter or tol")
