"""Regression and classification on endless streams of Gaussian rows."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from .._core.matrix.gaussian import GaussianRows
from .._core.matrix.rows import DenseRows
from .._core.passes import walk
from .._core.passes.model import Model
from .._core.runtime.aliases import ArrayLike, Floats, Seed
from .._core.runtime.arguments import as_floats, as_integer, as_key, as_real
from .._core.simd.small_sums import squared_norm
from ..inputs.axes import Axes, column_names, require_order
from ..losses.base import CURVATURE, SLOPE, VALUE, Loss
from ..sampling.streaming import STREAM_ROWS
from ..solvers.proximal import lasso_minimum, proximal_newton, soft_threshold
from . import quadrature
from .constants import Constants
from .features import Features, Split
from .generated import GeneratedRisk
from .quadrature import Nodes
from .stream import STREAM_KEY, ExactMoments, StreamGradients, StreamingRisk, finite, refuse_all_rows, unstable

# For each classification loss: the product of label and margin at which it bends, if sharply.
BINARY_LOSSES = {"logistic": None, "hinge": 1.0, "perceptron": 0.0, "squared_hinge": 1.0}

# Parts a sample's key from that of a sampler with the same seed, whose batches must not depend on the rows' values.
SAMPLE_KEY = 0x9E3779B97F4A7C15


class GaussianRisk(StreamingRisk):
    """The risk of a linear model whose rows are normal with mean 0."""

    loss_function: Loss

    def __init__(
        self, w_true: ArrayLike, covariance: ArrayLike, noise_std: float | None, loss: str, l2: float, l1: float
    ) -> None:
        self._w_true = as_floats(w_true, "w_true", True)
        if self._w_true.ndim != 1 or not self._w_true.size:
            raise ValueError(f"w_true must be one-dimensional and not empty, not of shape {self._w_true.shape}")
        self._w_true.setflags(write=False)
        self._axes = Axes(columns=column_names(covariance) or column_names(w_true))
        require_order(column_names(w_true), self._axes.columns, "w_true", "the columns of covariance")
        with np.errstate(over="ignore", invalid="ignore"):
            self._features = Features(covariance, len(self._w_true))
            if not math.isfinite(self._features.trace + squared_norm(self._features.whitened(self._w_true))):
                raise ValueError("the variance of the rows or targets overflows float64; rescale covariance or w_true")
        self._noise_std, self.objective = noise_std, (loss, as_real(l2, "l2"), as_real(l1, "l1"))
        self._all_rows = GeneratedRisk(self, STREAM_KEY, 0, STREAM_ROWS)
        self.model, self.loss_function = self._all_rows.model, self._all_rows.loss_function

    @property
    def w_true(self) -> Floats:
        """The weights that generate the targets, read-only."""
        return self._w_true

    @property
    def covariance(self) -> Floats:
        """The covariance of a row, as a matrix."""
        return self._features.matrix()

    @property
    def loss(self) -> str:
        """The name of the loss."""
        return self.loss_function.name

    @property
    def known_loss(self) -> Loss:
        return self.loss_function

    def __repr__(self) -> str:
        options = [f", {name}={value}" for name, value in self._options().items() if value]
        return f"<{type(self).__name__}: {len(self._w_true)} features{''.join(options)}>"

    def _options(self) -> dict[str, Any]:
        return {"l2": self.l2, "l1": self.l1}

    def __getstate__(self) -> dict[str, Any]:
        names = {"feature_names": self._axes.columns} if self._axes.columns else {}
        return {"w_true": self._w_true, "covariance": self._features.covariance, **self._options(), **names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, **{name: value for name, value in state.items() if name != "feature_names"})
        self._axes = self.model.rows.axes = Axes(columns=state.get("feature_names"))

    def generated_rows(self, key: int, first: int, n: int) -> GaussianRows:
        rows = GaussianRows(key, first, n, self._features.factor, self._w_true, self._noise_std)
        rows.axes = self._axes
        return rows

    def sample(self, n: int, *, rng: Seed = None) -> GeneratedRisk:
        """A `LinearRisk` on `n` independent rows, which are generated whenever they are read and never stored.

        With one seed, a smaller sample is the start of a larger one. `toarrays()` gives its X and y.
        """
        n = as_integer(n, "n", 1, STREAM_ROWS - 1)
        return GeneratedRisk(self, as_key(rng) ^ SAMPLE_KEY, 0, n)

    def value(self, w: ArrayLike) -> float:
        """The exact risk at `w`."""
        point = self.model.checked(w)
        with np.errstate(over="ignore", invalid="ignore"):
            return float(finite(self._mean_loss(point) + self.model.penalty(point), "the risk"))

    def gradient(
        self, w: ArrayLike, indices: ArrayLike = None, *, correction: ArrayLike = None, out: Floats | None = None
    ) -> Floats:
        method = super().gradient if indices is None else self._all_rows.gradient
        return method(w, indices, correction=correction, out=out)

    def gradients(self, w: ArrayLike) -> StreamGradients:
        plain = self._all_rows.gradients(w)
        return StreamGradients(self, plain.point, plain.penalty_grad)

    def derivatives(self, w: ArrayLike, indices: ArrayLike = None) -> Floats:
        """The losses of the rows `indices`, differentiated in their margins."""
        if indices is None:
            refuse_all_rows("derivatives() without indices", "pass a batch of a Streaming sampler")
        return self._all_rows.derivatives(w, indices)

    def minimize(self, *, tol: float = 1e-10, max_iter: int = 1000) -> Floats:
        """The minimiser of the exact risk. It raises if the iteration does not converge."""
        return self._minimum(as_real(tol, "tol", True), as_integer(max_iter, "max_iter", 1))

    def constants(self) -> Constants:
        features, jump = self._features, self.loss_function.jump
        curvature = cast(float, self.loss_function.max_curvature)
        ridge, lasso = 2 * self.l2, 2 * self.l1 * math.sqrt(features.width)
        top = features.extremes.largest
        # E ‖h‖² h h' = tr(R) R + 2 R² for a normal h.
        beyond_mean = curvature * math.sqrt(top) * math.sqrt(features.trace + top)
        return Constants(
            nu=ridge + self.loss_function.is_quadratic * curvature * features.extremes.least,
            delta=math.inf if curvature else ridge,
            delta2=math.inf if jump else lasso,
            delta_ms=math.hypot(ridge + curvature * top, beyond_mean),
            delta2_ms=jump * math.sqrt(features.trace) + lasso,
            delta_risk=ridge + curvature * top,
        )

    def difference(self, w: Floats, anchor: Floats) -> tuple[Model, Floats, Floats | None]:
        return self.model, w, anchor

    @abstractmethod
    def _mean_loss(self, w: Floats) -> float: ...

    @abstractmethod
    def _minimum(self, tol: float, max_iter: int) -> Floats: ...


class GaussianRegression(GaussianRisk):
    """The mean of `(y - x·w)² + l2 * ‖w‖² + l1 * ‖w‖₁` over a stream, in closed form.

    Rows x are normal with mean 0 and this `covariance`: a positive definite matrix, its diagonal, or one variance
    for all features. A target is `x·w_true` plus normal noise of standard deviation `noise_std`.
    """

    def __init__(
        self, w_true: ArrayLike, covariance: ArrayLike, noise_std: float, *, l2: float = 0.0, l1: float = 0.0
    ) -> None:
        super().__init__(w_true, covariance, as_real(noise_std, "noise_std"), "quadratic", l2, l1)

    @property
    def noise_std(self) -> float:
        """The standard deviation of the noise in the targets."""
        return self._noise_std or 0.0

    def _options(self) -> dict[str, Any]:
        return {"noise_std": self.noise_std, **super()._options()}

    def _mean_loss(self, w: Floats) -> float:
        return squared_norm(self._features.whitened(w - self._w_true)) + self.noise_std * self.noise_std

    @np.errstate(over="ignore", invalid="ignore")
    def _exact_gradient(self, w: ArrayLike) -> Floats:
        point = self.model.checked(w)
        gradient = 2 * self._features.times(point - self._w_true) + self.model.penalty_gradient(point)
        return finite(gradient, "the mean gradient")

    def exact_moments(self, g: StreamGradients, covariance: bool) -> ExactMoments:
        features = self._features
        origin, noise_std = (self._w_true, self.noise_std) if g.anchor is None else (g.anchor, 0.0)
        error = np.asarray(g.point) - origin
        # A data term is r h, with r and h jointly normal, so Isserlis' theorem gives every moment.
        mean, slope = 2 * features.times(error), 4 * (squared_norm(features.whitened(error)) + noise_std * noise_std)
        signal, spread = squared_norm(mean), slope * features.trace
        cross, squares = slope * squared_norm(features.whitened(mean)), slope * slope * features.frobenius
        fourth = signal * (9 * signal + 14 * spread) + 3 * spread * spread + 28 * cross + 6 * squares
        matrix = slope * features.matrix() + np.outer(mean, mean) if covariance else None
        return ExactMoments(mean, spread + signal, squares + 2 * cross + signal * signal, fourth, matrix)

    def hessian_matrix(self, w: Floats) -> Floats:
        return 2 * (self._features.matrix() + self.l2 * np.eye(len(self._w_true)))

    def _minimum(self, tol: float, max_iter: int) -> Floats:
        features = self._features
        if not (self.l1 or self.l2):
            return self._w_true.copy()
        if features.diagonal:
            return soft_threshold(features.times(self._w_true), self.l1 / 2) / (features.covariance + self.l2)
        hessian = self.hessian_matrix(self._w_true)
        if self.l2 < features.covariance.diagonal().min() and not self.l1:
            # Solving for the small shift keeps the digits that a badly conditioned covariance would cost.
            return self._w_true - lasso_minimum(hessian, 2 * self.l2 * self._w_true, 0.0)
        return lasso_minimum(hessian, 2 * features.times(self._w_true), self.l1)

    def exact_bound(self) -> tuple[float, float]:
        top = self._features.extremes.largest
        beta2, floor = 4 * top * (self._features.trace + top), 4 * self.noise_std**2 * self._features.trace
        if not (self.l1 or self.l2):
            return beta2, floor
        # The variance is the floor plus a quadratic form in w - w_true, which a penalty moves off the minimiser.
        return 2 * beta2, 2 * self.gradients(self.minimize()).moments(False, False).variance - floor

    def exact_steady_state(self, batch_size: int, step: float) -> tuple[float, float, float] | None:
        from scipy.optimize import brentq

        if self.l1:
            return None
        # In the eigenbasis, the variances of the error are coupled only through tr(covariance S).
        eigenvalues, w_true = self._features.in_eigenbasis(self._w_true)
        curvatures, coupling = 2 * (eigenvalues + self.l2), 4 * eigenvalues**2 / batch_size

        def decay(mu: float) -> Floats:
            return 2 * curvatures - mu * (curvatures**2 + coupling)

        def feedback(mu: float) -> float:
            return mu * float(np.sum(coupling / decay(mu)))

        # Here one term of the feedback reaches 1 by itself.
        beyond = float(np.min(2 * curvatures / (curvatures**2 + 2 * coupling)))
        max_step = beyond
        if feedback(beyond) > 1 and decay(beyond).min() > 0:
            max_step = brentq(lambda mu: feedback(mu) - 1, 0, beyond, xtol=1e-300, rtol=1e-15)
        if step >= max_step or feedback(step) >= 1:
            return unstable(max_step)
        error = w_true * self.l2 / (eigenvalues + self.l2)
        at_minimum = 4 * eigenvalues * (np.sum(eigenvalues * error**2) + self.noise_std**2 + eigenvalues * error**2)
        gain = step / batch_size / decay(step)
        shared = np.sum(eigenvalues * gain * at_minimum) / (1 - feedback(step))
        variances = gain * (at_minimum + 4 * eigenvalues * shared)
        return float(variances.sum()), float(np.sum(curvatures * variances) / 2), float(max_step)


class GaussianClassification(GaussianRisk):
    """The mean of `loss + l2 * ‖w‖² + l1 * ‖w‖₁` over a stream, by quadrature in the plane of w and `w_true`.

    Rows x are normal with mean 0 and this `covariance`: a positive definite matrix, its diagonal, or one variance
    for all features. A label is 1 with probability 1 / (1 + exp(-x·w_true)), and otherwise -1. `loss` is
    "logistic", "hinge", "perceptron" or "squared_hinge".
    """

    def __init__(
        self, w_true: ArrayLike, covariance: ArrayLike, *, loss: str = "logistic", l2: float = 0.0, l1: float = 0.0
    ) -> None:
        if not isinstance(loss, str) or loss not in BINARY_LOSSES:
            raise ValueError(f"loss must be one of {', '.join(BINARY_LOSSES)}, not {loss!r}")
        super().__init__(w_true, covariance, None, loss, l2, l1)
        self._kink = BINARY_LOSSES[loss]

    def _options(self) -> dict[str, Any]:
        return {"loss": self.loss, **super()._options()}

    @np.errstate(over="ignore", invalid="ignore")
    def split_margins(self, w: Floats, anchor: Floats | None = None) -> Split:
        """The margins of w, of any anchor, and of w_true, in that order."""
        # Subtracting first keeps the small angle between close points, and none between equal ones.
        split = Split(self._features, [w, self._w_true] if anchor is None else [w, anchor - w, self._w_true])
        if anchor is not None:
            split.margins[:, 1] += split.margins[:, 0]
        finite(split.margins, "a margin")
        return split

    def nodes(self, split: Split) -> Iterator[Nodes]:
        return quadrature.labelled_rule(split.margins, self._kink)

    def loss_at_nodes(self, split: Split, nodes: Nodes, order: int, point: int = 0) -> Floats:
        """The core's own loss, or a derivative, at the nodes."""
        margins = np.einsum("i,ij", split.margins[:, point], nodes.u)
        model = Model(DenseRows(margins[:, None]), self.model.loss, nodes.labels)
        return walk.loss_terms(model, np.ones(1), None, order)

    def _mean_loss(self, w: Floats) -> float:
        split = self.split_margins(w)
        return float(
            sum(np.sum(nodes.weights * self.loss_at_nodes(split, nodes, VALUE)) for nodes in self.nodes(split))
        )

    def exact_moments(self, g: StreamGradients, covariance: bool) -> ExactMoments:
        split = self.split_margins(np.asarray(g.point), g.anchor)
        blocks = []
        for nodes in self.nodes(split):
            slopes = self.loss_at_nodes(split, nodes, SLOPE)
            blocks.append((nodes, slopes if g.anchor is None else slopes - self.loss_at_nodes(split, nodes, SLOPE, 1)))
        # A centred data term is loadings @ b + r * rest, with b = r u - mean. The rest is normal given b and r.
        mean = np.sum([np.einsum("ij,j", nodes.u, nodes.weights * r) for nodes, r in blocks], axis=0)
        inside, rest, fourth = np.zeros_like(split.gram), 0.0, 0.0
        for nodes, r in blocks:
            b, r2 = nodes.u * r - mean[:, None], r * r
            own, cross = (np.einsum("ij,ij->j", np.einsum("ik,kj", m, b), b) for m in (split.gram, split.rest_gram))
            powers = (own + r2 * split.rest_trace) ** 2 + r2 * (4 * cross + 2 * r2 * split.rest_frobenius)
            inside += np.einsum("ij,kj", b * nodes.weights, b)
            rest += float(np.sum(nodes.weights * r2))
            fourth += float(np.sum(nodes.weights * powers))
        seen = inside @ split.gram
        variance = float(np.trace(seen)) + rest * split.rest_trace
        frobenius = np.sum(seen * seen.T) + rest * (2 * np.sum(inside * split.rest_gram) + rest * split.rest_frobenius)
        matrix = split.matrix(inside, rest) if covariance else None
        return ExactMoments(split.loadings @ mean, max(variance, 0.0), float(frobenius), max(fourth, 0.0), matrix)

    def hessian_matrix(self, w: Floats) -> Floats:
        split = self.split_margins(self.model.checked(w))
        blocks = [(nodes, self.loss_at_nodes(split, nodes, CURVATURE)) for nodes in self.nodes(split)]
        spread = float(split.margins[0, 0])
        if self.loss_function.jump and spread:
            # A jump in the slope is curvature concentrated on the kink, where each label has its own side.
            places = np.array([1.0, -1.0]) * min(max((self._kink or 0.0) / spread, -40), 40)
            density = quadrature.normal_density(places) / abs(spread)
            nodes = quadrature.with_labels(places[None], density, split.margins[:, -1])
            blocks.append((nodes, self.loss_function.jump * (nodes.labels == np.resize([1, -1], len(nodes.labels)))))
        inside = np.sum([np.einsum("ij,kj", nodes.u * nodes.weights * c, nodes.u) for nodes, c in blocks], axis=0)
        rest = float(sum(np.sum(nodes.weights * c) for nodes, c in blocks))
        return split.matrix(inside, rest) + 2 * self.l2 * np.eye(len(self._w_true))

    def _minimum(self, tol: float, max_iter: int) -> Floats:
        # The perceptron's risk is 0 at w = 0, and never negative. Without w_true, labels are coin flips.
        if self._kink == 0 or not self._w_true.any():
            return np.zeros(self.w_shape)
        if self._kink is None and not (self.l1 or self.l2):
            return self._w_true.copy()
        return proximal_newton(self, tol, max_iter)

    def exact_bound(self) -> tuple[float, float] | None:
        # A classification loss whose slope is bounded keeps it within ±1.
        return (0.0, self._features.trace) if self.loss_function.bounded_slope else None
