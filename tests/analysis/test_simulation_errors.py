"""`simulate` where a plain sample would mislead: huge offsets, and rows too rare to be drawn."""

import numpy as np
import pytest
from scipy import sparse

import fastnoise as fn
from fastnoise.analysis import batch_noise
from fastnoise.gradients.lazy import as_gradients

from .test_verify import SCHEMES, SelfNormalised, Uncorrected, failures, rising

BALANCED = [name for name in SCHEMES if name not in ("importance", "poisson")]


@pytest.mark.parametrize("scheme", [*BALANCED, "equal weights"])
@pytest.mark.parametrize("route", ["blocks", "sparse", "huge batches"])
def test_an_offset_costs_no_digits(scheme, route, monkeypatch):
    monkeypatch.setattr(batch_noise, "BLOCK_ROWS", 4 if route == "huge batches" else 1000)
    monkeypatch.setattr(batch_noise, "BLOCK_NUMBERS", 100)
    q = np.random.default_rng(0).integers(-5, 5, (64, 3)).astype(float)
    sampler = SCHEMES[scheme](64, 6, 0) if scheme in SCHEMES else fn.Importance(np.ones(64), 6, rng=0)
    layout = sparse.csr_array if route == "sparse" else np.asarray
    offsets = np.array([[0, 0, 0], [2.0**50, 0, 0]])
    plain, moved = (fn.simulate(layout(q + far), sampler, batches=50, covariance=True) for far in offsets)
    for name in ("mean", "second_moment", "covariance"):
        assert getattr(moved, name) == pytest.approx(getattr(plain, name), rel=1e-9, abs=1e-12)


@pytest.mark.parametrize("scheme", ["importance", "poisson"])
def test_unbalanced_batches_keep_the_offset_in_their_noise(scheme):
    q, sampler = rising(64) + 1e12, SCHEMES[scheme](64, 1, 0)
    batches = [sampler.batch(t) for t in range(50)]
    expected = np.mean([np.sum((sampler.correction(rows) @ q[rows] - q.mean(0)) ** 2) for rows in batches])
    assert fn.simulate(q, sampler, batches=50).second_moment == pytest.approx(expected)


@pytest.mark.parametrize("kind", [Uncorrected, SelfNormalised])
def test_an_offset_does_not_hide_wrong_corrections(kind):
    assert failures(fn.verify(rising(2000) + 1e10, kind(2000, 50, rng=0), batches=2000))


@pytest.mark.parametrize("scheme", [*SCHEMES, "one tiny weight"])
def test_errors_cover_rows_that_were_never_drawn(scheme):
    q = rising(100_000)
    if scheme in SCHEMES:
        q[17], sampler = 1e5, SCHEMES[scheme](100_000, 4, 0)
    else:
        sampler = fn.Importance(np.where(np.arange(100_000) == 17, 1e-12, 1), 4, rng=0)
    exact = fn.noise(q, sampler, covariance=True, fourth=True)
    found = fn.simulate(q, sampler, batches=500, covariance=True, fourth=True)
    assert found.second_moment < exact.second_moment / 100
    for name in ("mean", "second_moment", "covariance", "fourth_moment"):
        assert np.all(np.abs(getattr(found, name) - getattr(exact, name)) < 4 * getattr(found, f"{name}_error"))
    true_error = np.sqrt((exact.fourth_moment - exact.second_moment**2) / 500)
    assert found.second_moment_error == pytest.approx(true_error, rel=0.1)


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("lowest", [0, 1e-6, 0.5])
def test_importance_finds_the_mean_and_the_exact_noise_together(lowest, layout):
    rng = np.random.default_rng(0)
    g = fn.LinearRisk(layout(rising(3000)), rng.normal(size=3000), "quadratic", l2=3).gradients([1.0, 2.0, 3.0])
    q, p = g.toarray(), np.where(np.arange(3000) < 20, lowest, rng.uniform(1, 2, 3000))
    known, exact = fn.Importance(p, 4).law().moments_and_noise(g)
    np.testing.assert_allclose(known.mean, q.mean(0), rtol=1e-10)
    p, drawn = p[p > 0] / p.sum(), q[p > 0] / 3000
    variance = np.sum(drawn**2 / p[:, None]) - np.sum(drawn.sum(0) ** 2)
    assert exact.second_moment == pytest.approx(variance / 4 + np.sum((drawn.sum(0) - q.mean(0)) ** 2), rel=1e-10)


@pytest.mark.parametrize("count", [3, 40])
def test_strata_give_the_mean_and_the_exact_noise_together(count):
    q, labels = rising(3000), np.arange(3000) % count
    known, exact = fn.Stratified(labels, 2 * count).law().moments_and_noise(as_gradients(q))
    np.testing.assert_allclose(known.mean, q.mean(0), rtol=1e-10)
    within = np.mean([q[labels == label].var(0, ddof=1).sum() for label in range(count)])
    assert exact.second_moment == pytest.approx(within * (1 / (2 * count) - 1 / 3000), rel=1e-10)
