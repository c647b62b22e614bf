"""The best sampling parameters, against closed forms, brute force and a general optimiser."""

import itertools

import numpy as np
import pytest
from scipy import optimize

import fastnoise as fn

from ..support.reference import LAYOUTS, assert_close, explicit_gradients, problem

Q = np.array([[3, 4], [0, 0], [0, -2], [1, 0]])
SKEWED = np.random.default_rng(0).normal(size=(12, 3)) * np.geomspace(0.1, 30, 12)[:, None]


def test_optimal_importance():
    p = fn.optimal_weights(Q, mix=0)
    assert_close(p, np.array([5, 0, 2, 1]) / 8)
    assert fn.noise(Q, fn.Importance(p, 1)).second_moment == pytest.approx(11 / 4)
    assert_close(fn.optimal_weights(0 * Q, mix=0), np.full(4, 1 / 4))


@pytest.mark.parametrize("mix", [0.01, 0.5, 0.99])
def test_defensive_importance(mix):
    norms = np.linalg.norm(SKEWED, axis=1)
    found = fn.noise(SKEWED, fn.Importance(fn.optimal_weights(SKEWED, mix=mix), 1)).second_moment
    total = found + (SKEWED.mean(0) ** 2).sum()
    assert norms.mean() ** 2 < total <= min(norms.mean() ** 2 / (1 - mix), (norms**2).mean() / mix)


@pytest.mark.parametrize("size", [0.5, 1, 3, 6.5, 11, 12])
def test_optimal_poisson(size):
    norms = np.linalg.norm(SKEWED, axis=1)
    factor = optimize.brentq(lambda c: np.minimum(1, c * norms).sum() - size, 0, 1e6, xtol=1e-16)
    pi = fn.optimal_poisson(SKEWED, size, mix=0)
    assert_close(pi, np.minimum(1, factor * norms))
    mixed = fn.optimal_poisson(SKEWED, size, mix=0.1)
    assert_close(mixed, 0.9 * pi + 0.1 * size / 12)
    best, other = (fn.noise(SKEWED, fn.Poisson.from_probabilities(p)).second_moment for p in (pi, mixed))
    assert best <= other <= fn.noise(SKEWED, fn.Poisson(12, size)).second_moment + 1e-12


def test_optimal_poisson_with_few_gradients():
    assert fn.optimal_poisson(Q, 3.5, mix=0).tolist() == [1, 0.5, 1, 1]
    assert fn.optimal_poisson(0 * Q, 1, mix=0).tolist() == [0.25] * 4
    assert fn.optimal_poisson([[1e100], [1e-100], [1e-100]], 2, mix=0).tolist() == [1, 0.5, 0.5]


@pytest.mark.parametrize("size", range(4, 13))
def test_neyman_allocation_beats_every_other(size):
    labels = np.array(list("ccccdbbbbaaa"))

    def variance(counts):
        return fn.noise(SKEWED, fn.Stratified(labels, size, allocation=counts)).second_moment

    every = itertools.product(range(1, 4), range(1, 5), range(1, 5), [1])
    least = min(variance(counts) for counts in every if sum(counts) == size)
    assert variance(fn.neyman_allocation(SKEWED, labels, size)) == pytest.approx(least, rel=1e-12)


def test_neyman_allocation_follows_size_times_spread():
    labels = np.repeat([0, 1, 2], [4000, 2000, 1000])
    q = (np.array([1, 3, 10])[labels] * (-1) ** np.arange(7000))[:, None]
    assert fn.neyman_allocation(q, labels, 100).tolist() == [20, 30, 50]
    assert fn.neyman_allocation(0 * q, labels, 70).tolist() == [40, 20, 10]


@pytest.mark.parametrize("loss", ["quadratic", "hinge", "softmax"])
@pytest.mark.parametrize("form", ["c", "csr", "arrays", "opposed"])
def test_control_variate(loss, form):
    X, y, w = problem(loss, 60, 4, intercept=True)
    options = {"l2": 0.1, "intercept": True, "sample_weight": np.arange(60) % 3}
    q, a = (explicit_gradients(X, y, point, loss, **options) for point in (w, 1 - w))
    if form in LAYOUTS:
        risk = fn.LinearRisk(LAYOUTS[form](X), y, loss, **options)
        found = fn.control_variate(risk.gradients(w), risk.gradients(1 - w))
    else:
        a = -a if form == "opposed" else a
        found = fn.control_variate(q, a)
    best = np.sum((q - q.mean(0)) * a) / np.sum((a - a.mean(0)) ** 2)
    assert_close(found.coefficient, best)
    expected = [(q - c * a).var(0).sum() for c in (best, 1, 0)]
    assert_close([found.variance, found.svrg_variance, found.plain_variance], expected)


def test_control_variate_at_extremes():
    assert fn.control_variate(SKEWED, np.ones((12, 3))).coefficient == 0
    error = 1e-9 * np.random.default_rng(1).normal(size=(12, 3))
    found = fn.control_variate(SKEWED / 1000 + error, SKEWED)
    assert found.variance == pytest.approx(fn.control_variate(error, SKEWED).variance, rel=1e-6, abs=0)


def test_svrg_noise_scale_and_diversity():
    risk = fn.LinearRisk([[1, 0], [0, 1], [1, 1], [1, -1]], [1, 2, 0, -1], "quadratic", l2=0.5)
    g, h = risk.gradients([1, 0]), risk.gradients([0, 0])
    found = fn.noise(g - h, fn.WithReplacement(4, 2), fourth=True)
    assert (found.second_moment, found.fourth_moment) == pytest.approx((11 / 8, 27 / 8))
    assert fn.control_variate(g, h).svrg_variance == pytest.approx(11 / 4)
    assert (fn.moments(g).noise_scale, fn.moments(g).diversity) == pytest.approx((19 / 17, 9 / 17))
    assert fn.moments([[1], [-1]]).noise_scale == np.inf


def test_bad_input():
    for call, message in [
        (lambda: fn.optimal_poisson(Q, 5, mix=0), "only 4 rows"),
        (lambda: fn.optimal_poisson(Q, 2, mix=2), "mix must be at most 1"),
        (lambda: fn.neyman_allocation(Q, [0, 1, 1], 2), "3 entries"),
        (lambda: fn.neyman_allocation(Q, [0, 1, 2, 2], 2), "batch_size must be at least 3"),
        (lambda: fn.control_variate(Q, Q[1:]), "anchor has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
