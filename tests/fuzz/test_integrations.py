"""scikit-learn, Numba and Dask on odd input, each beside explicit gradients or the sampler's own batches."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import fastnoise as fn

from ..support.reference import LOSSES, explicit_gradients
from .test_analysis import escapes
from .test_core import FLOATS, INTEGERS, SEEDS, assert_moments, assert_near, disguised, fuzz, numbers

CLASS_NAMES = [
    np.array([0, 1, 2]),
    np.array([-1.0, 1, 7]),
    np.array(["a", "b", "c"]),
    np.array(["x", "yy", "z"], object),
]


def any_sampler(data, rng, n):
    size, weights = int(rng.integers(min(n, 2), n + 1)), 1.0 + rng.integers(4, size=n)
    return data.draw(
        st.sampled_from(
            [
                *(kind(n, size, rng=0) for kind in (fn.WithReplacement, fn.WithoutReplacement, fn.Poisson)),
                *(fn.Reshuffling(n, size, drop_last=drop, rng=0) for drop in (False, True)),
                fn.Importance(weights, size, rng=0),
                fn.Poisson.from_probabilities(weights / 4, rng=0),
                fn.Stratified(np.arange(n) % 2, size, rng=0),
            ]
        )
    )


def targets_and_point(rng, loss, n, size):
    labels = 3 if loss == "softmax" else 2
    return rng.permutation(n) % labels, numbers(rng, *(labels,) * (loss == "softmax"), size) / 256


@fuzz(60)
@given(st.data(), SEEDS, st.integers(6, 30), st.integers(1, 5), st.booleans(), st.integers(0, 4))
def test_a_fitted_model_is_the_minimiser_of_its_risk_in_any_storage(data, rng, n, m, intercept, which):
    models = pytest.importorskip("sklearn.linear_model")
    X, codes, weights = numbers(rng, n, m) / 8, rng.permutation(n) % rng.integers(2, 4), 1.0 + rng.integers(3, size=n)
    options = {"fit_intercept": intercept, "tol": 1e-12}
    balance = {"class_weight": data.draw(st.sampled_from([None, "balanced"])), **options}
    model = [
        models.Ridge(0.7, **options),
        models.ElasticNet(0.05, max_iter=10**5, **options),
        models.PoissonRegressor(alpha=0.3, solver="newton-cholesky", **options),
        models.LogisticRegression(C=0.4, solver="newton-cholesky", **balance),
        models.RidgeClassifier(0.7, **balance),
    ][which]
    y = data.draw(st.sampled_from(CLASS_NAMES))[codes % 2 if which == 4 else codes] if which > 2 else 1.0 * codes
    with warnings.catch_warnings(action="ignore"):
        model.fit(X, y, sample_weight=weights)
    stored = (
        disguised(data, X, may_be_sparse=True),
        disguised(data, y) if y.dtype.kind in "if" else y[::-1].copy()[::-1],
    )
    risk, w = fn.from_sklearn(model, *stored, sample_weight=disguised(data, weights))
    np.testing.assert_array_equal(np.atleast_2d(w)[:, :m], np.atleast_2d(model.coef_))
    # Where l1 holds a weight at zero, the rest of the gradient need only be smaller than l1.
    assert (np.abs(risk.gradient(w)) <= 1e-6 + risk.l1 * (w == 0)).all()


@fuzz(50)
@given(st.data(), SEEDS, st.integers(1, 60), st.integers(0, 2**40), st.sampled_from([int, np.int64, np.uint64]))
def test_numba_fills_the_samplers_own_batches_or_nothing(data, rng, n, t, integer):
    compiled = pytest.importorskip("fastnoise.integrations.numba")
    sampler = any_sampler(data, rng, n)
    handle, expected = compiled.SamplerHandle(sampler), sampler.batch(t)
    length = compiled.batch_capacity(handle) + int(rng.integers(-1, 2))
    rows, corrections = np.full(length, -1), np.full(length, -1.0)
    if data.draw(st.booleans()):
        rows, corrections = disguised(data, rows, INTEGERS[:3]), disguised(data, corrections, FLOATS)
    try:
        size = compiled.fill_batch(handle, integer(t), rows, corrections)
    except (TypeError, ValueError):
        is_plain = np.asarray(rows).dtype == np.int64 and getattr(corrections, "dtype", None) == np.float64
        is_plain = is_plain and all(isinstance(a, np.ndarray) and a.flags.carray for a in (rows, corrections))
        assert not is_plain or length < compiled.batch_capacity(handle)
        assert np.all(np.equal(rows, -1))
    else:
        np.testing.assert_array_equal(rows[:size], expected)
        np.testing.assert_array_equal(corrections[:size], sampler.correction(expected))


@fuzz(50)
@given(st.data(), SEEDS, st.sampled_from(LOSSES), st.integers(3, 20))
def test_numba_differentiates_any_loss(data, rng, loss, n):
    compiled = pytest.importorskip("fastnoise.integrations.numba")
    (y, w), weights, row = targets_and_point(rng, loss, n, 1), 1.0 + rng.integers(3, size=n), int(rng.integers(n))
    w *= rng.choice([1, 256])
    risk = fn.LinearRisk(np.ones((n, 1)), disguised(data, y), loss, sample_weight=disguised(data, weights))
    handle, margins = compiled.LossHandle(risk), w.ravel().copy()
    expected = explicit_gradients(np.ones((n, 1)), y, w, loss, sample_weight=weights)[row]
    compiled.loss_derivatives(handle, row, margins, margins)
    assert_near(margins, expected, 1)
    if compiled.margin_count(handle) == 1:
        assert_near(compiled.loss_derivative(handle, row, w[0]), expected[0], 1)


def in_chunks(data, rng, array, may_be_sparse=False):
    """Any chunks, empty ones among them, of any type and storage."""
    import dask.array as da

    chunks = [np.diff([0, *np.sort(rng.integers(size + 1, size=rng.integers(3))), size]) for size in array.shape]
    chunked = da.from_array(np.asarray(disguised(data, array)), tuple(tuple(sizes.tolist()) for sizes in chunks))
    if may_be_sparse and chunked.dtype in (np.float32, np.float64) and data.draw(st.booleans()):
        return chunked.rechunk({1: -1}).map_blocks(sparse.csr_array)
    return chunked


@fuzz(40)
@given(st.data(), SEEDS, st.sampled_from(LOSSES), st.integers(3, 20), st.integers(1, 5), st.booleans())
def test_a_risk_in_any_dask_chunks(data, rng, loss, n, m, intercept):
    dask = pytest.importorskip("dask")
    X, (y, w), weights = numbers(rng, n, m), targets_and_point(rng, loss, n, m + intercept), np.abs(numbers(rng, n))
    weights[0], options = 1, {"l2": 0.5, "intercept": intercept}
    q, anchor = (explicit_gradients(X, y, v, loss, sample_weight=weights, **options) for v in (w, -w))
    stored = [in_chunks(data, rng, column) if rng.integers(2) else disguised(data, column) for column in (y, weights)]
    size = np.abs(q).max() + np.abs(anchor).max()
    with dask.config.set(scheduler="threads"):
        risk = fn.LinearRisk(in_chunks(data, rng, X, True), stored[0], loss, sample_weight=stored[1], **options)
        g = risk.gradients(disguised(data, w))
        assert_moments(fn.moments(g, covariance=True, fourth=True), q)
        assert_near((g - risk.gradients(-w)).norms(), np.linalg.norm(q - anchor, axis=1), size)
        assert_near(risk.gradient(w).ravel(), q.mean(0), size)
        assert_near(
            fn.noise(in_chunks(data, rng, X, True), fn.WithReplacement(n, 2)).second_moment, X.var(0).sum() / 2, 1
        )


@fuzz(15)
@given(st.integers(1, 300), st.integers(1, 5), st.integers(20, 400), st.sampled_from([int, np.int16, np.uint64]))
def test_generated_rows_in_any_dask_tasks(n, m, chunk_rows, integer):
    dask = pytest.importorskip("dask")
    from fastnoise.integrations.dask import distribute

    risk = fn.GaussianRegression(np.ones(m), 1.0, 0.5).sample(n, rng=0)
    with dask.config.set(scheduler="threads"):
        found = fn.moments(
            distribute(risk, chunk_rows=integer(chunk_rows)).gradients(np.zeros(m)), covariance=True, fourth=True
        )
    assert_moments(found, explicit_gradients(*risk.toarrays(), np.zeros(m), "quadratic"))


X, Y = np.array([[1, 0], [0, 1], [1, 1], [1, -1.0]]), np.array([1, 0, 0, 1.0])


def test_from_sklearn_refuses_spoiled_arguments_plainly():
    models = pytest.importorskip("sklearn.linear_model")
    fitted = [
        models.Ridge().fit(X, Y),
        models.LogisticRegression(solver="liblinear", class_weight="balanced").fit(X, Y),
    ]
    valid = {"X": X, "y": Y, "sample_weight": Y + 1}
    assert escapes({repr(model): (fn.from_sklearn, {"estimator": model, **valid}) for model in fitted}) == []


def test_numba_refuses_spoiled_arguments_plainly():
    compiled = pytest.importorskip("fastnoise.integrations.numba")
    sampler, risk = fn.WithReplacement(4, 2), fn.LinearRisk(X, Y, "logistic")
    batches, loss = compiled.SamplerHandle(sampler), compiled.LossHandle(risk)
    calls = {
        "SamplerHandle": (lambda sampler: compiled.SamplerHandle(sampler), {"sampler": sampler}),
        "LossHandle": (lambda risk: compiled.LossHandle(risk), {"risk": risk}),
        "fill_batch": (
            compiled.fill_batch,
            {"sampler": batches, "t": 0, "rows": np.arange(2), "corrections": np.ones(2)},
        ),
        "loss_derivative": (compiled.loss_derivative, {"loss": loss, "row": 0, "margin": 0.5}),
    }
    # Numba refuses what it cannot convert in its own way.
    assert escapes(calls, [OverflowError, pytest.importorskip("numba").errors.NumbaError]) == []


def test_dask_refuses_spoiled_arguments_plainly():
    dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")
    from fastnoise.integrations.dask import distribute

    def value(**given):
        return fn.LinearRisk(da.from_array(X, 2), loss="logistic", **given).value([1, 1])

    generated = fn.GaussianRegression([1, 1], 1.0, 0.5).sample(4, rng=0)
    calls = {
        "LinearRisk": (value, {"y": Y, "sample_weight": Y, "classes": None, "l2": 0.5}),
        "distribute": (distribute, {"risk": generated, "chunk_rows": 2}),
        "gradient": (distribute(generated).gradient, {"w": [1, 1], "out": None}),
    }
    with dask.config.set(scheduler="threads"):
        assert escapes(calls) == []
