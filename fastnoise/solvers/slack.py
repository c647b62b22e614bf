"""Which margins and weights of a minimiser lie on straight pieces of the risk, and so could differ in another."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .._core.runtime.aliases import Floats
from .._core.runtime.resources import TooLargeError
from .background import interruptibly
from .curvature import loss_curvatures
from .design import Design
from .kinks import KinkedRows
from .objective import Objective

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# A margin this near a kink is on it, and so is a multiplier this near the end of its range.
TOUCHING = 1e-7
# A multiplier is kept this far inside its range where it can be, since each that is pins a margin or a weight.
INSIDE = 1e-3
# The most entries of X in the linear program for the multipliers.
MOST_ENTRIES = 1 << 20


class Slack(NamedTuple):
    """A margin may move without limit towards its side, +1 or -1, and by its room the other way; at side 0, not at all.

    Under `l1` alone, a weight may take any value with the sign of its side, and must stay 0 at side 0.
    """

    row_sides: Floats
    row_room: Floats
    weight_sides: Floats


def _multipliers(columns: csr_array, total: Floats) -> Floats:
    """Numbers between 0 and 1 with `columns @ them = total`, of which as few as possible are 0 or 1."""
    from scipy import optimize, sparse

    count = columns.shape[1]
    # Each is a sum of three parts. The first is paid for being full, and the last for being empty.
    costs, tops = np.repeat([-1.0, 0, 1], count), np.repeat([INSIDE, 1 - 2 * INSIDE, INSIDE], count)
    equations = optimize.LinearConstraint(sparse.hstack([columns] * 3), total, total)
    found = interruptibly(lambda: optimize.milp(costs, constraints=equations, bounds=optimize.Bounds(0, tops)))
    if found.x is None:
        raise ValueError("the set of minimisers is lost in rounding; rescale X or add to l2, or read excess_risk")
    multipliers: Floats = found.x.reshape(3, -1).sum(0)
    return multipliers


def _kinked_slack(design: Design, best: Floats) -> Slack:
    """On a knot, only the multipliers that make the minimiser stationary tell whether something is pinned."""
    from scipy import sparse

    risk, rows, penalised = design.risk, KinkedRows(design), design.penalised
    excesses = rows.excesses(best)
    is_on_knot = np.abs(excesses) <= TOUCHING * rows.unit
    # On its knot, a row's slope goes from the gentler side's at a multiplier of 0 to the steeper side's at 1.
    sides = np.where(is_on_knot, np.where(rows.high > -rows.low, -1.0, 1.0), np.sign(excesses))
    slopes, weight_sides = rows.weights * np.where(sides > 0, rows.high, rows.low), np.sign(best) * penalised
    # Times n: the gradient that the multipliers must cancel.
    total = -design.n * (risk.l1 * weight_sides + design.combination(lambda part: slopes[part.start : part.stop]))
    knotted = np.flatnonzero(is_on_knot & (rows.weights > 0))
    affordable = int(MOST_ENTRIES / (1 if risk.l2 else design.n_entries / design.n + 1))
    if len(knotted) > affordable:
        if total.any():
            raise TooLargeError("too many rows lie on the kink to find the nearest minimiser; read excess_risk")
        # With nothing to cancel, the other rows' multipliers can be 0.
        knotted = knotted[np.linspace(0, len(knotted) - 1, affordable).astype(np.intp)]
    zeros, columns = np.flatnonzero(penalised & (best == 0) & bool(risk.l1 and not risk.l2)), []
    if len(knotted):
        # Under l2, only the intercept can move.
        X = sparse.csr_array(np.ones((len(knotted), 1)) if risk.l2 else design.copy(knotted))
        columns.append(X.T @ sparse.diags_array((rows.weights * sides * (rows.low - rows.high))[knotted]))
    if len(zeros):
        # A multiplier of 0 stands for the sign +1, and one of 1 for -1.
        total[zeros] -= design.n * risk.l1
        columns.append(-2 * design.n * risk.l1 * sparse.eye_array(design.n_params, format="csc")[:, zeros])
    if columns:
        found = _multipliers(sparse.hstack(columns, format="csr"), total[-1:] if risk.l2 else total)
        ends = np.select([found < TOUCHING, found > 1 - TOUCHING], [1.0, -1.0])
        sides[knotted] *= ends[: len(knotted)]
        weight_sides[zeros] = ends[len(knotted) :]
    return Slack(sides, np.abs(excesses), weight_sides * bool(risk.l1))


def _smooth_slack(design: Design, best: Floats) -> Slack:
    objective, every = Objective(design), range(design.n)
    sides, room, weight_sides = np.zeros(design.n), np.zeros(design.n), np.zeros(design.n_params)
    if design.loss.recession_cone is None and not design.loss.is_quadratic:
        y, margins = design.targets(every), design.margins(best, every)[0] + design.offsets(every)
        if (knots := design.loss.knots(y)) is not None:
            unit = np.ptp(knots, axis=0) if len(knots) > 1 else 1.0
            for side, knot in ((-1, knots.min(axis=0)), (1, knots.max(axis=0))):
                near, far = (design.loss.derivative(knot + side * k * (1 + np.abs(knot)), y) for k in (1, 2))
                is_beyond = (near == far) & (side * (margins - knot) > -TOUCHING * unit)
                sides[is_beyond], room[is_beyond] = side, np.maximum(side * (margins - knot), 0)[is_beyond]
        if ((loss_curvatures(design, best, every)[0] == 0) & (sides == 0) & (design.weights(every) > 0)).any():
            raise ValueError(
                "the nearest minimiser is unknown, as the loss is straight at some rows' margins, and not beyond "
                "its outer knots; define its knots method, or read excess_risk"
            )
    if l1 := design.risk.l1:
        # A weight at 0 can leave only if the loss pulls it as hard as the penalty holds it.
        pull = -objective.gradient(best)
        tied = np.sign(pull) * (np.abs(pull) > (1 - TOUCHING) * l1)
        weight_sides = np.where(best == 0, tied, np.sign(best)) * design.penalised
    return Slack(sides, room, weight_sides)


def slack_at(design: Design, best: Floats) -> Slack:
    """At the flattened minimiser `best`. Rows without weight have side 0."""
    sides, room, weight_sides = (_kinked_slack if design.loss.jump else _smooth_slack)(design, best)
    return Slack(sides * (design.weights(range(design.n)) > 0), room, weight_sides * (not design.risk.l2))
