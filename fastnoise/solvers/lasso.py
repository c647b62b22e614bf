"""A smooth loss with l1: each Newton step goes to the minimiser of its quadratic model plus the penalty itself."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from .._core.optim.coordinates import ActiveSet, RowDescent
from .._core.passes.model import Model
from .._core.runtime.aliases import Floats
from .._core.simd.small_sums import dot, is_finite
from ..inputs.matrix import as_rows
from . import newton_steps
from .curvature import Hessian
from .narrowing import can_copy
from .newton import FINEST, FIRST_DAMPING, LAST_DAMPING, ROUGHEST, Newton, next_damping
from .objective import Objective
from .rounding import EPSILON, FLAT_PIVOT, ROUNDINGS

# The fewest columns that join a working set, and how often it may drop some.
FIRST_COLUMNS, MOST_DROPS = 64, 20
# A first set of sparse columns may have so many for each row.
BOLD_SHARE = 0.15
# A working set with this share of its columns in use was far too small.
CROWDED = 0.9
# Proximal steps give up after so many, and coordinate descent after so many sweeps in one of them.
MOST_STEPS, MOST_SWEEPS = 60, 2000
# The passes that a sweep over columns takes, and those of a Hessian from which sweeps are tried in its place.
SWEEP_COST, DEAR_HESSIAN, DEAR_SPARSE_HESSIAN = 2, 60, 20
# A step that ends on this share of its first slope, uphill, is taken whole, which keeps its zeros.
OVERSHOOT = 0.2
# A Hessian serves again until the margins have moved by this much. They are measured only after steps below this size.
STALE_MOVE, SHORT_STEP = 0.03, 3e-3


class WorkingSet:
    """The `chosen` columns are those in use, and those that pull hardest against l1."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.width, self.drops = objective, objective.design.model.rows.n_features, 0
        self.chosen = np.zeros(self.width, bool)
        pulls, rows = self._pulls(objective.first_gradient), objective.design.model.rows
        # Sparse columns are cheap to carry, and dear to copy again.
        bold = min(int(np.sum(pulls > 0)), int(BOLD_SHARE * rows.n)) if rows.sparse else 0
        self._add(pulls, max(FIRST_COLUMNS, bold))

    def _by_column(self, vector: Floats) -> Floats:
        largest: Floats = np.abs(vector).reshape(self.objective.design.classes, -1)[:, : self.width].max(axis=0)
        return largest

    def _pulls(self, gradient: Floats) -> Floats:
        """Positive for a column that l1 cannot hold at 0."""
        lengths = np.maximum(self.objective.columns[: self.width], np.finfo(float).tiny)
        return (self._by_column(gradient) - self.objective.risk.l1) / lengths

    def _add(self, pulls: Floats, count: int) -> None:
        others = np.flatnonzero(~self.chosen)
        self.chosen[others[np.argpartition(-pulls[others], count)[:count]] if count < len(others) else others] = True

    def renew(self, w: Floats, may_drop: bool) -> bool:
        """Choose again at w, unless l1 holds all other columns at 0."""
        pulls = self._pulls(self.objective.loss.gradient(w))
        if not (wanting := np.count_nonzero((pulls > 0) & ~self.chosen)):
            return False
        used = self._by_column(w) > 0
        room = np.count_nonzero(used) * (3 if used.sum() > CROWDED * self.chosen.sum() else 1)
        if may_drop and self.drops < MOST_DROPS:
            self.chosen, self.drops = used, self.drops + 1
        self._add(pulls, max(FIRST_COLUMNS, int(min(room, 2 * wanting))))
        return True


def _rounding(w: Floats, gradient: Floats, diagonal: Floats) -> Floats:
    """How much of each entry of the gradient may be due to it."""
    roots = np.sqrt(diagonal)
    return ROUNDINGS * EPSILON * (roots * dot(np.abs(w), roots) + np.abs(gradient))


