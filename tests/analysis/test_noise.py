"""Exact noise against brute force over all batches, and against worked values."""

import numpy as np
import pytest
from scipy import sparse

import fastnoise as fn

from ..support import reference
from ..support.reference import assert_close, explicit_gradients, problem

N = 7
P = np.array([1, 2, 0.5, 4, 3, 1, 2.5]) / 14
P_WITH_ZEROS = np.array([1, 0, 2, 4, 0, 1, 2]) / 10
PI = np.array([0.1, 1, 0.5, 0, 0.9, 0.3, 0.02])
LABELS = np.array([2, 0, 0, 2, 1, 2, 2])


def mid_epoch(size, steps):
    sampler = fn.Reshuffling(N, size, rng=3)
    sampler.seek(sampler.batches_per_epoch)
    unused = sorted(set(range(N)) - set(sampler.draw(steps).indices))
    return sampler, reference.subset_batches(unused, min(size, len(unused)))


CASES = {
    "with-1": lambda: (fn.WithReplacement(N, 1, rng=0), reference.independent_batches(np.full(N, 1 / N), 1)),
    "with-3": lambda: (fn.WithReplacement(N, 3, rng=0), reference.independent_batches(np.full(N, 1 / N), 3)),
    **{
        f"without-{b}": lambda b=b: (fn.WithoutReplacement(N, b, rng=0), reference.subset_batches(range(N), b))
        for b in (1, 2, 4, 6)
    },
    "importance": lambda: (fn.Importance(P * 5, 3, rng=0), reference.independent_batches(P, 3)),
    "biased": lambda: (fn.Importance(P_WITH_ZEROS, 2, rng=0), reference.independent_batches(P_WITH_ZEROS, 2)),
    "poisson": lambda: (fn.Poisson(N, 2, rng=0), reference.poisson_batches(np.full(N, 2 / N))),
    "poisson-rows": lambda: (fn.Poisson.from_probabilities(PI, rng=0), reference.poisson_batches(PI)),
    "stratified": lambda: (fn.Stratified(LABELS, 4, rng=0), reference.stratified_batches(LABELS, [1, 1, 2])),
    **{f"epoch-{b}-{t}": lambda b=b, t=t: mid_epoch(b, t) for b, t in [(2, 0), (2, 1), (1, 4), (2, 2), (2, 3), (1, 5)]},
}
PROBLEMS = {
    "dense": ("logistic", 3, np.asarray),
    "sparse-softmax": ("softmax", 4, sparse.csr_array),
    "wide": ("quadratic", 170, np.asfortranarray),
    "wide-sparse": ("logistic", 900, sparse.csr_array),
}


def gradients_of(name):
    loss, width, layout = PROBLEMS[name]
    X, y, w = problem(loss, N, width, intercept=True, density=0.002 if name == "wide-sparse" else 0.7)
    options = {"l2": 0.3, "l1": 0.1, "intercept": True}
    return fn.LinearRisk(layout(X), y, loss, **options).gradients(w), explicit_gradients(X, y, w, loss, **options)


@pytest.mark.parametrize("data", PROBLEMS)
@pytest.mark.parametrize("case", CASES)
def test_exact_noise_matches_enumeration(case, data):
    (g, q), (sampler, outcomes) = gradients_of(data), CASES[case]()
    bias, second, covariance, fourth = reference.noise_of(q, outcomes)
    for source, with_covariance in ((g, False), (g, True), (q, True)):
        found = fn.noise(source, sampler, covariance=with_covariance, fourth=True)
        np.testing.assert_allclose(found.mean, bias, atol=1e-12)
        assert_close(found.second_moment, second)
        assert_close(found.fourth_moment, fourth)
    assert_close(found.covariance, covariance)
    assert_close(fn.noise(g, sampler, covariance=True).covariance, covariance)


@pytest.mark.parametrize("data", ["dense", "sparse-softmax", "wide-sparse"])
@pytest.mark.parametrize("case", CASES)
def test_simulation_is_within_its_errors_and_verify_passes(case, data):
    (g, q), (sampler, outcomes) = gradients_of(data), CASES[case]()
    bias, second, _, fourth = reference.noise_of(q, outcomes)
    position = sampler.position
    found = fn.simulate(g, sampler, batches=20_000, fourth=True)
    assert np.all(np.abs(found.mean - bias) <= 5 * found.mean_error + 1e-9)
    assert abs(found.second_moment - second) <= 5 * found.second_moment_error + 1e-9 * second
    assert abs(found.fourth_moment - fourth) <= 5 * found.fourth_moment_error + 1e-9 * fourth
    assert {check.status for check in fn.verify(g, sampler).checks} == {"passed"}
    assert sampler.position == position


