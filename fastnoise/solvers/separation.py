"""Decides whether a risk keeps falling along some direction, so that it has no minimiser."""

from functools import partial
from typing import Any

import numpy as np

from .._core.runtime.aliases import Array, Floats
from .._core.runtime.resources import require_memory
from ..inputs.labels import distinct_labels
from .background import interruptibly
from .design import Design

# Relative to the row that a direction favours most, how far another may lie on the wrong side.
SLACK = 1e-9
SECONDS = 20.0  # for one linear program
# A smaller total gain is within the program's own tolerances.
LEAST_GAIN = 1e-6
# The rows that each program imposes beyond the last: a vertex rests on one for each weight.
ROWS_PER_WEIGHT, LEAST_ROWS = 4, 100


def _conditions(design: Design, X: Any) -> Any:
    """Unit rows A, such that no loss rises for ever along d just if A d >= 0."""
    from scipy import sparse

    escape = design.risk.loss_function.recession_cone
    assert escape is not None
    counted = np.flatnonzero(design.weights(range(design.n)))
    rows, signs = escape(design.targets()[counted], design.classes)
    chosen = X[counted[rows]]
    A = sparse.hstack([sparse.diags_array(column, dtype=float) @ chosen for column in signs.T], format="csr")
    lengths = abs(A).max(axis=1).toarray().ravel()
    return sparse.diags_array(1 / np.where(lengths > 0, lengths, 1)) @ A


def _is_one_sided(least: Floats, most: Floats) -> Array:
    """For each column of the conditions, whether moving its weight alone is an escape."""
    one_sided: Array = (least < 0) != (most > 0)
    return one_sided


def _escapes(A: Any, direction: Floats) -> bool:
    gains = A @ direction
    return bool(gains.max() > 0 and gains.min() >= -SLACK * gains.max())


def _search(A: Any) -> bool | None:
    """Maximise sum(A d) subject to A d >= 0, imposing only the rows that earlier answers broke."""
    from scipy.optimize import Bounds, LinearConstraint, milp

    gain, imposed = A.sum(axis=0), np.zeros(A.shape[0], bool)
    direction = np.sign(gain)
    while gain @ direction > LEAST_GAIN:
        if _escapes(A, direction):
            return True
        gains = np.where(imposed, 0, A @ direction)
        if gains.min() >= 0:
            break
        worst = np.argsort(gains)[: ROWS_PER_WEIGHT * A.shape[1] + LEAST_ROWS]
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
    escape = design.risk.loss_function.recession_cone
    assert escape is not None
    targets, weights = design.targets(), design.risk.sample_weight
    signs = escape(distinct_labels(targets if weights is None else targets[weights > 0]), design.classes)[1]
    return bool(_is_one_sided(signs.min(axis=0), signs.max(axis=0)).any())


def is_separable(design: Design, guesses: list[Floats]) -> bool | None:
    """Whether an unpenalised risk has no minimiser; None if that could not be decided in time."""
    from scipy import sparse

    entries = design.n * (design.risk.model.rows.entries_per_row + 1)
    require_memory(6.0 * entries * design.classes, "testing whether the risk has a minimiser")
    X = sparse.csr_array(design.explicit())
    A = _conditions(design, X)
    # A column with one sign only, such as a rare word that one class never uses, is the common case.
    if _is_one_sided(A.min(axis=0).toarray(), A.max(axis=0).toarray()).any():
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