class ProximalNewton(Newton):
    """A step is solved exactly with the Hessian, or where that is dear by coordinate descent on a copy of X."""

    def __init__(self, objective: Objective, w: Floats, tol: float, max_iter: int) -> None:
        super().__init__(objective.without_l1(), tol, max_iter)
        self.w, self.limits = w if w.any() else self.w, self.risk.l1 * self.design.penalised
        self.damping = FIRST_DAMPING if objective.has_flat_stretches else 0.0
        self.can_form = self.design.n_params <= newton_steps.DIRECT_SIZE
        cost = self.shortcuts.step_cost if self.can_form else math.inf
        dear = DEAR_SPARSE_HESSIAN if self.design.model.rows.sparse else DEAR_HESSIAN
        is_worth_it = cost > dear and self.design.classes == 1 and can_copy(self.risk, self.design.n_coef)
        self.sweeps = min(cost / SWEEP_COST, MOST_SWEEPS) if is_worth_it else 0

    @cached_property
    def _columns(self) -> Any:
        X = self.design.X
        return np.ascontiguousarray(X.T, float) if isinstance(X, np.ndarray) else X.T.tocsr().astype(float, copy=False)

    def _scaled_columns(self, factors: Floats) -> Model:
        """The columns of X as rows, with each row of X times its factor."""
        columns = self._columns
        if isinstance(columns, np.ndarray):
            scaled = columns * factors
        else:
            arrays = columns.data * factors.take(columns.indices), columns.indices, columns.indptr
            scaled = type(columns)(arrays, columns.shape)
        return Model(as_rows(scaled, "X")[1])

    def _by_sweeps(self, hessian: Hessian, gradient: Floats, accuracy: float) -> Floats | None:
        """An intercept is kept at its best throughout, which centres the columns."""
        design, width, ridge = self.design, self.design.model.rows.n_features, 2 * self.risk.l2
        w, diagonal, links, coupling = self.w[:width], hessian.diagonal(), np.zeros(width), 0.0
        if self.risk.intercept:
            links, coupling = design.combination(hessian.curvatures)[:width], float(-1 / diagonal[width])
        offset, curvatures = coupling * gradient[-1], diagonal[:width] + coupling * links * links
        slopes = gradient[:width] + links * offset
        violations = np.where(w, np.abs(slopes + self.risk.l1 * np.sign(w)), np.abs(slopes) - self.risk.l1)
        rounding, curved = _rounding(self.w, gradient, diagonal)[:width], curvatures > FLAT_PIVOT * diagonal[:width]
        if not is_finite(curvatures) or (violations > rounding)[~curved].any():
            return None
        rows, roots = np.flatnonzero(curved), np.sqrt(np.abs(curvatures))
        slack = rounding + accuracy * (violations[rows] / roots[rows]).max(initial=0) * roots
        factors = np.sqrt(np.concatenate([hessian.curvatures(block)[0] for block in design.blocks()]) / design.n)
        descent = RowDescent(
            self._scaled_columns(factors),
            w,
            self.risk.l1,
            -np.inf,
            np.inf,
            curvatures,
            slack,
            gradient[:width] - ridge * w,
            links,
            ridge,
            coupling,
        )
        descent.offset, visits = offset, self.sweeps * len(rows)
        # A descent loses sight of columns at 0, so only one that ends with its first sweep has seen them all.
        while (left := descent.descend(rows, 1, visits)) != visits - len(rows):
            if (visits := left) <= len(rows):
                return None
        return np.concatenate([descent.x, self.w[width:] + descent.offset])

    def _target(self, hessian: Hessian, gradient: Floats, accuracy: float) -> Floats | None:
        """The minimiser of the model. Only sweeps stop at the relative `accuracy`."""
        if self.sweeps and (target := self._by_sweeps(hessian, gradient, accuracy)) is not None:
            return target
        self.sweeps = 0
        if not self.can_form or not is_finite(matrix := hessian.matrix()):
            return None
        slack = _rounding(self.w, gradient, matrix.diagonal())
        return ActiveSet(matrix, gradient, self.w, self.limits, -np.inf, np.inf, slack, FLAT_PIVOT).minimum()

    @np.errstate(divide="ignore")
    def arrives(self, tol: float) -> bool:
        """Take steps until one has a size below `tol`. False if that fails, as it does on nearly dependent columns."""
        objective, spec, size, moved = self.objective, self.risk.loss_function, math.inf, math.inf
        is_last = tol <= self.tol
        for _ in range(MOST_STEPS):
            self._count_step()
            if moved > STALE_MOVE:
                hessian, moved = objective.hessian(self.w, self.damping), 0.0
            gradient = objective.gradient(self.w)
            accuracy = FINEST if spec.is_quadratic and is_last else min(max(math.sqrt(size), FINEST), ROUGHEST)
            if (target := self._target(hessian, gradient, accuracy)) is None:
                return False
            # The penalty is convex, so along the step it stays below its chord.
            step, toll = target - self.w, dot(self.limits, np.abs(target) - np.abs(self.w))
            descent = -dot(gradient, step) - toll
            if not math.isfinite(descent):
                return False
            size = math.sqrt(abs(descent) / objective.scale)
            move = self._largest_move(step) if spec.recession_cone and size <= max(SHORT_STEP, self.tol) else math.inf
            # On an exponential tail, a step that gains nothing can still be long.
            has_settled = move <= math.sqrt(tol) if spec.recession_cone else self.damping <= LAST_DAMPING
            if size <= tol and is_last and has_settled:
                self.w = target
                return True
            length, self.w = objective.search(self.w, step, descent, OVERSHOOT, toll)
            if size <= tol and not is_last:
                return True
            self.damping, moved = next_damping(self.damping, length), moved + move
        return False
