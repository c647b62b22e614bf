"""Rows that are generated from their numbers: their law, and that every route reads the same ones."""

import pickle

import numpy as np
import pytest
from scipy import special, stats

import fastnoise as fn

from ..support.reference import assert_close


def sample(kind, m, n, dense=True, rng=0):
    w_true, covariance = np.cos(np.arange(m)), 0.6 ** np.abs(np.subtract.outer(np.arange(m), np.arange(m)))
    covariance = covariance if dense else np.linspace(0.5, 2, m)
    if kind == "regression":
        return fn.GaussianRegression(w_true, covariance, 0.5, l2=0.1).sample(n, rng=rng)
    return fn.GaussianClassification(w_true, covariance, loss=kind, l1=0.1).sample(n, rng=rng)


def test_entries_and_noise_are_independent_standard_normals():
    X, y = fn.GaussianRegression(np.zeros(5), 1.0, 1.0).sample(400_000, rng=0).toarrays()
    z = np.column_stack([X, y])
    cells = (special.ndtr(z) * 1000).astype(int)
    for j in range(6):
        assert stats.chisquare(np.bincount(cells[:, j])).pvalue > 1e-4
        # Each column against those before it, and against the row before.
        for first, second in [*((cells[:, i], cells[:, j]) for i in range(j)), (cells[1:, j], cells[:-1, j])]:
            assert stats.chisquare(np.bincount(first // 50 * 20 + second // 50)).pvalue > 1e-4
    for limit in (3, 4):
        assert stats.binomtest(int(np.sum(np.abs(z) > limit)), z.size, 2 * special.ndtr(-limit)).pvalue > 1e-4


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("m", [1, 2, 3, 4, 9])
def test_rows_have_the_covariance_and_targets_the_noise(m, dense):
    risk = sample("regression", m, 100_000, dense)
    X, y = risk.toarrays()
    white = np.linalg.solve(np.linalg.cholesky(risk._stream.covariance), X.T).T
    z = np.column_stack([white, (y - X @ risk._stream.w_true) / 0.5])
    assert np.abs(z.T @ z / len(z) - np.eye(m + 1)).max() < 6 / len(z) ** 0.5


@pytest.mark.parametrize("m", [1, 2, 3, 4, 9])
def test_labels_are_logistic(m):
    risk = sample("logistic", m, 200_000)
    X, y = risk.toarrays()
    assert set(y) == {-1, 1}
    p = special.expit(X @ risk._stream.w_true)
    probes = np.column_stack([X, X * X, p[:, None] // 0.25 == np.arange(4)])
    assert np.abs(((y > 0) - p) @ probes / np.sqrt(p * (1 - p) @ probes**2)).max() < 4.5


@pytest.mark.parametrize("kind", ["regression", "logistic", "hinge"])
@pytest.mark.parametrize(("m", "n", "dense"), [(1, 1, True), (3, 1003, False), (8, 512, True), (70, 333, True)])
def test_a_sample_equals_its_stored_rows(kind, m, n, dense):
    risk, w = sample(kind, m, n, dense), np.sin(np.arange(1, m + 1))
    X, y = risk.toarrays()
    picks = np.random.default_rng(0).integers(n, size=77)
    assert all(np.array_equal(a, b[picks]) for a, b in zip(risk.toarrays(picks), (X, y), strict=True))
    classes = None if kind == "regression" else [-1, 1]
    stored = fn.LinearRisk(X, y, risk.loss, l2=risk.l2, l1=risk.l1, classes=classes)
    assert risk.value(w) == pytest.approx(stored.value(w), 1e-13)
    assert_close(risk.gradient(w, picks), stored.gradient(w, picks))
    ours, theirs = (fn.moments(r.gradients(w), covariance=True, fourth=True) for r in (risk, stored))
    for name in ("mean", "variance", "covariance", "fourth"):
        assert_close(getattr(ours, name), getattr(theirs, name))
    assert_close(risk.minimize(), stored.minimize(), 1e-7)


def test_seeds_ranges_and_pickles():
    risk = sample("logistic", 3, 10**15)
    X, y = risk._rows(0, 100).toarrays()
    assert np.array_equal(X, sample("logistic", 3, 100).toarrays()[0])
    assert not np.isin(sample("logistic", 3, 100, rng=1).toarrays()[0], X).any()
    stored = pickle.dumps(risk._rows(10, 10**14)._rows(30, 60))
    assert len(stored) < 1000
    part = pickle.loads(stored)
    assert isinstance(part, fn.LinearRisk)
    assert (part.n, part.l1) == (30, 0.1)
    assert all(np.array_equal(a, b[40:70]) for a, b in zip(part.toarrays(), (X, y), strict=True))
    with pytest.raises(fn.TooLargeError):
        risk.toarrays()


def test_rows_whose_numbers_differ_in_one_bit_are_unrelated():
    X, _ = sample("regression", 500, 2**63 - 2, dense=False).toarrays([0, *(1 << np.arange(63))])
    assert np.abs(np.corrcoef(X) - np.eye(64)).max() < 0.25


def test_threads_do_not_change_a_sample():
    g, results = sample("logistic", 7, 300_000).gradients(np.ones(7)), []
    for count in (1, 3):
        with fn.threads(count):
            results.append(fn.moments(g).variance)
    assert results[0] == results[1]


def test_rows_are_unrelated_to_the_batches_of_the_same_seed():
    model, seeds = fn.GaussianRegression(np.ones(4), 1.0, 1.0), range(500)
    X = np.array([model.sample(8, rng=seed).toarrays()[0] for seed in seeds])
    sizes = [len(fn.Poisson(8, 4, rng=seed).draw()) for seed in seeds]
    assert np.abs(np.corrcoef(sizes, X.reshape(500, -1).T ** 2)[0, 1:]).max() < 0.2
