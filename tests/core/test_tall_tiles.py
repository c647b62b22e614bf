"""A loss written in NumPy makes tiles of thousands of rows. Every pass on them, against explicit gradients."""

import numpy as np
import pytest

import fastnoise as fn
from fastnoise._core.passes.deviations import Deviations
from fastnoise._core.passes.walk import copy_of_rows
from fastnoise.gradients.weighted_rows import WeightedRows

from ..support.reference import LAYOUTS, assert_close, problem

L2 = 0.1
# Each has a few tiles and a ragged end. The last has mostly empty rows, and a run of full ones that overfills a tile.
SHAPES = {"one column": (70_003, 1), "narrow": (50_005, 5), "wide": (4_003, 203), "uneven": (30_001, 43)}


class Cosh(fn.Loss):
    tallest = 0

    def value(self, margin, y):
        return np.log(np.cosh(margin - y))

    def derivative(self, margin, y):
        self.tallest = max(self.tallest, len(margin))
        return np.tanh(margin - y)


class Case:
    def __init__(self, layout, shape, offsets):
        n, n_features = SHAPES[shape]
        self.rng, self.loss = np.random.default_rng(1), Cosh()
        self.X, self.y, self.w = problem("quadratic", n, n_features, intercept=True)
        if shape == "uneven":
            self.X[: n - 4000] *= self.rng.random((n - 4000, n_features)) < 0.02
        self.offset, self.weights = self.rng.normal(size=n) * offsets, 1.0 + np.arange(n) % 3
        options = {"l2": L2, "intercept": True, "sample_weight": self.weights}
        offset = self.offset if offsets else None
        self.risk = fn.LinearRisk(LAYOUTS[layout](self.X), self.y, self.loss, offset=offset, **options)
        self.g, self.q = self.risk.gradients(self.w), self.explicit(self.w)

    def explicit(self, w):
        H = np.column_stack([self.X, np.ones(len(self.X))])
        slopes = np.tanh(H @ w + self.offset - self.y) * self.weights / self.weights.mean()
        return slopes[:, None] * H + 2 * L2 * np.append(w[:-1], 0)


@pytest.fixture(scope="module", params=[(layout, shape) for layout in LAYOUTS for shape in SHAPES], ids="-".join)
def case(request):
    # Every layout and every shape is met both with offsets and without.
    layout, shape = request.param
    return Case(layout, shape, offsets=(list(LAYOUTS).index(layout) + list(SHAPES).index(shape)) % 3 > 0)


@pytest.mark.parametrize("choice", ["all", "range", "gathered"])
def test_passes_over_chosen_rows(case, choice):
    n, g = len(case.q), case.g
    rows = {"all": None, "range": range(3, n - 2), "gathered": np.sort(case.rng.integers(n, size=n))[::-1]}[choice]
    q = case.q if rows is None else case.q[rows]
    assert_close(case.risk.gradient(case.w, rows), q.mean(0))
    assert np.array_equal(copy_of_rows(g.model, rows)[0], case.X if rows is None else case.X[rows])

    weight, coef = case.rng.random((2, len(q)))
    u = coef[:, None] * q - q[0]
    weighted = WeightedRows(g, rows, weight, coef, coef, g.penalty_grad, q[0])
    total, squares = weighted.sums()
    assert_close(total, weight @ u)
    assert_close(squares, weight @ (u * u).sum(1))
    assert_close(weighted.squares(), (u * u).sum(1))
    assert_close(weighted.matrix(), np.sqrt(weight)[:, None] * u)
    case.loss.tallest = 0
    assert_close(weighted.scatter(), u.T @ (weight[:, None] * u))
    assert case.loss.tallest > 100

    case.loss.tallest = 0
    ((center, drift, variance),) = Deviations(g.model, g.point, rows=rows).mean_and_variance()
    assert_close(center + drift + g.penalty_grad, q.mean(0))
    assert_close(variance, q.var(0).sum())
    assert case.loss.tallest > (250 if case.X.shape[1] > 200 else 1000)


def test_differences_and_many_points(case):
    difference = fn.moments(case.g - case.risk.gradients(-case.w))
    assert_close(difference.variance, (case.q - case.explicit(-case.w)).var(0).sum())
    points = [case.w, -case.w, 0 * case.w, case.w / 2]
    for point, found in zip(points, fn.moments_along(case.risk, points), strict=True):
        q = case.explicit(point)
        assert_close(found.mean, q.mean(0))
        assert_close(found.variance, q.var(0).sum())


@pytest.mark.parametrize(("size", "batches"), [(1, 9000), (37, 900), (9001, 5)])
def test_batches_within_a_tile_and_across_tiles(case, size, batches):
    sampler = fn.WithReplacement(len(case.q), size, rng=0)
    centered = case.q - case.q.mean(0, np.longdouble).astype(np.float64)
    noises = centered[[sampler.batch(t) for t in range(batches)]].mean(1)
    found = fn.simulate(case.g, sampler, batches=batches)
    assert_close(found.second_moment, (noises * noises).sum(1).mean())


def test_threads_change_nothing(case):
    def results(count):
        with fn.threads(count):
            found = fn.moments(case.g, covariance=True)
            return np.concatenate([found.mean, [found.variance], found.covariance.ravel(), case.risk.gradient(case.w)])

    assert np.array_equal(results(1), results(3))
