"""Independent rows in proportion to weights."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from .._core.random.schemes import Scheme, Weighted
from .._core.random.weight_tree import WeightTree
from .._core.runtime.aliases import ArrayLike, Floats, Seed
from .._core.runtime.arguments import as_integer
from .._core.simd.small_sums import inverse_where_positive, squared_norm
from ..gradients.lazy import Gradients
from ..gradients.statistics import Moments
from ..gradients.weighted_rows import WeightedRows, left_out, squared_frobenius, weighted_total
from ..inputs.axes import row_labels
from .bound_law import CENTRED_FOURTH, Premises, Row, Weighting, batch_fourth_factor, weighted_row
from .noise_law import Noise, with_bias
from .sampler import Sampler
from .with_replacement import few_multisets, independent_noise, independent_outcomes


def _shares(tree: WeightTree) -> Floats:
    return (tree.weights if tree.scale == 1 else tree.weights * tree.scale) / tree.total


class Importance(Sampler):
    """Batches of `batch_size` independent rows, in proportion to `weights`.

    The weights are copied, and need not sum to 1. A row of weight zero is never drawn.
    """

    name = "importance"
    is_balanced = False
    replaces = True

    def __init__(self, weights: ArrayLike, batch_size: int, *, rng: Seed = None) -> None:
        batch_size = as_integer(batch_size, "batch_size", 1)
        super().__init__(Weighted(WeightTree(weights), batch_size), batch_size, rng)
        self.row_labels = row_labels(weights)

    @property
    def probabilities(self) -> Floats:
        """Each row's chance in one draw, as a new array."""
        return cast(Weighted, self.scheme).read(_shares)

    update = Sampler._assign_weights

    def state_dict(self) -> dict[str, Any]:
        weights = cast(Weighted, self.scheme).read(lambda tree: tree.weights.copy())
        return {**super().state_dict(), "weights": weights}

    def _scheme_of(self, state: Mapping[str, Any]) -> Scheme:
        tree = WeightTree(state["weights"], "state's weights")
        if tree.n != self.n:
            raise ValueError(f"state has {tree.n} weights for {self.n} rows")
        return Weighted(tree, self.batch_size)

    @classmethod
    def _build(cls, arguments: dict[str, Any]) -> Any:
        # The weights follow in the state.
        return cls(np.ones(arguments["n"]), arguments["batch_size"], rng=0)

    def noise(self, g: Gradients, covariance: bool, fourth: bool) -> Noise:
        p, size = self.probabilities, self.batch_size
        scale = inverse_where_positive(p, self.n)
        # One draw is scale * (data term + penalty). Taking the penalty off once keeps a large one from swamping it.
        share = 0.0 if g.penalty_grad is None else scale - 1
        cloud, variance = WeightedRows(g, None, p, scale, share, g.penalty_grad).centred()
        matrix = cloud.scatter() if covariance else None
        higher = {}
        if fourth:
            frobenius = squared_frobenius([cloud]) if matrix is None else squared_norm(matrix)
            higher = {"fourth": cloud.fourth(), "_frobenius": frobenius}
        draw = Moments._built(n=self.n, mean=np.zeros(g.shape[1]), variance=variance, covariance=matrix, **higher)
        centred = independent_noise(draw, size, covariance, fourth)
        if np.count_nonzero(p) == self.n:
            return centred
        bias = left_out(g, np.flatnonzero(p == 0))
        return with_bias(centred, bias, lambda: (cloud._replace(weight=p / size), p / size**2))

    def noise_bounds(self, premises: Premises) -> tuple[Row, Row | None]:
        delta, delta2, name = premises.delta, premises.delta2, f"{premises.kind}-importance-bound"
        # Both carry the division by the batch size.
        weights = self.largest_corrections() / self.n
        kappa, at_minimum = float(weights.sum()), weighted_total(premises.g.norms() ** 2, weights)
        beta2 = 4 * delta**2 * (1 / self.batch_size + (1 if premises.smooth else 2) * kappa)
        textbook = Row(name, beta2, 8 * kappa * delta2**2 + 2 * at_minimum)
        # The two differ only by rounding at a smooth minimum.
        exact = min(self.noise(premises.g, False, False).second_moment, at_minimum)
        return weighted_row(f"{name}-tight", premises, weights, exact), textbook

    def fourth_terms(self, g: Gradients) -> tuple[float, float]:
        one_draw = float(np.mean(inverse_where_positive(self.probabilities, self.n) ** 3))
        gain = CENTRED_FOURTH * one_draw * batch_fourth_factor(self.batch_size)
        return gain, self.noise(g, False, True).fourth_moment or 0.0

    def weighting(self) -> Weighting:
        return Weighting(self.largest_corrections() / self.n, 1 / self.batch_size)

    def largest_corrections(self) -> Floats:
        return inverse_where_positive(self.probabilities, self.n * self.batch_size)

    def enumerate(self, limit: int) -> Iterable[tuple[Sequence[int], float]] | None:
        p = self.probabilities
        rows = np.flatnonzero(p)
        if not few_multisets(len(rows), self.batch_size, limit):
            return None
        return independent_outcomes(dict(zip(rows.tolist(), p[rows].tolist(), strict=True)), self.batch_size)
