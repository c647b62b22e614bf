"""Shapes of data and of batches that the kernels treat apart, each against plain NumPy."""

import numpy as np
import pytest
from scipy import sparse

import fastnoise as fn
from fastnoise._core.passes.deviations import Deviations
from fastnoise._core.random.grouping import group_rows
from fastnoise.gradients.lazy import as_gradients

from ..support.reference import LAYOUTS, assert_close, explicit_gradients, problem, with_wide_indices

OPTIONS = {"l2": 0.1, "intercept": True}


def subset_variance(q, size):
    return (1 / size - 1 / len(q)) * (q - q[0]).var(0, ddof=1).sum() if size < len(q) else 0.0


def stratified_variance(q, labels, sampler):
    strata = [q[labels == label] for label in sampler.strata]
    return sum((len(z) / len(q)) ** 2 * subset_variance(z, k) for z, k in zip(strata, sampler.allocation, strict=True))


@pytest.mark.parametrize("strata", [1, 2, 6, 7, 32, 33, 300])
@pytest.mark.parametrize("layout", ["c", "fortran32", "strided", "csr"])
@pytest.mark.parametrize("loss", ["logistic", "softmax"])
def test_few_and_many_strata(loss, layout, strata):
    X, y, w = problem(loss, 701, 11, intercept=True)
    labels = np.random.default_rng(0).integers(strata, size=701)
    risk, sampler = fn.LinearRisk(LAYOUTS[layout](X), y, loss, **OPTIONS), fn.Stratified(labels, 320)
    q, anchor = (explicit_gradients(X, y, v, loss, **OPTIONS) for v in (w, -w))
    for g, rows in [(risk.gradients(w), q), (risk.gradients(w) - risk.gradients(-w), q - anchor)]:
        assert_close(fn.noise(g, sampler).second_moment, stratified_variance(rows, labels, sampler))


@pytest.mark.parametrize("strata", [3, 40])
@pytest.mark.parametrize("layout", ["c", "fortran", "csr"])
def test_strata_far_apart_keep_their_digits(layout, strata):
    labels = np.arange(600) % strata
    q = problem("quadratic", 600, 5)[0] + 1e9 * (labels % 3)[:, None]
    sampler = fn.Stratified(labels, 80)
    assert_close(fn.noise(LAYOUTS[layout](q), sampler).second_moment, stratified_variance(q, labels, sampler))


@pytest.mark.parametrize("layout", ["c", "fortran", "csr"])
def test_a_bad_row_of_a_stratum_is_named(layout):
    q = problem("quadratic", 50, 3)[0]
    q[17, 2] = np.nan
    with pytest.raises(ValueError, match="NaN in row 17, column 2"):
        fn.noise(LAYOUTS[layout](q), fn.Stratified(np.arange(50) % 3, 6))


