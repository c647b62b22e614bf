"""`Runs.msd` where there are many minimisers, against pseudo-inverses and a general solver."""

import numpy as np
import pytest
from scipy import optimize, sparse

import fastnoise as fn
from fastnoise.solvers import minimizer_set
from fastnoise.training import descent

from ..support.reference import problem


def one_hot(n=120, levels=4):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.eye(levels)[rng.integers(levels, size=n)], rng.normal(size=n)])
    return X, X @ rng.normal(size=levels + 1) + rng.normal(size=n)


def run(risk, step=0.02, steps=40, **options):
    w0 = 2 * np.random.default_rng(1).normal(size=risk.w_shape)
    sampler = fn.Streaming(2, rng=0) if risk.X is None else fn.WithReplacement(risk.n, 2, rng=0)
    return fn.sgd(risk, w0, sampler, step, steps=steps, runs=2, record_every=20, **{"record_path": True} | options)


def by_pseudo_inverse(risk, path):
    X = risk.X.toarray() if sparse.issparse(risk.X) else risk.X
    X = np.column_stack([X, np.ones(risk.n)]) if risk.intercept else X
    X = X if risk.sample_weight is None else X[risk.sample_weight > 0]
    errors = path - risk.minimize()
    if errors.ndim == 3:
        errors = errors[:, :, None]
    else:
        errors -= errors.mean(2, keepdims=True)
    return np.sum((errors @ np.linalg.pinv(X, 1e-10) @ X) ** 2, axis=(2, 3)).mean(0)


def test_one_hot_columns_and_an_intercept_settle_where_predicted():
    risk, sampler = fn.LinearRisk(*one_hot(), "quadratic", intercept=True), fn.WithReplacement(120, 4, rng=0)
    runs = fn.sgd(risk, [9, 0, 0, 0, 0, 0], sampler, 0.05, steps=1000, runs=400)
    assert abs(runs.msd[-1] - fn.steady_state(risk, sampler, 0.05).msd) < 4 * runs.msd_error[-1] < runs.msd[-1] / 4


@pytest.mark.parametrize("route", ["gram", "iterated", "streamed"])
@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("loss", ["quadratic", "logistic", "poisson", "softmax"])
def test_dependent_columns(loss, layout, route, monkeypatch):
    X, y, _ = problem(loss, 120, 2)
    weights = np.arange(120) % 3
    # One-hot columns, a scaled copy, zeros, and a column that only rows without weight use.
    X = np.column_stack([X, one_hot()[0], 3 * X[:, 0], np.zeros(120), weights == 0])
    risk = fn.LinearRisk(layout(X), y, loss, intercept=True, sample_weight=weights)
    expected = by_pseudo_inverse(risk, run(risk, 1e-5).path)
    monkeypatch.setattr(minimizer_set, "MOST_FREE", 0 if route == "iterated" else 99)
    monkeypatch.setattr(descent, "BLOCK_NUMBERS", 1)
    assert run(risk, 1e-5, record_path=route != "streamed").msd == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("loss", ["quadratic", "huber"])
@pytest.mark.parametrize("width", [50, 3000])
def test_more_columns_than_rows(loss, width):
    X, y, _ = problem(loss, 20, width)
    risk = fn.LinearRisk(X / width**0.5, y, loss)
    runs = run(risk, 0.5, 1000)
    assert runs.msd[:3] == pytest.approx(by_pseudo_inverse(risk, runs.path[:, :3]))
    assert runs.msd[-1] < 1e-3 * runs.msd[0]


def test_a_very_wide_sparse_matrix():
    rng = np.random.default_rng(0)
    X = sparse.csr_array((rng.normal(size=300), rng.choice(300_000, 300, False), np.arange(0, 301, 10)), (30, 300_000))
    runs = run(fn.LinearRisk(X, np.ones(30), "quadratic"))
    # The rows are orthogonal.
    expected = [np.sum((X @ w - 1) ** 2 / X.multiply(X).sum(1)) for w in runs.w]
    assert runs.msd[-1] == pytest.approx(np.mean(expected))


def test_nearly_dependent_columns_have_one_minimiser():
    X, y, _ = problem("quadratic", 50, 2, density=1)
    X[:, 0] += 1e7
    risk = fn.LinearRisk(X, y, "quadratic", intercept=True)
    runs = run(risk, 1e-16)
    assert runs.msd == pytest.approx(np.sum((runs.path - risk.minimize()) ** 2, axis=2).mean(0))