@pytest.mark.parametrize("data", PROBLEMS)
@pytest.mark.parametrize("case", ["with-3", "without-4", "importance", "poisson", "poisson-rows", "stratified"])
def test_simulation_measures_the_very_next_batches(case, data):
    (g, q), (sampler, _) = gradients_of(data), CASES[case]()
    sampler.seek(5)
    found = fn.simulate(g, sampler, batches=200, covariance=True)
    noises = np.array([sampler.correction(rows) @ q[rows] - q.mean(0) for rows in sampler.draw(200)])
    squares = (noises**2).sum(1)
    assert_close(found.mean, noises.mean(0))
    assert_close(found.mean_error, noises.std(0, ddof=1) / 200**0.5, 1e-6)
    assert_close(found.covariance, np.cov(noises.T, bias=True))
    assert_close(found.second_moment, squares.mean())
    assert_close(found.second_moment_error, squares.std(ddof=1) / 200**0.5, 1e-8)


@pytest.mark.parametrize("make", [fn.WithReplacement, fn.WithoutReplacement, fn.Poisson])
def test_huge_batches_are_measured_in_pieces(make):
    X, y, w = problem("logistic", 1_300_000, 2)
    risk, sampler = fn.LinearRisk(X, y, "logistic", l2=1), make(len(X), 1_200_000, rng=0)
    found = fn.simulate(risk.gradients(w), sampler, batches=2)
    estimates = [risk.gradient(w, rows, correction=sampler.correction(rows)) for rows in sampler.draw(2)]
    assert_close(found.mean, np.mean(estimates, 0) - risk.gradient(w), 1e-7)


WORKED_X = np.array([[1.0, 0], [0, 1], [1, 1], [1, -1]])
WORKED = fn.LinearRisk(WORKED_X, [1, 2, 0, -1], "quadratic", l2=0.5)


def test_worked_moments():
    found = fn.moments(WORKED.gradients([1, 0]), covariance=True, fourth=True)
    assert WORKED.derivatives([1, 0]).tolist() == [0, -4, 2, 4]
    assert found.mean.tolist() == [5 / 2, -3 / 2]
    assert found.covariance.tolist() == [[11 / 4, -3 / 4], [-3 / 4, 27 / 4]]
    assert (found.variance, found.fourth) == (19 / 2, 405 / 4)
    assert (found.noise_scale, found.diversity) == pytest.approx((19 / 17, 9 / 17))


def after_row_zero():
    sampler = next(s for s in fn.Reshuffling(4, 1, rng=0).spawn(50) if s.batch(0)[0] == 0)
    sampler.draw()
    return sampler


AT_W = WORKED.gradients([1, 0])
DATA_TERM = fn.LinearRisk(WORKED_X, [1, 2, 0, -1], "quadratic").gradients([1, 0])


@pytest.mark.parametrize(
    ("g", "sampler", "products", "second", "fourth"),
    [
        (AT_W, fn.WithReplacement(4, 2), (11 / 8, -3 / 8, 27 / 8), 19 / 4, 75 / 2),
        (AT_W, fn.WithoutReplacement(4, 2), (11 / 12, -1 / 4, 9 / 4), 19 / 6, 65 / 4),
        (AT_W, fn.WithoutReplacement(4, 3), (11 / 36, -1 / 12, 3 / 4), 19 / 18, 5 / 4),
        (AT_W, fn.WithoutReplacement(4, 4), (0, 0, 0), 0, 0),
        (AT_W, fn.Importance([1, 2, 1, 4], 2), (17 / 16, 13 / 8, 23 / 8), 63 / 16, 27141 / 512),
        (DATA_TERM, fn.Importance([1, 2, 1, 4], 2), (7 / 8, 9 / 8, 23 / 8), 15 / 4, 42),
        (AT_W, fn.Poisson(4, 2), (9 / 4, -9 / 8, 9 / 4), 9 / 2, 923 / 32),
        (AT_W, fn.Stratified([0, 0, 1, 1], 2), (1 / 4, -3 / 4, 13 / 4), 7 / 2, 85 / 4),
        (AT_W, after_row_zero(), (35 / 12, -1 / 4, 33 / 4), 67 / 6, 513 / 4),
        (AT_W - WORKED.gradients([0, 0]), fn.WithReplacement(4, 2), (3 / 8, 0, 1), 11 / 8, 27 / 8),
    ],
)
def test_worked_noise(g, sampler, products, second, fourth):
    found = fn.noise(g, sampler, covariance=True, fourth=True)
    about_zero = found.covariance + np.outer(found.mean, found.mean)
    assert about_zero[np.triu_indices(2)] == pytest.approx(products, rel=1e-13, abs=1e-14)
    assert (found.second_moment, found.fourth_moment) == pytest.approx((second, fourth), rel=1e-13)


