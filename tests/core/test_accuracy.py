"""Moments against exact rational arithmetic, on data that defeats the one-pass formulas."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse

import fastnoise as fn

from ..support.reference import LAYOUTS, LOSSES, assert_close, problem

FORMS = [np.ascontiguousarray, np.asfortranarray, sparse.csr_array]
G = np.array([[1.0], [2], [3], [6]])
exact = np.frompyfunc(Fraction, 1, 1)
examples = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def assert_exact_moments(found, q, tolerance=1e-13):
    """`q` holds fractions. Each entry of the covariance is judged by its own two columns' spreads."""
    mean = q.sum(0) / len(q)
    z = q - mean
    squares, covariance = (z * z).sum(1), (z.T @ z / len(q)).astype(float)
    spreads = np.sqrt(covariance.diagonal())
    assert (np.abs(found.mean - mean.astype(float)) <= tolerance * np.abs(q).max(0).astype(float)).all()
    assert found.variance == pytest.approx(float(squares.sum() / len(q)), rel=tolerance, abs=0)
    assert found.fourth == pytest.approx(float((squares**2).sum() / len(q)), rel=tolerance, abs=0)
    assert (np.abs(found.covariance - covariance) <= tolerance * np.outer(spreads, spreads) + 1e-40).all()


@st.composite
def matrices(draw):
    """Columns of small numbers, each with its own unit and offset."""
    n, m = draw(st.integers(1, 40)), draw(st.integers(1, 5))
    units = draw(arrays(float, m, elements=st.sampled_from([0, 1, 0.1, 1e-3, 1e6])))
    offsets = draw(arrays(float, m, elements=st.sampled_from([0, 0, 0.1, 2024, -1.7e9, 1e12])))
    return draw(arrays(np.int64, (n, m), elements=st.integers(-9, 9))) * units + offsets


@examples
@given(matrices(), st.sampled_from(FORMS))
def test_arrays_of_gradients(q, form):
    assert_exact_moments(fn.moments(form(q), covariance=True, fourth=True), exact(q))


@examples
@given(matrices(), st.lists(st.integers(0, 40), max_size=4), st.sampled_from(FORMS))
def test_chunks_and_merging(q, cuts, form):
    chunks = [form(chunk) for chunk in np.split(q, sorted(cuts))]
    assert_exact_moments(fn.moments(iter(chunks), covariance=True, fourth=True), exact(q), 1e-12)
    parts = [fn.moments(chunk, covariance=True, fourth=True) for chunk in chunks if chunk.shape[0]]
    assert_exact_moments(sum(reversed(parts)), exact(q), 1e-12)


@examples
@given(matrices(), st.sampled_from(FORMS), st.data())
def test_a_large_penalty_does_not_swamp_the_data(X, form, data):
    y = data.draw(arrays(np.int64, len(X), elements=st.sampled_from([-1, 1])))
    w = np.full(X.shape[1], 2.0**-60)
    risk = fn.LinearRisk(form(X), y, "hinge", l2=2.0**120, classes=[-1, 1])
    q = -exact(y)[:, None] * exact(X) + 2**61
    assert_exact_moments(fn.moments(risk.gradients(w), covariance=True, fourth=True), q)


def test_a_merge_keeps_only_what_it_can_merge_exactly():
    plain, fourth, both = fn.moments(G), fn.moments(G, fourth=True), fn.moments(G, covariance=True, fourth=True)
    assert ((plain + both).covariance, (plain + both).fourth, (fourth + fourth).fourth) == (None, None, None)
    assert_close([(both + both).fourth, fn.moments([G[:1], G[1:]], fourth=True).fourth], [49 / 2] * 2)
    with pytest.raises(ValueError, match="cannot merge"):
        plain + fn.moments(G.T)


