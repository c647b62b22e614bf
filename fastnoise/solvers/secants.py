"""L-BFGS, whose steps cost one gradient each, for as long as it is quicker than Newton's method."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._core.runtime.aliases import Floats
from .._core.simd.small_sums import accumulate, dot
from .krylov import Operator
from .objective import Objective

MEMORY = 6
# The steps are not scaled exactly. One that ends on this share of its first slope, uphill, still gains.
OVERSHOOT = 0.8
# What a step promises to gain goes with the square of its size, so this is one digit.
PROGRESS = 100


class Secant(NamedTuple):
    step: Floats
    change: Floats  # of the gradient
    curvature: float  # their product


def _direction(secants: Sequence[Secant], precondition: Operator, gradient: Floats) -> Floats:
    """The step downhill for the Hessian that fits the secants, and is otherwise like the preconditioner's."""
    rest, shares = -gradient, []
    for step, change, curvature in reversed(secants):
        shares.append(dot(step, rest) / curvature)
        accumulate(rest, 1, change, -shares[-1])
    direction = precondition(rest)
    if secants and (expected := dot(secants[-1].change, precondition(secants[-1].change))):
        direction *= secants[-1].curvature / expected
    for step, change, curvature in secants:
        accumulate(direction, 1, step, shares.pop() - dot(change, direction) / curvature)
    return direction


def glide(
    objective: Objective,
    w: Floats,
    precondition: Operator,
    patience: float,
    arrived: Callable[[Floats, Floats, float], bool],
) -> Floats:
    """Descend until `arrived(w, gradient, promised gain)`, or until a digit takes more than `patience` steps.

    Arriving proves nothing, since the steps may have missed a direction.
    """
    secants: deque[Secant] = deque(maxlen=MEMORY)
    gradient, goal, waited = objective.gradient(w), math.inf, 0
    while True:
        step = _direction(secants, precondition, gradient)
        descent = -dot(gradient, step)
        goal, waited = (descent / PROGRESS, 0) if descent < goal else (goal, waited + 1)
        if not 0 < descent < math.inf or waited >= patience or arrived(w, gradient, descent):
            return w
        length, w = objective.search(w, step, descent, OVERSHOOT)
        step *= length
        change = objective.gradient(w) - gradient
        gradient = objective.gradient(w)
        if (curvature := dot(step, change)) > 0:
            secants.append(Secant(step, change, curvature))
