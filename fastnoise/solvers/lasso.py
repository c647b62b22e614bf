"""Proximal Newton steps, for a smooth loss with l1: each goes to the minimiser of its quadratic model plus the penalty.

On wide data a step moves only a working set of columns. See Yuan, Ho and Lin, "An improved GLMNET for L1-regularized
logistic regression" (2012).
"""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from .._core.optim.coordinates import RowDescent
from .._core.passes.model import Model
from .._core.runtime.aliases import Array, Floats
from .._core.simd.small_sums import dot
from ..inputs.matrix import Matrix, as_rows
from . import newton_steps
from .active_set import active_set, least_subgradient
from .curvature import Hessian
from .design import Design
from .lagrangian import augmented_lagrangian
from .newton import Newton
from .newton_steps import Step
from .objective import Objective
from .problem import ROUNDING

if TYPE_CHECKING:
    from scipy.sparse import csc_array

# Up to this size all columns move. Above it, at least so many may join the working set in one step.
WHOLE_SIZE, JOINING = 512, 64
# The most entries of X that are copied.
COPIED_NUMBERS = 1 << 24
# It gives up after so many steps, and coordinate descent after so many sweeps in one of them.
MOST_STEPS, MOST_SWEEPS = 200, 2000
# Below this share of its diagonal entry, a pivot of a Gram matrix has too few digits to tell it from 0.
FLAT_PIVOT = 1e-10


def _scaled_columns(X: Matrix | csc_array, factors: Floats) -> Matrix:
    """The columns of X as rows, with each row of X times its factor."""
    from scipy.sparse import csr_array

    if isinstance(X, np.ndarray):
        return np.multiply(X.T, factors, order="C")
    columns = csr_array(X.T)
    return csr_array((columns.data * factors.take(columns.indices), columns.indices, columns.indptr), columns.shape)


class ProximalNewton(Newton):
    def __init__(self, objective: Objective, max_iter: int) -> None:
        super().__init__(objective, max_iter)
        self.l1, self.may_sweep = objective.risk.l1, self.design.classes == 1
        self.limits = self.l1 * self.design.penalised

    @cached_property
    def _by_column(self) -> Matrix | csc_array:
        X = self.design.X
        assert X is not None
        return X if isinstance(X, np.ndarray) or X.nnz > COPIED_NUMBERS else X.tocsc()

    def copy_of(self, chosen: Array) -> Matrix | csc_array | None:
        """These columns; None if X is narrow, or they are too many."""
        design = self.design
        if design.X is None or design.n_params <= WHOLE_SIZE:
            return None
        is_small = min(design.n * int(chosen.sum()), design.n_entries) <= COPIED_NUMBERS
        return self._by_column[:, np.flatnonzero(chosen)] if is_small else None

    def working_set(self, gradient: Floats) -> Array:
        """The columns in use, and up to as many of those that pull hardest against l1."""
        design = self.design
        chosen = design.columns_of(self.w != 0)
        pulls = np.abs(gradient).reshape(design.classes, -1)[:, : design.n_features].max(axis=0) - self.l1
        wanting, room = np.flatnonzero((pulls > 0) & ~chosen), max(JOINING, int(chosen.sum()))
        # Coordinate descent, which takes one class, finds sparse columns cheap to carry.
        if len(wanting) > room and not (design.is_sparse and design.classes == 1):
            wanting = wanting[np.argpartition(-pulls[wanting] / self.objective.lengths[wanting], room)[:room]]
        chosen[wanting] = True
        return chosen

    def _by_sweeps(
        self, X: Matrix | csc_array, hessian: Hessian, w: Floats, gradient: Floats, accuracy: float
    ) -> Floats | None:
        """Coordinate descent on the columns X. An intercept is kept at its best throughout, which centres them."""
        design, width, ridge = self.design, X.shape[1], 2 * self.objective.risk.l2
        factors = np.sqrt(np.concatenate([hessian.curvatures(rows)[0] for rows in design.blocks()]) / design.n)
        columns = _scaled_columns(X, factors)
        model, links, coupling = Model(as_rows(columns, "X")[1]), np.zeros(width), 0.0
        diagonal = (columns**2) @ np.ones(design.n) + ridge
        if design.intercept:
            links, coupling = columns @ factors, -1 / np.sum(factors**2)
        x, offset, curvatures = w[:width], coupling * gradient[-1], diagonal + coupling * links * links
        slopes, lengths = gradient[:width] + links * offset, np.sqrt(diagonal)
        rounding = ROUNDING * (lengths * dot(np.abs(x), lengths) + np.abs(gradient[:width]))
        violations = np.abs(least_subgradient(slopes, x, self.l1))
        curved = curvatures > FLAT_PIVOT * diagonal
        if not np.isfinite(curvatures).all() or (violations > rounding)[~curved].any():
            return None
        rows, roots = np.flatnonzero(curved), np.sqrt(np.abs(curvatures))
        slack = rounding + accuracy * (violations[rows] / roots[rows]).max(initial=0) * roots
        linear = gradient[:width] - ridge * x
        descent = RowDescent(model, x, self.l1, -np.inf, np.inf, curvatures, slack, linear, links, ridge, coupling)
        descent.offset = offset
        if descent.descend(rows, 1, MOST_SWEEPS * len(rows) + 1) <= 0:
            return None
        return np.concatenate([descent.x, w[width:] + descent.offset])

    def _by_active_set(self, hessian: Hessian, w: Floats, gradient: Floats) -> Floats | None:
        if len(w) > newton_steps.DIRECT_SIZE or not np.isfinite(matrix := hessian.matrix()).all():
            return None
        return active_set(matrix, gradient, w, self.l1 * hessian.design.penalised, FLAT_PIVOT)

    def direction(self, hessian: Hessian, gradient: Floats, accuracy: float) -> Step | None:
        design, chosen = self.design, self.working_set(gradient)
        if self.iterations > MOST_STEPS:
            return None
        if (X := self.copy_of(chosen)) is None:
            target = self._by_active_set(hessian, self.w, gradient)
            return None if target is None else Step(target - self.w)
        moving, target = design.entries_of(chosen), None
        w, gradient, step = self.w[moving], gradient[moving], np.zeros(design.n_params)
        if self.may_sweep and len(w) > (JOINING if design.is_sparse else WHOLE_SIZE):
            target = self._by_sweeps(X, hessian, w, gradient, accuracy)
            # Columns that are too correlated for sweeps will be so in the next step too.
            self.may_sweep = target is not None
        if target is None:
            narrow = Hessian(Design(design.risk, columns=X), hessian.curvatures, hessian.ridge[moving])
            if (target := self._by_active_set(narrow, w, gradient)) is None:
                return None
        step[moving] = target - w
        return Step(step)


def proximal_descent(objective: Objective, tol: float, max_iter: int) -> Floats:
    """Where proximal steps fail, as on nearly dependent columns, the working sets go on while they are worth a copy."""
    descent, design = ProximalNewton(objective, max_iter), objective.design
    if descent.descend(tol):
        return descent.w
    solved = np.zeros(design.n_features, bool)
    while (chosen := solved | descent.working_set(objective.gradient(descent.w))).sum() > solved.sum():
        if (X := descent.copy_of(chosen)) is None:
            return augmented_lagrangian(objective, tol, max_iter)
        solved, descent.w = chosen, np.zeros(design.n_params)
        narrow = Objective(Design(design.risk, columns=X))
        descent.w[design.entries_of(chosen)] = augmented_lagrangian(narrow, tol, max_iter)
    return descent.w