@pytest.mark.parametrize("position", [1, 29, 30, 31, 59, 60, 62])
@pytest.mark.parametrize("offset", [0, 1e9])
@pytest.mark.parametrize(("layout", "width"), [("c", 5), ("c", 70), ("fortran", 5), ("csr", 5)])
def test_each_stage_of_an_epoch(layout, width, offset, position):
    q, sampler = problem("quadratic", 601, width)[0] + offset, fn.Reshuffling(601, 10, rng=0)
    sampler.seek(position)
    unused = np.concatenate([sampler.batch(t) for t in range(position, position // 61 * 61 + 61)])
    z = q - q[0]
    bias, found = z[unused].mean(0) - z.mean(0), fn.noise(LAYOUTS[layout](q), sampler)
    assert_close(found.mean, bias)
    assert_close(found.second_moment, bias @ bias + subset_variance(z[unused], 10))


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int64])
def test_rows_are_grouped_as_by_a_stable_sort(dtype):
    codes = np.random.default_rng(0).integers(1, 99, size=150_001).astype(dtype)
    members, bounds = group_rows(codes, 100)
    assert np.array_equal(members, np.argsort(codes, kind="stable"))
    assert np.array_equal(np.diff(bounds), np.bincount(codes, minlength=100))


def assert_all_calls_match(X, stored, y, w, loss):
    risk, q = fn.LinearRisk(stored, y, loss, **OPTIONS), explicit_gradients(X, y, w, loss, **OPTIONS)
    g, rows = risk.gradients(w), np.random.default_rng(0).integers(len(q), size=37)
    assert_close(fn.moments(g).mean, q.mean(0))
    assert_close(fn.moments(g).variance, q.var(0).sum())
    assert_close(g.norms(), np.linalg.norm(q, axis=1))
    assert_close(g.toarray(), q)
    assert_close(risk.gradient(w, rows).ravel(), q[rows].mean(0))


@pytest.mark.parametrize("layout", ["fortran", "fortran32"])
@pytest.mark.parametrize("loss", ["logistic", "softmax"])
@pytest.mark.parametrize("n", [40, 97])
def test_columns_too_many_for_the_cache(n, loss, layout):
    X, y, w = problem(loss, n, 9003, intercept=True)
    assert_all_calls_match(X, LAYOUTS[layout](X), y, w, loss)


@pytest.mark.parametrize("wide_indices", [False, True])
@pytest.mark.parametrize("loss", ["logistic", "softmax"])
def test_sparse_columns_too_many_for_the_cache(loss, wide_indices):
    X, y, w = problem(loss, 24, 140_001, intercept=True, density=0.002)
    stored = with_wide_indices(sparse.csr_array(X)) if wide_indices else sparse.csr_array(X)
    assert_all_calls_match(X, stored, y, w, loss)


def test_a_sparse_gradient_that_cancels_its_penalty_keeps_its_digits():
    # At this w the gradient of row 0 is (2e-9, 0), and that of the others nearly the penalty's.
    X, y, w = sparse.csr_array(np.eye(40, 30)), np.full(40, 2 - 1e-9), np.eye(30)[0]
    norms = fn.LinearRisk(X, y, "quadratic", l2=1.0).gradients(w).norms()
    np.testing.assert_allclose(norms, np.linalg.norm(explicit_gradients(X, y, w, "quadratic", l2=1.0), axis=1), 1e-12)


@pytest.mark.parametrize("width", [128, 321, 1536, 1537])
@pytest.mark.parametrize("n", [30, 400])
def test_covariances_by_the_core_and_by_blas(n, width):
    q = problem("quadratic", n, width)[0] + 5
    z, sampler = q - q.mean(0), fn.WithReplacement(n, 3)
    covariance = z.T @ z / n
    assert_close(fn.moments(q, covariance=True).covariance, covariance)
    pairs = covariance.trace() ** 2 + 2 * np.sum(covariance**2)
    assert_close(fn.noise(q, sampler, fourth=True).fourth_moment, (np.mean(np.sum(z * z, 1) ** 2) + 2 * pairs) / 27)


@pytest.mark.parametrize("size", [150, 7000])
@pytest.mark.parametrize("penalty", [{"l2": 0.3}, {"l1": 0.05, "l2": 0.1}])
@pytest.mark.parametrize("layout", ["c", "fortran", "csr"])
@pytest.mark.parametrize("loss", ["logistic", "softmax"])
def test_steps_on_batches_that_span_tiles_or_threads(loss, layout, penalty, size):
    X, y, w = problem(loss, 300, 30, intercept=True)
    risk = fn.LinearRisk(LAYOUTS[layout](X), y, loss, intercept=True, **penalty)
    sampler, step = fn.Importance(np.linspace(1, 3, 300), size, rng=0), fn.EpochDoubling(0.2, 2)
    sampler.seek(5)
    found, path = fn.sgd(risk, w, sampler, step, steps=6, runs=2, record_path=True), [w]
    for rows, length in zip(sampler.draw(6), step(np.arange(6)), strict=True):
        q = explicit_gradients(X, y, path[-1], loss, intercept=True, **penalty)
        path.append(path[-1] - length * (sampler.correction(rows) @ q[rows]).reshape(w.shape))
    assert_close(found.path[0], np.array(path))
    assert_close(found.averages[0], np.array([np.mean(path[:2], 0), np.mean(path[2:6], 0)]))
    assert not np.allclose(found.w[0], found.w[1])


def test_large_batches_diverge_or_name_a_bad_row():
    X, y, w = problem("quadratic", 300, 30)
    sampler = fn.WithReplacement(300, 7000, rng=0)
    found = fn.sgd(fn.LinearRisk(X, y, "quadratic"), w, sampler, 1e20, steps=30)
    assert found.diverged.all() and not np.isnan(found.w).any()
    X[7, 3] = np.nan
    with pytest.raises(ValueError, match="NaN in row 7, column 3"):
        fn.sgd(fn.LinearRisk(X, y, "quadratic"), w, sampler, 0.1, steps=2)


@pytest.mark.parametrize(("width", "runs"), [(3, 400), (50, 25), (300, 3)])
def test_additive_noise_on_a_quadratic_risk(width, runs):
    X, y, w = problem("quadratic", 400, width)
    inner, sampler = fn.LinearRisk(X, y, "quadratic", l2=0.1), fn.Streaming(4, rng=0)
    path = fn.sgd(fn.AdditiveNoise(inner, 2.0), w, sampler, 0.01, steps=30, runs=runs, record_path=True).path
    exact = 2 * (path[:, :-1] @ X.T - y) @ X / 400 + 0.2 * path[:, :-1]
    noises = -np.diff(path, axis=1) / 0.01 - exact
    assert len(np.unique(noises.round(10))) > 0.999 * noises.size
    assert abs(noises.mean()) < 0.03 and noises.var() == pytest.approx(1, abs=0.04)
    # A run depends neither on how many there are nor on where records cut the steps.
    assert_close(fn.sgd(fn.AdditiveNoise(inner, 2.0), w, sampler, 0.01, steps=30, runs=2).w, path[:2, -1])


@pytest.mark.parametrize("layout", ["c", "csr"])
@pytest.mark.parametrize("size", [1, 4])
def test_a_row_without_weight_may_overflow(layout, size):
    X, y, w = problem("poisson", 12, 3)
    weights, sampler = np.arange(12) % 3, fn.Reshuffling(12, size, rng=0)
    tame = fn.LinearRisk(X.copy(), y, "poisson", sample_weight=weights)
    X[0] = 1e5 * w
    wild = fn.LinearRisk(LAYOUTS[layout](X), y, "poisson", sample_weight=weights)
    for call in (
        lambda risk: risk.value(w),
        lambda risk: risk.gradient(w),
        lambda risk: fn.moments(risk.gradients(w)).variance,
        lambda risk: fn.sgd(risk, w, sampler, 0.01, steps=24).w,
    ):
        assert_close(call(wild), call(tame))
    X[0, 1] = np.nan
    with pytest.raises(ValueError, match="NaN in row 0"):
        fn.LinearRisk(X, y, "poisson", sample_weight=weights).value(w)


@pytest.mark.parametrize("call", [fn.moments, fn.estimate_noise_scale])
def test_small_chunks_are_joined_although_their_source_reuses_its_array(call):
    q = problem("quadratic", 40_000, 7)[0] + 1e6

    def chunks(dtype=np.float64):
        reused, start = np.empty((30_000, 7), dtype), 0
        for height in [3, 0, *[50] * 199, 30_000, 47]:
            reused[:height] = q[start : start + height]
            yield reused[:height]
            start += height

    assert_close(call(chunks()).variance, (q - 1e6).var(0, ddof=call is not fn.moments).sum())
    q = q.round()
    assert_close(call(chunks(np.int32)).variance, (q - 1e6).var(0, ddof=call is not fn.moments).sum())
    q[60, 2] = np.nan
    with pytest.raises(ValueError, match="in chunk 3: g has NaN in row 7, column 2"):
        call(chunks())


@pytest.mark.parametrize("make", [fn.WithReplacement, fn.Poisson])
def test_simulating_wide_sparse_rows_with_an_offset_column(make):
    X, y, w = problem("hinge", 500, 5000, density=1e-3)
    X[:, 0], w[0], sampler = 1e8 + np.random.default_rng(0).normal(size=500), 0, make(500, 2, rng=0)
    risks = (fn.LinearRisk(rows, 0 * y, "hinge", classes=[0, 1], l2=1.0) for rows in (X, sparse.csr_array(X)))
    dense, found = (fn.simulate(risk.gradients(w), sampler, batches=300) for risk in risks)
    np.testing.assert_allclose(found.mean_error, dense.mean_error, 1e-6, 1e-9)
    np.testing.assert_allclose(found.mean, dense.mean, 1e-5, 1e-12)


@pytest.mark.parametrize("layout", ["c", "fortran", "csr"])
def test_deviations_answer_alike_whatever_was_asked_before(layout):
    q, weight = problem("quadratic", 2500, 7)[0] + 1e3, np.random.default_rng(0).random(2500)
    deviations = Deviations(as_gradients(LAYOUTS[layout](q)).model, None, weight=weight)
    for _ in range(2):
        assert_close(deviations.sums()[0], weight @ q)
        assert_close(deviations.about(q[0]).part(10, 99).sums()[0], weight[10:99] @ (q - q[0])[10:99])
        assert_close(deviations.squares(), (q * q).sum(1))
        assert_close(deviations.mean_and_variance()[0][2], np.trace(np.cov(q.T, aweights=weight, ddof=0)))
    with pytest.raises(ValueError, match="no part from 0 to 2501"):
        deviations.part(0, 2501)
    with pytest.raises(ValueError, match="7 and of 6 entries"):
        deviations.about(np.zeros(6))
