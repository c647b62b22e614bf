"""The gradients' moments at many points, such as those of an SGD path."""

from typing import Any

from .._core.runtime.aliases import ArrayLike, Floats
from .._core.runtime.arguments import as_floats
from ..gradients.statistics import Moments


def as_points(risk: Any, w: ArrayLike, name: str) -> Floats:
    """One point or a sequence of them, as an array of shape (points, *risk.w_shape)."""
    if not hasattr(risk, "w_shape"):
        raise TypeError(f"risk must be one of fastnoise's risks, not {type(risk).__name__}")
    points, shape = as_floats(w, name), risk.w_shape
    accepted = (shape, (shape[0] * shape[-1],) if len(shape) > 1 else shape)
    if not points.size or (points.shape not in accepted and points.shape[1:] not in accepted):
        raise ValueError(f"{name} must be a point of shape {shape} or a sequence of them, not of shape {points.shape}")
    risk.axes.check_point(w, name)
    return points.reshape(-1, *shape)


def moments_along(risk: Any, points: ArrayLike) -> list[Moments]:
    """`moments(risk.gradients(w))` for each `w` of `points`, reading the data once for all of them."""
    checked = as_points(risk, points, "points")
    return risk.moments_along(checked)