def test_a_penalty_leaves_only_the_common_intercept_free():
    risk = fn.LinearRisk(*problem("softmax", 60, 3)[:2], "softmax", l2=0.1, intercept=True)
    runs = run(risk)
    errors = runs.path - risk.minimize()
    errors[..., -1] -= errors[..., -1].mean(2, keepdims=True)
    assert runs.msd == pytest.approx(np.sum(errors**2, axis=(2, 3)).mean(0))


def test_additive_noise_drifts_along_the_minimisers():
    risk = fn.LinearRisk(*one_hot(), "quadratic", intercept=True)
    runs = run(fn.AdditiveNoise(risk, 30.0))
    assert runs.msd == pytest.approx(by_pseudo_inverse(risk, runs.path))


def nearest_by_duality(risk, point):
    """The minimiser of risk + ε‖w - point‖² tends to the nearest one. Each kink becomes a variable above two lines."""
    X = np.column_stack([risk.X, np.ones(risk.n)]) if risk.intercept else risk.X
    (n, size), width, y = X.shape, risk.X.shape[1], risk.targets.encoded
    zero, unit = np.zeros((n, width)), np.eye(width, size)
    # The variables are w, each row's distance beyond its kink, and each |w|.
    if risk.loss == "huber":
        rows, floors = np.block([[X, np.eye(n), zero], [-X, np.eye(n), zero]]), np.append(y, -y)
    else:
        rows, floors = np.hstack([y[:, None] * X, np.eye(n), zero]), np.full(n, float(risk.loss != "perceptron"))
    rows = np.vstack([rows, np.block([[sign * unit, zero.T, np.eye(width)] for sign in (1, -1)])])
    floors = np.append(floors, np.zeros(2 * width))

    def objective(v):
        w, beyond = v[:size], v[size : size + n]
        inside = np.minimum(beyond, 1)
        losses, slopes = {
            "huber": (inside * (2 * beyond - inside), 2 * inside),
            "squared_hinge": (beyond**2, 2 * beyond),
        }.get(risk.loss, (beyond, np.ones(n)))
        value = losses.mean() + risk.l1 * v[size + n :].sum() + risk.l2 * np.sum(w[:width] ** 2)
        slope = np.concatenate([2 * risk.l2 * unit.T @ w[:width], slopes / n, np.full(width, risk.l1)])
        slope[:size] += 2e-5 * (w - point)
        return 1e3 * (value + 1e-5 * np.sum((w - point) ** 2)), 1e3 * slope

    found = optimize.minimize(
        objective,
        np.append(point, np.full(n + width, 50.0)),
        jac=True,
        method="SLSQP",
        bounds=[(None, None)] * size + [(0, None)] * (n + width),
        constraints=optimize.LinearConstraint(rows, floors),
        options={"ftol": 1e-15, "maxiter": 2000},
    )
    return found.x[:size]


def straight_pieces(kind, loss, **options):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12, 2))
    y = np.arange(12) % 2 * 2.0 - 1
    if kind == "separable":
        X[:, 0] = y * (1 + np.abs(X[:, 0]))
    elif kind == "rare":
        X = np.column_stack([X, np.isin(np.arange(12), [1, 3])])
    elif kind == "copies":
        X = np.column_stack([X + y[:, None] / 2, X[:, 0] + y / 2])
    elif kind == "far apart":
        X, y = (
            np.column_stack([X[:, 0], np.arange(12) < 2]),
            y * np.where(np.arange(12) < 2, 1.5, 0.3) - 4 * (np.arange(12) == 0),
        )
    return fn.LinearRisk(X, y, loss, **options)


@pytest.mark.parametrize(
    ("kind", "loss", "options", "is_unique"),
    [
        *[("separable", loss, {"intercept": True}, False) for loss in ("hinge", "perceptron", "squared_hinge")],
        *[("rare", loss, {}, False) for loss in ("hinge", "perceptron", "squared_hinge")],
        *[("mixed", loss, {}, True) for loss in ("hinge", "perceptron", "squared_hinge", "huber")],
        *[("copies", loss, {"l1": 0.05}, False) for loss in ("hinge", "squared_hinge", "huber")],
        ("mixed", "hinge", {"l2": 3.0, "intercept": True}, False),
        ("mixed", "perceptron", {"l2": 1.0, "intercept": True}, True),
        ("separable", "hinge", {"l2": 0.1, "intercept": True}, True),
        ("separable", "hinge", {"l1": 0.1}, True),
        ("far apart", "huber", {}, False),
    ],
)
def test_minimisers_that_are_a_polyhedron(kind, loss, options, is_unique):
    risk = straight_pieces(kind, loss, **options)
    same = []
    for w0 in 3 * np.random.default_rng(2).normal(size=(4, *risk.w_shape)):
        found = fn.sgd(risk, w0, fn.WithReplacement(12, 1), 1.0, steps=0).msd[0]
        assert found == pytest.approx(np.sum((w0 - nearest_by_duality(risk, w0)) ** 2), rel=5e-3, abs=1e-5)
        same.append(found == pytest.approx(np.sum((w0 - risk.minimize()) ** 2)))
    assert all(same) == is_unique


