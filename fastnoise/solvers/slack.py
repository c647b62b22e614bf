"""Which margins and weights of a minimiser lie on straight pieces of the risk, and so could differ in another."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._core.runtime.aliases import Floats, Indices
from .._core.runtime.resources import TooLargeError
from ..risks.linear import LinearRisk
from .background import interruptibly
from .design import Design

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


def _multipliers(columns: Any, total: Floats) -> Floats:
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


def _sides(multipliers: Floats) -> Floats:
    """+1 at the lower end of the range, -1 at the upper, and 0 inside it."""
    return np.select([multipliers < TOUCHING, multipliers > 1 - TOUCHING], [1.0, -1.0])


def _chosen_rows(design: Design, rows: Indices) -> Any:
    """Those columns in which a minimiser can move."""
    from scipy import sparse

    if design.risk.l2:
        return sparse.csr_array(np.ones((len(rows), 1)))
    cloud = design.cloud()._replace(rows=rows)
    return (
        cloud.g.sparse_terms(rows, np.ones(len(rows))) if design.model.rows.sparse else sparse.csr_array(cloud.matrix())
    )


def _hinge_slack(design: Design, best: Floats, beyond: Floats) -> Slack:
    """On a kink, only the multipliers that make the minimiser stationary tell whether something is pinned."""
    from scipy import sparse

    risk, labels = design.risk, design.targets()
    pulls, penalised = design.weights(range(design.n)) * labels, design.penalised
    sides, weight_sides = np.where(beyond < -TOUCHING, -1.0, 1.0), np.sign(best) * penalised * bool(risk.l1)
    losing = pulls * (sides < 0)
    # Times n: the gradient without the kinks, which the rows on their kinks must cancel.
    total = design.n * (risk.l1 * weight_sides - design.combination(lambda rows: losing[None, rows.start : rows.stop]))
    on_kink = np.flatnonzero((np.abs(beyond) <= TOUCHING) & (pulls != 0))
    affordable = int(MOST_ENTRIES / (1 if risk.l2 else design.model.rows.entries_per_row + 1))
    if len(on_kink) > affordable:
        if total.any():
            raise TooLargeError("too many rows lie on the kink to find the nearest minimiser; read excess_risk")
        # With nothing to cancel, the other rows' multipliers can be 0.
        on_kink = on_kink[np.linspace(0, len(on_kink) - 1, affordable).astype(np.intp)]
    zeros = np.flatnonzero(penalised & (best == 0) & bool(risk.l1 and not risk.l2))
    columns = [(sparse.diags_array(pulls[on_kink]) @ _chosen_rows(design, on_kink)).T] if len(on_kink) else []
    if len(zeros):
        # A multiplier of 0 stands for the sign +1, and one of 1 for -1.
        total[zeros] += design.n * risk.l1
        columns.append(2 * design.n * risk.l1 * sparse.eye_array(design.n_params, format="csc")[:, zeros])
    if columns:
        found = _sides(_multipliers(sparse.hstack(columns), total[-1:] if risk.l2 else total))
        sides[on_kink], weight_sides[zeros] = np.split(found, [len(on_kink)])
    return Slack(sides * labels, np.abs(beyond), weight_sides)


def _smooth_slack(design: Design, best: Floats, margins: Floats) -> Slack:
    risk, sides, room = design.risk, np.zeros(design.n), np.zeros(design.n)
    if risk.loss == "huber":
        errors = margins - design.targets()
        room = np.abs(errors) - risk.huber_delta
        sides = np.sign(errors) * (room > -TOUCHING * risk.huber_delta)
    elif risk.loss == "squared_hinge":
        room = margins * design.targets() - 1
        sides = design.targets() * (room > -TOUCHING) * 1.0
    weight_sides = np.zeros(design.n_params)
    if risk.l1:
        # A weight at 0 can leave only if the loss pulls it as hard as the penalty holds it.
        pull = -risk.gradient(best).ravel()
        tied = np.sign(pull) * (np.abs(pull) > (1 - TOUCHING) * risk.l1)
        weight_sides = np.where(best == 0, tied, np.sign(best)) * design.penalised
    return Slack(sides, np.maximum(room, 0), weight_sides)


def slack_at(risk: LinearRisk, best: Floats) -> Slack:
    """At the flattened minimiser `best`. Rows without weight have side 0."""
    design, every = Design(risk), range(risk.n)
    margins = design.margins(best, every)[0]
    if risk.loss_function.jump:
        found = _hinge_slack(design, best, margins * design.targets() - (risk.loss == "hinge"))
    else:
        found = _smooth_slack(design, best, margins)
    return Slack(found.row_sides * (design.weights(every) > 0), found.row_room, found.weight_sides * (not risk.l2))