def offset_data(n, width):
    """Mostly empty small integers; the same with years, timestamps and a constant; and those offsets."""
    rng = np.random.default_rng(width)
    small = rng.integers(-5, 6, (n, width)) * (rng.random((n, width)) < np.where(np.arange(width) < 2, 1, 0.03))
    small[:, 2] = 0
    offsets = np.zeros(width)
    offsets[:3] = 2024, 1.7e12, 1e9 + 0.1
    return small.astype(float), small + offsets


def unweighted_samplers(n):
    late = fn.Reshuffling(n, 4, rng=0)
    late.seek(n // 4 - 3)
    uniform = fn.WithReplacement(n, 5, rng=0), fn.WithoutReplacement(n, 5, rng=0)
    return [*uniform, fn.Reshuffling(n, 5, rng=0), late, fn.Stratified(np.arange(n) % 3, 8, rng=0)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("width", [3, 100, 300])
@pytest.mark.parametrize("lazy", [False, True])
def test_huge_offsets_change_no_noise(form, width, lazy):
    small, shifted = offset_data(200, width)
    g = form(shifted)
    if lazy:
        g = fn.LinearRisk(g, np.zeros(200), "perceptron", classes=[0, 1]).gradients(np.zeros(width))
    found, z = fn.moments(g, covariance=True, fourth=True), small - small.mean(0)
    assert_close(found.variance, small.var(0).sum(), 1e-13)
    assert_close(found.covariance, z.T @ z / 200, 1e-13)
    assert_close([found.fourth, fn.moments(g, fourth=True).fourth], [((z**2).sum(1) ** 2).mean()] * 2, 1e-13)
    for sampler, covariance in itertools.product(unweighted_samplers(200), [False, True]):
        far, near = (fn.noise(rows, sampler, covariance=covariance, fourth=True) for rows in (g, small))
        assert_close(far.second_moment, near.second_moment)
        assert_close(far.fourth_moment, near.fourth_moment)
        np.testing.assert_allclose(far.mean, near.mean, atol=1e-12)
        if covariance:
            assert_close(far.covariance, near.covariance)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("width", [3, 200])
def test_huge_offsets_under_weighted_schemes(form, width):
    q = offset_data(8, width)[1]
    rows, mean = exact(q), exact(q).sum(0) / 8
    for p in (np.full(8, 1 / 8), np.array([1, 1, 2, 4, 4, 2, 1, 1]) / 16):
        squares = ((rows / exact(8 * p)[:, None] - mean) ** 2).sum(1)
        found = fn.noise(form(q), fn.Importance(p, 1), fourth=True)
        assert_close(found.second_moment, float(exact(p) @ squares))
        assert_close(found.fourth_moment, float(exact(p) @ squares**2))
        found = fn.noise(form(q), fn.Poisson.from_probabilities(p))
        assert_close(found.second_moment, float((1 / exact(p) - 1) @ (rows**2).sum(1) / 64))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("order", ["sorted", "outlier first", "two levels", "one empty"])
def test_the_order_of_the_rows_does_not_matter(form, order):
    values = 10**9 + np.random.default_rng(0).integers(100, size=300_000)
    if order == "sorted":
        values.sort()
    elif order == "outlier first":
        values[0] = 10**15
    else:
        values[: 200 if order == "two levels" else 1] = 0
    levels, counts = np.unique(values, return_counts=True)
    levels, counts = levels.astype(object), counts.astype(object)
    z = levels - Fraction(levels @ counts, len(values))
    found = fn.moments(form(np.column_stack([values, -values]).astype(float)), covariance=True, fourth=True)
    variance, fourth = (float(counts @ z**power / len(values)) for power in (2, 4))
    assert_close([found.variance / 2, -found.covariance[0, 1]], [variance] * 2, 1e-12)
    assert_close(found.fourth, 4 * fourth, 1e-12)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_worked_examples(layout):
    form = LAYOUTS[layout]
    assert (fn.moments(form(G)).mean.tolist(), fn.moments(form(G)).variance) == ([3], 7 / 2)
    assert fn.moments(form(G + (1e7 if "32" in layout else 1e8))).variance == 7 / 2
    constant = fn.moments(form(np.full((1001, 3), 0.1)), covariance=True, fourth=True)
    assert (constant.variance, constant.fourth, constant.noise_scale, constant.covariance.any()) == (0, 0, 0, False)
    samplers = [fn.Poisson(4, 2), fn.WithReplacement(4, 2), fn.WithoutReplacement(4, 2), fn.Importance(G[:, 0], 2)]
    assert_close([fn.noise(form(G), sampler).second_moment for sampler in samplers], [25 / 8, 7 / 4, 7 / 6, 0])
    risk = fn.LinearRisk(form(G), np.full(4, -0.5), "quadratic", sample_weight=[1, 1, 1, 3])
    found = fn.moments(risk.gradients([0]))
    assert_close([found.mean[0], found.variance], [4, 194 / 9], 1e-15)


def test_close_points_keep_their_digits_in_a_difference():
    X, y, w = problem("quadratic", 30, 3)
    risk, v = fn.LinearRisk(X, y, "quadratic"), w + 1e-13
    q = 2 * (exact(X) @ (exact(w) - exact(v)))[:, None] * exact(X)
    assert_exact_moments(fn.moments(risk.gradients(w) - risk.gradients(v), covariance=True, fourth=True), q)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_zero_residual_does_not_hide_bad_data(layout, loss, bad):
    X, y, w = problem(loss, 70, 3)
    X[41, 1] = bad
    # Either sign of infinity lands on the flat side of a loss; and a weight or a coefficient of 0 hides nothing.
    for weights, point in [(None, w), (np.arange(70) != 41, w), (None, 0 * w)]:
        risk = fn.LinearRisk(LAYOUTS[layout](X), y, loss, sample_weight=weights)
        g = risk.gradients(point)
        for call, *arguments in [
            (risk.value, point),
            (risk.gradient, point),
            (risk.gradient, point, [3, 41]),
            (risk.derivatives, point),
            (risk.minimize,),
            (g.norms,),
            (g.toarray,),
            (fn.moments, g),
            (fn.moments, g - g),
            (fn.noise, g, fn.Importance(np.arange(70) != 41, 2)),
            (fn.noise, g, fn.Poisson(70, 70)),
            (fn.noise, g, fn.WithoutReplacement(70, 70)),
        ]:
            with pytest.raises(ValueError, match=r"X has (NaN|an infinite value) in row 41, column 1"):
                call(*arguments)


@pytest.mark.parametrize("form", FORMS)
def test_overflow_is_an_error(form):
    assert fn.moments(form(G * 1e150)).variance == pytest.approx(3.5e300)
    with pytest.raises(ValueError, match="overflows"):
        fn.moments(form(G * 1e160))
    with pytest.raises(ValueError, match="overflows"):
        fn.moments(form(G * 1e80), fourth=True)
    with pytest.raises(ValueError, match="overflows"):
        fn.LinearRisk(form(G), G, "quadratic", l2=1e300).value([1e10])
    with pytest.raises(ValueError, match="overflows"):
        fn.moments(fn.LinearRisk(form(G), G, "quadratic", l2=1e300).gradients([1e10]))


@pytest.mark.parametrize("l2", [0, 1e-200])
def test_gradients_whose_squares_underflow(l2):
    X = np.array([[400.0], [401], [-402]])
    g = fn.LinearRisk(X, [1, 1, 0], "logistic", l2=l2).gradients([1])
    norms = np.abs(X[:, 0]) * np.exp(-np.abs(X[:, 0]))
    np.testing.assert_allclose(g.norms(), norms, rtol=1e-12)
    np.testing.assert_allclose(fn.optimal_weights(g, mix=0), norms / norms.sum(), rtol=1e-12)
    assert "noise_scale" not in repr(fn.moments(g))
    with pytest.raises(ValueError, match="underflow"):
        _ = fn.moments(g).noise_scale
