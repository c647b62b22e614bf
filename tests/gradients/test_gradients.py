"""Every loss on every layout, against explicit NumPy gradients."""

import pickle

import numpy as np
import pytest

import fastnoise as fn

from ..support.reference import LAYOUTS, LOSSES, assert_close, explicit_gradients, problem


def assert_moments(found, q):
    z = q - q.mean(0)
    assert found.n == len(q)
    assert_close(found.mean, q.mean(0))
    assert_close(found.variance, (z**2).sum() / len(q))
    assert_close(found.covariance, z.T @ z / len(q))
    assert_close(found.fourth, ((z**2).sum(1) ** 2).mean())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("extras", [False, True])
def test_every_call_matches_explicit_gradients(loss, layout, extras):
    X, y, w = problem(loss, 301, 11, intercept=extras)
    options = {"l2": 0.1, "l1": 0.05, "intercept": True, "sample_weight": np.arange(301) % 4} if extras else {}
    risk = fn.LinearRisk(LAYOUTS[layout](X), y, loss, **options)
    g, q = risk.gradients(w), explicit_gradients(X, y, w, loss, **options)
    rows = np.random.default_rng(0).integers(301, size=45)
    factors = np.linspace(-1, 2, 45)
    assert g.shape == q.shape
    assert_close(g.toarray(), q)
    assert_close(g.toarray(rows), q[rows])
    assert_close(g.norms(), np.linalg.norm(q, axis=1))
    assert_close(risk.gradient(w), q.mean(0).reshape(w.shape))
    assert_close(risk.gradient(w, rows).ravel(), q[rows].mean(0))
    assert_close(risk.gradient(w, rows, correction=factors).ravel(), factors @ q[rows])
    assert_moments(fn.moments(g, covariance=True, fourth=True), q)
    difference = q - explicit_gradients(X, y, w / 2 + 0.1, loss, **options)
    assert_moments(fn.moments(g - risk.gradients(w / 2 + 0.1), covariance=True, fourth=True), difference)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [1, 2, 3, 7, 8, 9, 16, 31, 33, 70, 200])
def test_every_remainder_of_rows_and_columns(layout, width):
    for n in (2, 7, 8, 9, 65, 1031):
        X, y, w = problem("logistic", n, width, seed=n)
        q = explicit_gradients(X, y, w, "logistic", l2=0.1)
        risk = fn.LinearRisk(LAYOUTS[layout](X), y, "logistic", l2=0.1)
        assert_moments(fn.moments(risk.gradients(w), covariance=True, fourth=True), q)
        assert_close(risk.gradient(w), q.mean(0))
        assert_moments(fn.moments(LAYOUTS[layout](X), covariance=True, fourth=True), X)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("loss", [loss for loss in LOSSES if loss != "softmax"])
def test_an_offset_is_a_column_whose_weight_is_fixed(loss, layout):
    X, y, w = problem(loss, 301, 6)
    risk = fn.LinearRisk(LAYOUTS[layout](X[:, 1:].copy()), y, loss, offset=X[:, 0])
    risk = pickle.loads(pickle.dumps(risk))
    q, other = (explicit_gradients(X, y, np.r_[1, v], loss)[:, 1:] for v in (w[1:], -w[1:]))
    assert_close(risk.offset, X[:, 0])
    assert_close(risk.gradient(w[1:], [7, 300, 7]), q[[7, 300, 7]].mean(0))
    assert_moments(fn.moments(risk.gradients(w[1:]), covariance=True, fourth=True), q)
    assert_close((risk.gradients(w[1:]) - risk.gradients(-w[1:])).toarray(), q - other)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_from_derivatives(layout):
    X, _, v = problem("quadratic", 301, 11)
    d = np.random.default_rng(0).integers(-3, 4, 301) / 3
    q, made = d[:, None] * X, fn.Gradients.from_derivatives(LAYOUTS[layout](X), d)
    d[:] = 0
    sampler = fn.Importance(np.arange(1, 302), 5, rng=0)
    for g in (made, pickle.loads(pickle.dumps(made))):
        assert_close(g.toarray(), q)
        assert_close(g @ v, q @ v)
        assert_close(g.norms(), np.linalg.norm(q, axis=1))
        assert_moments(fn.moments(g, covariance=True, fourth=True), q)
        assert_close(fn.noise(g, sampler).second_moment, fn.noise(q, sampler).second_moment)
        assert_close(fn.simulate(g, sampler, batches=50).mean, fn.simulate(q, sampler, batches=50).mean)


@pytest.mark.parametrize(
    ("X", "d", "message"),
    [
        (np.eye(2), [1], r"d must have shape \(2,\)"),
        (np.eye(2), [1, np.nan], r"d\[1\] is NaN"),
        ([[1, 0], [0, np.inf]], [1, 0], "X has an infinite value in row 1, column 1"),
    ],
)
def test_bad_derivatives_are_named(X, d, message):
    with pytest.raises(ValueError, match=message):
        fn.moments(fn.Gradients.from_derivatives(X, d))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_are_identical_on_any_number_of_threads(layout):
    X, y, w = problem("logistic", 40_001, 13)
    risk = fn.LinearRisk(LAYOUTS[layout](X), y, "logistic", l2=0.1)
    g, sampler = risk.gradients(w), fn.Importance(np.arange(1, 40_002), 7, rng=0)
    results = set()
    for count in (1, 2, 5):
        with fn.threads(count):
            found, measured = fn.moments(g, covariance=True, fourth=True), fn.simulate(g, sampler, batches=9000)
            numbers = (found.variance, found.fourth, risk.value(w), fn.noise(g, sampler).second_moment)
            arrays = (found.mean, found.covariance, risk.gradient(w), measured.mean)
            results.add((*numbers, measured.second_moment, *(array.tobytes() for array in arrays)))
    assert len(results) == 1
    assert_moments(found, explicit_gradients(X, y, w, "logistic", l2=0.1))
