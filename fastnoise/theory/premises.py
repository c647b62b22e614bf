"""The conditions that the theory's results rest on, and the errors for when they fail."""

from typing import Any, Protocol, TypeGuard, cast

import numpy as np

from .._core.runtime.aliases import ArrayLike, Floats
from .._core.runtime.arguments import as_floats
from ..analysis.exact import require_sampler
from ..inputs.axes import Axes
from ..risks.constants import Constants
from ..risks.linear import LinearRisk
from ..sampling.bound_law import Analysed
from ..sampling.sampler import Sampler
from ..solvers.design import Design
from ..solvers.spectra import Spectrum, positive_spectrum, quadratic_spectrum


class Risk(Protocol):
    """A `LinearRisk` or a streaming risk."""

    @property
    def n(self) -> int: ...
    @property
    def w_shape(self) -> tuple[int, ...]: ...
    @property
    def l1(self) -> float: ...
    @property
    def axes(self) -> Axes: ...
    def value(self, w: ArrayLike) -> float: ...
    def gradient(self, w: ArrayLike) -> Floats: ...
    def gradients(self, w: ArrayLike) -> Any: ...
    def minimize(self) -> Floats: ...
    def constants(self) -> Constants: ...
    def hessian_matrix(self, w: Floats) -> Floats: ...


def require_risk(risk: Risk) -> None:
    if not hasattr(risk, "constants"):
        raise TypeError(f"risk must be a LinearRisk or a streaming risk, not {type(risk).__name__}")


def is_quadratic(risk: Risk) -> TypeGuard[LinearRisk]:
    """Whether these are rows whose Hessians do not depend on w."""
    return isinstance(risk, LinearRisk) and risk.loss_function.is_quadratic


def hessian_spectrum(risk: Risk, w: Floats) -> Spectrum:
    hessian = risk.hessian_matrix(w)
    return quadratic_spectrum(risk, hessian) if is_quadratic(risk) else positive_spectrum(hessian)


def undisturbed(risk: Risk) -> Any:
    """The risk that has the loss, which for `AdditiveNoise` is the one inside it."""
    return getattr(risk, "risk", risk)


def require_smooth(risk: Risk, caller: str) -> None:
    require_risk(risk)
    if risk.l1 or undisturbed(risk).loss_function.jump:
        raise ValueError(
            f"{caller} needs a smooth risk, but this one has kinks, from its loss or from l1; use bound and sgd"
        )


def analysed(risk: Risk, sampler: Sampler) -> Analysed:
    """The sampler, once it is known to draw every row that can have a gradient."""
    require_risk(risk)
    require_sampler(sampler, risk.n, risk.axes.rows)
    skipped = np.flatnonzero(np.asarray(sampler.law().largest_corrections()) == 0)
    if skipped.size and isinstance(risk, LinearRisk) and not (risk.l1 or risk.l2):
        design, rows = Design(risk), range(risk.n)
        skipped = skipped[(design.weights(rows) * design.squared_lengths(rows))[skipped] > 0]
    if skipped.size:
        raise ValueError(f"sampler never draws row {skipped[0]}, so its estimate is biased; give every row a chance")
    return cast(Analysed, sampler.law())


def as_point(risk: Risk, w: ArrayLike, name: str) -> Floats:
    """A copy of `w` in the risk's shape."""
    point = as_floats(w, name, True)
    if point.shape not in (risk.w_shape, (np.prod(risk.w_shape),)):
        raise ValueError(f"{name} must have shape {risk.w_shape}, not {point.shape}")
    risk.axes.check_point(w, name)
    return point.reshape(risk.w_shape)
