"""The constants that say how fast a risk's gradients can change."""

from dataclasses import dataclass

from .._core.results import Result


@dataclass(frozen=True, eq=False, repr=False)
class Constants(Result):
    """How a risk curves. With d the distance between two points, and q one row's gradient:

    - `nu`: the risk is strongly convex with this modulus;
    - `delta`, `delta2`: every q changes by at most `delta * d + delta2`; infinite for an unbounded stream;
    - `delta_ms`, `delta2_ms`: the same for the root mean square of the change, over the rows;
    - `delta_risk`: the full gradient changes by at most `delta_risk * d + delta2_ms`.

    A smooth risk has `delta2 = delta2_ms = 0`.
    """

    nu: float
    delta: float
    delta2: float
    delta_ms: float
    delta2_ms: float
    delta_risk: float
