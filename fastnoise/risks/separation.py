"""Decides whether a risk keeps falling along some direction, so that it has no minimiser."""

from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from .._core.aliases import Floats
from .._core.passes import copy_of_rows
from .._core.resources import require_memory
from .background import interruptibly
from .curvature import Design

# Relative to the row that a direction favours most, how far another may lie on the wrong side.
SLACK = 1e-9
SECONDS = 20.0  # for one linear program


def encoded_targets(design: Design) -> Floats:
    """The targets as the loss reads them; generated rows have to be made for that."""
    risk = design.risk
    if risk._targets:
        return risk._targets.encoded
    require_memory(8.0 * design.n, f"the labels and multipliers of {design.n} rows")
    return np.concatenate([copy_of_rows(risk._model, rows)[1] for rows in design.blocks(design.span)])


def _conditions(design: Design, X: Any) -> Any:
    """Unit rows A, such that no loss rises for ever along d just if A d >= 0."""
    escape = design.risk._spec.escape
    assert escape is not None
    counted = np.flatnonzero(design.weights(range(design.n)))
    rows, signs = escape(encoded_targets(design)[counted], design.classes)
    chosen = X[counted[rows]]
    A = sparse.hstack([sparse.diags_array(column, dtype=float) @ chosen for column in signs.T], format="csr")
    lengths = abs(A).max(axis=1).toarray().ravel()
    return sparse.diags_array(1 / np.where(lengths > 0, lengths, 1)) @ A


def _escapes(A: Any, direction: Floats) -> bool:
    gains = A @ direction
    return bool(gains.max() > 0 and gains.min() >= -SLACK * gains.max())


def _search(A: Any) -> bool | None:
    """Maximise sum(A d) subject to A d >= 0, imposing only the rows that earlier answers broke."""
    gain, imposed = A.sum(axis=0), np.zeros(A.shape[0], bool)
    direction = np.sign(gain)
    while gain @ direction > 1e-6:
        if _escapes(A, direction):
            return True
        gains = np.where(imposed, 0, A @ direction)
        if gains.min() >= 0:
            break
        worst = np.argsort(gains)[: 4 * A.shape[1] + 100]
        imposed[worst[gains[worst] < 0]] = True
        constraints = LinearConstraint(A[np.flatnonzero(imposed)], 0)
        options: Any = {"time_limit": SECONDS}
        found = interruptibly(partial(milp, -gain, constraints=constraints, bounds=Bounds(-1, 1), options=options))
        if not found.success:
            return None
        direction = found.x
    return False


def intercept_escapes(design: Design) -> bool:
    """Whether the intercept alone can lower the risk for ever, which no penalty prevents."""
    escape = design.risk._spec.escape
    assert escape is not None
    targets = encoded_targets(design)[design.weights(range(design.n)) > 0]
    signs = escape(np.unique(targets), design.classes)[1]
    return any(_escapes(signs, sign * unit) for unit in np.eye(design.classes) for sign in (1, -1))


def is_separable(design: Design, guesses: list[Floats]) -> bool | None:
    """Whether an unpenalised risk has no minimiser; None if that could not be decided in time."""
    entries = design.n * (design.risk._model.rows.entries_per_row + 1)
    require_memory(6.0 * entries * design.classes, "testing whether the risk has a minimiser")
    X = sparse.csr_array(design.explicit(range(design.n)))
    A = _conditions(design, X)
    # A column with one sign only, such as a rare word that one class never uses, is the common case.
    if ((A.min(axis=0).toarray() < 0) != (A.max(axis=0).toarray() > 0)).any():
        return True
    if any(_escapes(A, guess) for guess in guesses):
        return True
    if design.risk.intercept:
        # The intercept absorbs the columns' offsets, which would swamp the solver's tolerances.
        offsets = np.maximum(X.min(axis=0).toarray(), 0) + np.minimum(X.max(axis=0).toarray(), 0)
        offsets = sparse.csr_array(np.append(offsets.ravel()[:-1], 0)[None])
        A = _conditions(design, X - sparse.csr_array(np.ones((design.n, 1))) @ offsets)
    sizes = abs(A).max(axis=0).toarray().ravel()
    return _search(A @ sparse.diags_array(1 / np.where(sizes > 0, sizes, 1)))
