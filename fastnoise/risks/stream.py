"""What all streaming risks share: rows without end, whose moments come from their law and not from a pass."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import NamedTuple, NoReturn, TypeVar

import numpy as np

from .._core.passes.model import Model
from .._core.runtime.aliases import ArrayLike, Floats
from .._core.runtime.resources import NonFiniteError
from ..gradients.lazy import Gradients
from ..gradients.statistics import Moments, Population
from ..gradients.weighted_rows import require_covariance
from ..sampling.streaming import STREAM_ROWS
from .base import CompiledRisk, written

# Every stream has the same rows for ever. Its sampler's seed chooses among them.
STREAM_KEY = 0x243F6A8885A308D3
Numbers = TypeVar("Numbers", float, Floats, tuple[float, float])


class ExactMoments(NamedTuple):
    """Exact moments of the data terms of a stream's gradients, as in `Moments`."""

    mean: Floats
    variance: float
    frobenius: float
    fourth: float
    covariance: Floats | None


def refuse_all_rows(action: str, remedy: str) -> NoReturn:
    raise ValueError(f"{action} needs every row, and a stream has no end; {remedy}")


def finite(result: Numbers, name: str) -> Numbers:
    if not np.isfinite(result).all():
        raise NonFiniteError(f"{name} overflows float64; rescale w or the stream")
    return result


class StreamGradients(Gradients, Population):
    """The gradients of all rows of a stream at one point. Any chosen rows can be listed, but never all."""

    __slots__ = ()
    source: StreamingRisk

    def __repr__(self) -> str:
        return f"<Gradients of a stream, {self.shape[1]} entries each>"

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
            law = self.source.exact_moments(self, covariance)
            mean = finite(law.mean if self.penalty_grad is None else law.mean + self.penalty_grad, "the mean gradient")
        finite(law.variance, "the variance")
        higher = finite((law.fourth, law.frobenius), "the fourth moment") if fourth else (None, None)
        parts = law.mean, np.zeros_like(mean), self.penalty_grad
        return Moments(STREAM_ROWS, mean, law.variance, law.covariance, higher[0], parts, higher[1])


class StreamingRisk(CompiledRisk):
    """A risk that is an expectation over independent rows. Its sampler is `Streaming`."""

    X = None

    @abstractmethod
    def gradients(self, w: ArrayLike) -> StreamGradients:
        """The per-sample gradients at a copy of `w`, for `moments`, `noise`, `simulate` and `verify`."""

    def gradient(
        self, w: ArrayLike, indices: ArrayLike = None, *, correction: ArrayLike = None, out: Floats | None = None
    ) -> Floats:
        """The exact gradient, or the mean gradient of the rows `indices`, which a `Streaming` sampler draws.

        With `correction`, from `sampler.correction(indices)`, it is the weighted sum instead.
        """
        if indices is not None:
            return super().gradient(w, indices, correction=correction, out=out)
        if correction is not None:
            refuse_all_rows("correction without indices", "pass the indices too")
        return written(self._exact_gradient(w).reshape(np.shape(w)), out)

    def _exact_gradient(self, w: ArrayLike) -> Floats:
        return self.gradients(w).moments(False, False).mean

    @abstractmethod
    def exact_moments(self, g: StreamGradients, covariance: bool) -> ExactMoments: ...

    @abstractmethod
    def difference(self, w: Floats, anchor: Floats) -> tuple[Model, Floats, Floats | None]: ...


def unstable(max_step: float) -> tuple[float, float, float]:
    return math.inf, math.inf, max_step