@pytest.mark.parametrize(
    ("loss", "w", "mean", "variance"),
    [
        ("hinge", [1, 0], [3 / 4, -1 / 4], 11 / 8),
        ("perceptron", [1, 0], [1, -1 / 4], 15 / 16),
        ("logistic", [0, 0], [1 / 8, -1 / 8], 11 / 32),
    ],
)
def test_worked_classifiers(loss, w, mean, variance):
    found = fn.moments(fn.LinearRisk(WORKED_X, [1, 1, -1, -1], loss, l1=0.5).gradients(w))
    assert (found.mean.tolist(), found.variance) == (mean, variance)


def test_worked_optimal_weights():
    q = np.array([[3.0, 4], [0, 0], [0, -2], [1, 0]])
    p = fn.optimal_weights(q, mix=0)
    found = fn.noise(q, fn.Importance(p, 1))
    assert p.tolist() == [5 / 8, 0, 2 / 8, 1 / 8]
    assert (found.second_moment, *found.mean) == pytest.approx((11 / 4, 0, 0))
    assert fn.optimal_weights(q, mix=0.5) == pytest.approx(p / 2 + 1 / 8)
    assert fn.optimal_weights(0 * q, mix=0).tolist() == [1 / 4] * 4


def test_small_column_under_each_scheme():
    q = np.array([[1.0], [2], [3], [6]])
    samplers = [fn.WithReplacement(4, 2), fn.WithoutReplacement(4, 2), fn.Importance([1, 2, 3, 6], 2), fn.Poisson(4, 2)]
    assert [fn.noise(q, s).second_moment for s in samplers] == pytest.approx([7 / 4, 7 / 6, 0, 25 / 8], abs=1e-14)


def test_moments_serve_where_they_suffice():
    known = fn.moments(AT_W, fourth=True)
    assert fn.noise(known, fn.WithoutReplacement(4, 2), fourth=True).fourth_moment == pytest.approx(65 / 4)
    assert fn.noise(known, fn.Poisson(4, 2)).second_moment == pytest.approx(9 / 2)
    with pytest.raises(ValueError, match="covariance=True"):
        fn.noise(known, fn.WithReplacement(4, 2), covariance=True)
    for sampler in (fn.Importance([1, 2, 1, 4], 2), fn.Stratified([0, 0, 1, 1], 2), after_row_zero()):
        with pytest.raises(TypeError, match="pass the gradients"):
            fn.noise(known, sampler)
    with pytest.raises(ValueError, match="from 5 rows, but there are 4"):
        fn.noise(AT_W, fn.WithReplacement(5, 2))


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: fn.Reshuffling(20_000, 4, rng=seed),
        lambda seed: fn.Poisson(20_000, 4, rng=seed),
        lambda seed: fn.Importance(np.ones(20_000), 4, rng=seed),
        lambda seed: fn.Stratified(np.arange(20_000) % 2, 4, rng=seed),
    ],
)
def test_errors_allow_for_a_missed_row_that_holds_half_of_the_noise(make):
    q = np.random.default_rng(0).normal(size=(20_000, 1))
    q[7] = 20_000**0.5
    for seed in range(5):
        found = fn.simulate(q, make(seed), batches=500)
        assert abs(found.second_moment - fn.noise(q, make(seed)).second_moment) < 4 * found.second_moment_error
