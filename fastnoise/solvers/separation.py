"""Decides whether a risk keeps falling along some direction, so that it has no minimiser.

The loss's recession cone gives conditions on the margins. A direction that meets them all, and one strictly, is an
escape. X is read in blocks, and never copied whole.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from .._core.runtime.aliases import Array, Floats, Indices
from .background import interruptibly
from .design import Design
from .problem import ConvergenceError

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Relative to the row that a direction favours most, how far another may lie on the wrong side.
SLACK = 1e-9
SECONDS = 20.0  # for one linear program
# A smaller total gain is within the program's own tolerances.
LEAST_GAIN = 1e-6
# The conditions that each program imposes beyond the last: a vertex rests on one for each weight.
ROWS_PER_WEIGHT, LEAST_ROWS = 4, 100


def refuse_escape(is_certain: bool = True) -> NoReturn:
    raise ConvergenceError(
        f"the risk {'has' if is_certain else 'seems to have'} no minimiser: it keeps falling as w grows, "
        "because some direction separates all or part of the rows; add a penalty, such as l2=1e-6"
    )


def _conditions(design: Design, numbers_per_row: float = 1) -> Iterator[tuple[range, Indices, Array]]:
    """For each block of rows: the place in it of each condition's row, and the signs of that row's margins."""
    assert design.loss.recession_cone is not None
    for rows in design.blocks(design.classes + numbers_per_row):
        if len(counted := np.flatnonzero(design.weights(rows))):
            places, signs = design.loss.recession_cone(design.targets(rows)[counted], design.classes)
            yield rows, counted[places], signs


def require_held_intercept(design: Design) -> None:
    """No penalty keeps the intercept from escaping."""
    found = [((signs > 0).any(axis=0), (signs < 0).any(axis=0)) for _, _, signs in _conditions(design)]
    if np.not_equal(*np.any(found, axis=0)).any():
        raise ConvergenceError(
            "the risk has no minimiser: it keeps falling as the intercept grows, because a class has no rows "
            "of positive weight, or every count is 0"
        )


def require_two_sided_columns(design: Design) -> None:
    """The common escape is that of one weight alone, such as a rare word's that one class never uses."""
    gains, losses = np.zeros((2, design.n_coef, design.classes))
    for rows, places, signs in _conditions(design, design.n_entries / design.n / design.classes):
        X, (up, down) = design.copy(rows), np.zeros((2, len(rows), design.classes))
        for marks, (condition, margin) in ((up, np.nonzero(signs > 0)), (down, np.nonzero(signs < 0))):
            marks[places[condition], margin] = 1
        positive, negative = (X > 0).T, (X < 0).T
        gains += positive @ up + negative @ down
        losses += positive @ down + negative @ up
    if ((gains > 0) != (losses > 0)).any():
        refuse_escape()


def _is_escape(design: Design, direction: Floats) -> bool:
    least = most = 0.0
    for rows, places, signs in _conditions(design):
        gains = np.einsum("ik,ki->i", signs, design.margins(direction, rows)[:, places])
        gains /= np.sqrt(np.maximum(design.squared_lengths(rows)[places], np.finfo(float).tiny))
        least, most = gains.min(initial=least), gains.max(initial=most)
    return most > 0 and least >= -SLACK * most


def _constraints(design: Design, centre: Floats, sizes: Floats) -> Iterator[csr_array]:
    """Blocks of unit rows A, on centred and scaled columns, such that the conditions are A d >= 0."""
    from scipy import sparse

    entries = design.n_entries / design.n + np.count_nonzero(centre)
    for rows, places, signs in _conditions(design, 2 * entries):
        X = sparse.csr_array(design.copy(rows)) - sparse.csr_array(np.ones((len(rows), 1))) @ sparse.csr_array([centre])
        X = (X @ sparse.diags_array(1 / sizes))[places]
        A = sparse.hstack([sparse.diags_array(column, dtype=float) @ X for column in signs.T], format="csr")
        lengths = abs(A).max(axis=1).toarray().ravel()
        yield sparse.diags_array(1 / np.where(lengths > 0, lengths, 1)) @ A


def _column_units(design: Design) -> tuple[Floats, Floats]:
    """The intercept absorbs the columns' offsets, which would swamp the program's tolerances."""
    from scipy import sparse

    low, high = np.full(design.n_coef, np.inf), np.full(design.n_coef, -np.inf)
    for rows in design.blocks(design.n_entries / design.n + 1):
        X = sparse.csr_array(design.copy(rows))
        low, high = np.minimum(low, X.min(axis=0).toarray().ravel()), np.maximum(high, X.max(axis=0).toarray().ravel())
    centre = np.clip(0, low, high) * design.penalised[: design.n_coef] * design.intercept
    sizes = np.maximum(high - centre, centre - low)
    return centre, np.where(sizes > 0, sizes, 1)


def require_no_separation(design: Design, guesses: list[Floats]) -> None:
    """Failing the guesses, maximise sum(A d) subject to A d >= 0, imposing only the rows that earlier answers broke."""
    from scipy import optimize, sparse

    if any(_is_escape(design, guess) for guess in guesses):
        refuse_escape()
    require_two_sided_columns(design)
    blocks = partial(_constraints, design, *_column_units(design))
    gain, count = np.sum([A.sum(axis=0) for A in blocks()], axis=0), ROWS_PER_WEIGHT * design.n_params + LEAST_ROWS
    direction, imposed = np.sign(gain), sparse.csr_array((0, design.n_params))
    while gain @ direction > LEAST_GAIN:
        worst, most = imposed[:0], 0.0
        for A in blocks():
            A = sparse.vstack([worst, A], format="csr")
            gains = A @ direction
            worst, most = A[np.argsort(gains)[:count]], max(most, gains.max())
        gains = worst @ direction
        if gains.min() >= -SLACK * most:
            refuse_escape()
        # The program meets its constraints only within a tolerance, so nothing is learnt by imposing them again.
        if gains.min() >= 2 * (imposed @ direction).min(initial=0):
            return
        imposed = sparse.vstack([imposed, worst[np.flatnonzero(gains < 0)]], format="csr")
        constraints, box = optimize.LinearConstraint(imposed, 0), optimize.Bounds(-1, 1)
        program = partial(optimize.milp, -gain, constraints=constraints, bounds=box, options={"time_limit": SECONDS})
        found = interruptibly(program)
        if not found.success:
            refuse_escape(is_certain=False)
        direction = found.x
