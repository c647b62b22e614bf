"""Public data sets, raw as they come, against explicit NumPy."""

import functools
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special
from sklearn.datasets import load_svmlight_file

import fastnoise as fn

from .support.reference import assert_close, data_file, explicit_gradients

FILES = {
    "heart_scale": "hinge",
    "agaricus.txt.train": "logistic",
    "a9a": "logistic",
    "w8a": "squared_hinge",
    "winequality-red.csv": "softmax",
    "housing.csv": "quadratic",
    "spambase.data": "logistic",
}


@functools.cache
def load(name):
    path = data_file(name)
    if path.suffix not in (".csv", ".data"):
        return load_svmlight_file(path)
    frame = pd.read_csv(path, sep=";" if "wine" in name else ",", header=0 if path.suffix == ".csv" else None)
    table = frame.select_dtypes("number").dropna().to_numpy(float)
    return table[:, :-1], table[:, -1]


@pytest.mark.parametrize(("name", "loss"), FILES.items())
def test_moments_and_noise(name, loss):
    X, y = load(name)
    options = {"l2": 1e-3, "intercept": True}
    risk = fn.LinearRisk(X, y, loss, **options)
    w = np.random.default_rng(0).normal(size=risk.w_shape) / abs(X).max()
    g, q = risk.gradients(w), explicit_gradients(X, y, w, loss, **options)
    found, norms, mean = fn.moments(g, covariance=True, fourth=True), np.linalg.norm(q, axis=1), q.mean(0)
    q -= mean
    squares = np.einsum("ij,ij->i", q, q)
    assert_close(found.mean, mean)
    assert_close(found.variance, squares.mean())
    assert_close(found.covariance, q.T @ q / len(q))
    assert_close(found.fourth, (squares**2).mean())
    assert_close(g.norms(), norms)
    best = fn.noise(g, fn.Importance(fn.optimal_weights(g, mix=0), 1))
    assert_close(best.second_moment, norms.mean() ** 2 - mean @ mean)


def test_wide_multiclass_text():
    X, y = load("news20-multiclass.gz")
    risk = fn.LinearRisk(X, y, "softmax")
    w = np.random.default_rng(0).normal(size=risk.w_shape) / 20
    r = special.softmax(X @ w.T, axis=1) - (y[:, None] == np.unique(y))
    products = (r @ r.T) * (X @ X.T).toarray()
    centred = products - products.mean(0) - products.mean(1)[:, None] + products.mean()
    g, squares = risk.gradients(w), centred.diagonal()
    found = fn.moments(g)
    assert_close(found.mean, (sparse.csr_array(X).T @ r).T.ravel() / len(y))
    assert_close(found.variance, squares.mean())
    pairs = ((squares**2).mean() + squares.mean() ** 2 + 2 * (centred**2).mean()) / 8
    assert_close(fn.noise(g, fn.WithReplacement(len(y), 2), fourth=True).fourth_moment, pairs)


@pytest.mark.parametrize(
    ("name", "loss", "l2"),
    [
        ("winequality-red.csv", "quadratic", 0),
        ("winequality-red.csv", "softmax", 0),
        ("housing.csv", "quadratic", 0),
        ("housing.csv", "huber", 0),
        ("housing.csv", "poisson", 0),
        ("spambase.data", "logistic", 0),
        ("spambase.data", "squared_hinge", 0),
        ("a9a", "quadratic", 0),
        ("a9a", "logistic", 1e-8),
        ("agaricus.txt.train", "logistic", 1e-8),
    ],
)
def test_the_gradient_vanishes_in_every_column(name, loss, l2):
    X, y = load(name)
    w = fn.LinearRisk(X, y, loss, l2=l2, intercept=True).minimize()
    q = explicit_gradients(X, y, w, loss, l2=l2, intercept=True)
    assert (np.abs(q.mean(0)) <= 1e-10 * q.std(0) + 1e-15).all()


@pytest.mark.parametrize("name", ["agaricus.txt.train", "a9a"])
def test_separable_and_partly_separable_data(name):
    with pytest.raises(ValueError, match="has no minimiser"):
        fn.LinearRisk(*load(name), "logistic").minimize()


def test_missing_values_are_named():
    frame = pd.read_csv(data_file("housing.csv"))
    risk = fn.LinearRisk(frame.iloc[:, :8], frame.iloc[:, 8], "quadratic")
    with pytest.raises(ValueError, match=f"NaN in row {frame.total_bedrooms.isna().argmax()}, column 4"):
        fn.moments(risk.gradients(np.zeros(8)))


def test_products_on_news20_form_no_matrix():
    X, y = load("news20-multiclass.gz")
    rng = np.random.default_rng(0)
    w, v, u = rng.normal(size=X.shape[1]) / 100, rng.normal(size=X.shape[1]), rng.normal(size=len(y))
    g, slopes = fn.LinearRisk(X, y, "quadratic").gradients(w), 2 * (X @ w - y)
    tracemalloc.start()
    right, left = g @ v, u @ g
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close(right, slopes * (X @ v))
    assert_close(left, (u * slopes) @ X)
    assert peak < 10e6
