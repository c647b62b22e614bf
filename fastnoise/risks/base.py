"""The interface of a risk, which the built-in ones have too."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NoReturn

from .._core.passes.model import Model
from .._core.runtime.aliases import ArrayLike, Floats
from .._core.runtime.arguments import as_floats
from ..gradients.lazy import Gradients
from ..gradients.statistics import Moments, moments
from ..inputs.axes import UNLABELLED, Axes
from ..losses.base import Loss

if TYPE_CHECKING:
    from .constants import Constants


class Risk(ABC):
    """The mean of `n` rows' losses, as a function of w."""

    # The rows, loss and penalty as the core reads them; None if only the methods can say.
    model: Model | None = None
    loss_function: Loss | None = None

    @property
    @abstractmethod
    def n(self) -> int:
        """The number of rows."""

    @property
    @abstractmethod
    def w_shape(self) -> tuple[int, ...]:
        """The shape of w. A flattened w is accepted too."""

    @abstractmethod
    def value(self, w: ArrayLike) -> float:
        """The risk at `w`."""

    @abstractmethod
    def gradient(
        self, w: ArrayLike, indices: ArrayLike = None, *, correction: ArrayLike = None, out: Floats | None = None
    ) -> Floats:
        """The mean gradient of all rows or of the rows `indices`, shaped like `w`; 0 for no rows."""

    @abstractmethod
    def gradients(self, w: ArrayLike) -> Gradients:
        """The per-sample gradients at `w`."""

    @property
    def l2(self) -> float:
        """The factor of ‖w‖²."""
        return 0.0

    @property
    def l1(self) -> float:
        """The factor of ‖w‖₁."""
        return 0.0

    @property
    def axes(self) -> Axes:
        return UNLABELLED

    @property
    def noiseless(self) -> Risk:
        """The risk without any noise that was added to its gradients."""
        return self

    def minimize(self, *, tol: float = 1e-10, max_iter: int = 1000) -> Floats:
        """A minimiser."""
        self._lacks("minimize")

    def constants(self) -> Constants:
        """The strong convexity and the Lipschitz constants that the bounds on the noise are made of."""
        self._lacks("constants")

    def hessian_matrix(self, w: Floats) -> Floats:
        """The Hessian of the smooth part of the risk, for flattened w."""
        self._lacks("hessian_matrix")

    def check_point(self, w: ArrayLike, name: str = "w") -> Floats:
        """A finite float64 copy of `w`, which has the risk's shape or is flattened."""
        point = as_floats(w, name, True)
        if point.shape not in (self.w_shape, (math.prod(self.w_shape),)):
            raise ValueError(f"{name} must have shape {self.w_shape}, not {point.shape}")
        self.axes.check_point(w, name)
        return point

    def moments_along(self, points: Floats) -> list[Moments]:
        """The gradients' moments at each of these checked points."""
        return [moments(self.gradients(w)) for w in points]

    def exact_bound(self) -> tuple[float, float] | None:
        """beta2 and sigma2 for one row, if there are sharper ones than the constants give."""
        return None

    def exact_steady_state(self, batch_size: int, step: float) -> tuple[float, float, float] | None:
        """The MSD, the excess risk and the largest stable step, if they are known beyond first order."""
        return None

    def _lacks(self, method: str) -> NoReturn:
        raise TypeError(f"this needs the risk's {method} method, which {type(self).__name__} does not define")


def require_risk(risk: object) -> None:
    if not isinstance(risk, Risk):
        raise TypeError(f"risk must be a Risk, such as a LinearRisk, not {type(risk).__name__}")
