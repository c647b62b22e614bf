"""What all streaming risks share: rows without end, whose moments come from their law and not from a pass."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .._core.passes.model import Model
from .._core.runtime.aliases import ArrayLike, Floats
from .._core.runtime.resources import NonFiniteError
from ..gradients.lazy import Gradients
from ..gradients.statistics import Moments
from ..gradients.weighted_rows import require_covariance
from ..sampling.streaming import STREAM_ROWS
from .base import Risk
from .constants import Constants

# Every stream has the same rows for ever. Its sampler's seed chooses among them.
STREAM_KEY = 0x243F6A8885A308D3


class Population(NamedTuple):
    """Exact moments of the data terms of a stream's gradients, as in `Moments`."""

    mean: Floats
    variance: float
    frobenius: float
    fourth: float
    covariance: Floats | None


def refuse_all_rows(action: str, remedy: str) -> NoReturn:
    raise ValueError(f"{action} needs every row, and a stream has no end; {remedy}")


def finite(result: Any, name: str) -> Any:
    if not np.isfinite(result).all():
        raise NonFiniteError(f"{name} overflows float64; rescale w or the stream")
    return result


class StreamGradients(Gradients):
    """The gradients of all rows of a stream at one point. Any chosen rows can be listed, but never all."""

    __slots__ = ()
    source: StreamingRisk

    def __reduce__(self) -> tuple[Any, ...]:
        return super().__reduce__() if self.subtracted else (type(self), (self.source, self.point, self.penalty_grad))

    def __repr__(self) -> str:
        return f"<Gradients of a stream, {self.shape[1]} entries each>"

    def __sub__(self, other: Gradients) -> Gradients:
        if not isinstance(other, Gradients):
            return NotImplemented
        plain, result = super().__sub__(other), StreamGradients(self.source, None, None)
        for name in Gradients.__slots__:
            setattr(result, name, getattr(plain, name))
        return result

    def norms(self) -> NoReturn:
        refuse_all_rows("norms()", "use toarray(indices), or the gradients of risk.sample(n)")

    def toarray(self, indices: ArrayLike = None) -> Floats:
        if indices is None:
            refuse_all_rows("an array of all gradients", "pass indices to toarray()")
        return super().toarray(indices)

    def moments(self, covariance: bool, fourth: bool) -> Moments:
        if covariance:
            require_covariance(self.shape[1])
        with np.errstate(over="ignore", invalid="ignore"):
            law = self.source._population(self, covariance)
            mean = finite(law.mean if self.penalty_grad is None else law.mean + self.penalty_grad, "the mean gradient")
        finite(law.variance, "the variance")
        higher = finite((law.fourth, law.frobenius), "the fourth moment") if fourth else (None, None)
        parts = law.mean, np.zeros_like(mean), self.penalty_grad
        return Moments(STREAM_ROWS, mean, law.variance, law.covariance, higher[0], parts, higher[1])


class StreamingRisk(Risk):
    """A risk that is an expectation over independent rows. Its sampler is `Streaming`."""

    model: Model
    X = None

    @property
    def n(self) -> int:
        """2**63 - 1, the number of generated rows that stand for the endless stream."""
        return STREAM_ROWS

    def __copy__(self) -> StreamingRisk:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> StreamingRisk:
        return self

    @property
    @abstractmethod
    def w_shape(self) -> tuple[int, ...]:
        """The shape of w."""

    @property
    @abstractmethod
    def l2(self) -> float:
        """The factor of ‖w‖²."""

    @property
    @abstractmethod
    def l1(self) -> float:
        """The factor of ‖w‖₁."""

    @abstractmethod
    def value(self, w: ArrayLike) -> float:
        """The exact risk at `w`."""

    @abstractmethod
    def gradients(self, w: ArrayLike) -> StreamGradients:
        """The per-sample gradients at a copy of `w`, for `moments`, `noise`, `simulate` and `verify`."""

    @abstractmethod
    def minimize(self, *, tol: float = 1e-10, max_iter: int = 1000) -> Floats:
        """The minimiser of the exact risk. It raises if the iteration does not converge."""

    @abstractmethod
    def constants(self) -> Constants:
        """The strong convexity and the Lipschitz constants that the bounds on the noise are made of."""

    def gradient(
        self, w: ArrayLike, indices: ArrayLike = None, *, correction: ArrayLike = None, out: Floats | None = None
    ) -> Floats:
        """The exact gradient, or the mean gradient of the rows `indices`, which a `Streaming` sampler draws.

        With `correction`, from `sampler.correction(indices)`, it is the weighted sum instead.
        """
        if indices is not None:
            return self._batch_gradient(w, indices, correction, out)
        if correction is not None:
            refuse_all_rows("correction without indices", "pass the indices too")
        exact = self._exact_gradient(w)
        # The gradient of no rows checks `out` and gives the result its shape.
        result = self._batch_gradient(w, (), None, out)
        result += exact.reshape(result.shape)
        return result

    def _exact_gradient(self, w: ArrayLike) -> Floats:
        return self.gradients(w).moments(False, False).mean

    @abstractmethod
    def _batch_gradient(
        self, w: ArrayLike, indices: ArrayLike, correction: ArrayLike, out: Floats | None
    ) -> Floats: ...

    @abstractmethod
    def _population(self, g: StreamGradients, covariance: bool) -> Population: ...

    @abstractmethod
    def difference(self, w: Floats, anchor: Floats) -> tuple[Model, Floats, Floats | None]: ...

    @abstractmethod
    def hessian_matrix(self, w: Floats) -> Floats:
        """The Hessian of the exact risk, without its l1 term."""

    def exact_steady_state(self, batch_size: int, step: float) -> tuple[float, float, float] | None:
        """The MSD, the excess risk and the largest stable step, if they are known beyond first order."""
        return None

    def exact_bound(self) -> tuple[float, float] | None:
        """beta2 and sigma2 for one row, if the stream's law gives sharper ones than its constants do."""
        return None


def unstable(max_step: float) -> tuple[float, float, float]:
    return math.inf, math.inf, max_step