def test_balanced_classes_leave_the_hinge_a_range_of_intercepts():
    risk = straight_pieces("mixed", "hinge", l1=3.0, intercept=True)
    # The weights are 0, and every intercept from -1 to 1 gives the risk 1.
    for w0, expected in (([0, 0, 0.9], 0), ([1, 2, -0.9], 5), ([0, 1, -4], 10)):
        assert fn.sgd(risk, w0, fn.WithReplacement(12, 1), 1.0, steps=0).msd[0] == pytest.approx(expected)


def test_two_softmax_classes_share_a_weight_under_l1():
    X, y, _ = problem("logistic", 60, 2, density=1)
    risk = fn.LinearRisk(X, y, "softmax", l1=1e-3)
    gap = np.diff(risk.minimize(), axis=0)[0]
    # Any split of the gap between opposite signs has the same loss and penalty, and no other has.
    for share, expected in ((0.1, 0), (1, 0), (1.5, gap @ gap / 2)):
        runs = fn.sgd(risk, np.array([(share - 1) * gap, share * gap]), fn.WithReplacement(60, 1), 1.0, steps=0)
        assert runs.msd[0] == pytest.approx(expected, rel=1e-6, abs=1e-12)


def test_copied_columns_of_a_wide_lasso(monkeypatch):
    X, y, _ = problem("quadratic", 30, 40)
    risk = fn.LinearRisk(np.hstack([X, X]), y, "quadratic", l1=0.5, intercept=True)
    best = risk.minimize()
    monkeypatch.setattr(minimizer_set, "MOST_FREE", 60)
    total = best[:40] + best[40:80]
    for w0 in ([*total, *0 * total, best[-1]], [*0 * total, *total, best[-1]]):
        assert fn.sgd(risk, w0, fn.WithReplacement(30, 1), 1.0, steps=0).msd[0] < 1e-12 < total @ total


@pytest.mark.parametrize("record_path", [True, False])
def test_a_refused_distance_costs_neither_the_runs_nor_their_excess_risk(record_path, monkeypatch):
    monkeypatch.setattr(minimizer_set, "MOST_BOUNDED", 1)
    monkeypatch.setattr(descent, "BLOCK_NUMBERS", 1)
    runs = run(straight_pieces("separable", "hinge"), record_path=record_path)
    assert runs.excess_risk.shape == (3,) and np.isfinite(runs.w).all()
    with pytest.raises(ValueError, match="add to l2, or read excess_risk"):
        _ = runs.msd


def test_runs_that_overflow_are_infinitely_far():
    assert run(straight_pieces("rare", "squared_hinge"), 1e3, 2000).msd[-1] == np.inf


def distance(risk, w0):
    return fn.sgd(risk, w0, fn.WithReplacement(risk.n, 1), 1.0, steps=0).msd[0]


@pytest.mark.parametrize(("q", "low", "high"), [(0.25, 2, 3), (0.75, 6, 7), (0.3, 3, 3)])
def test_a_quantile_between_two_targets_is_an_interval(q, low, high):
    offset = np.cos(np.arange(8))
    risk = fn.LinearRisk(np.ones((8, 1)), np.arange(1, 9) + offset, fn.Quantile(q), offset=offset)
    for w0 in (-1, 2.5, 6.2, 11):
        assert distance(risk, [w0]) == pytest.approx((w0 - np.clip(w0, low, high)) ** 2, abs=1e-7)


def test_a_users_loss_has_its_flat_directions_or_is_refused():
    X, y = one_hot()
    squares = fn.Loss(lambda m, y: (m - y) ** 2, lambda m, y: 2 * (m - y))
    own, built_in = (fn.LinearRisk(X, y, loss, intercept=True) for loss in (squares, "quadratic"))
    assert distance(own, np.arange(6)) == pytest.approx(distance(built_in, np.arange(6)))
    huber = fn.Huber(0.5)
    with pytest.raises(ValueError, match="define its knots"):
        distance(fn.LinearRisk(X[:, :4], 9 * y, fn.Loss(huber.value, huber.derivative)), np.zeros(4))
