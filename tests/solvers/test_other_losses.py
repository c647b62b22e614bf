"""`minimize` with offsets, with the losses that have a parameter and with users' losses, against peers."""

import tracemalloc

import numpy as np
import pytest
from scipy import optimize, sparse, special
from sklearn.datasets import load_svmlight_file
from sklearn.linear_model import QuantileRegressor, TweedieRegressor

import fastnoise as fn
from fastnoise.solvers import design, dual, newton_steps

from ..support.reference import data_file

PENALTIES = [{}, {"l2": 0.01}, {"l1": 0.02}, {"l1": 0.02, "l2": 0.01}]
N = 90


def rows(seed=0, n=N, m=5):
    """X, margins that depend on it, and the options of a risk."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, m))
    options = {"intercept": True, "sample_weight": np.arange(n) % 4, "offset": rng.normal(size=n)}
    return X, X[:, 0] - X[:, 1] / 2 + rng.normal(size=n), options


def assert_stationary(risk, w, tolerance=1e-8):
    """By NumPy and the loss's own derivative: some choice of subgradients averages to 0."""
    X = risk.X.toarray() if sparse.issparse(risk.X) else risk.X
    penalised, y = np.arange(len(w)) < X.shape[1], risk.targets.encoded
    X = np.column_stack([X, np.ones(len(X))]) if risk.intercept else X
    margins = X @ w + (0 if risk.offset is None else risk.offset)
    X = X.T * (1 if risk.sample_weight is None else risk.sample_weight) / len(X)
    reach = 1e-8 * np.abs([margins, y]).max() * bool(risk.loss_function.jump)
    low, high = (risk.loss_function.derivative(margins + side * reach, y) for side in (-1, 1))
    zeros = risk.l1 * np.eye(len(w))[:, penalised & (w == 0)]
    gradient = X @ low + penalised * (2 * risk.l2 * w + risk.l1 * np.sign(w)) - zeros.sum(1)
    choices, sizes = np.hstack([(X * (high - low))[:, high > low], 2 * zeros]), np.abs(X).sum(1) + risk.l1 + ~X.any(1)
    if choices.size:
        gradient = sizes * optimize.lsq_linear(choices / sizes[:, None], -gradient / sizes, (0, 1), "bvls", 1e-15).fun
    assert np.abs(gradient / sizes).max() < tolerance


def focal(margin, y):
    return special.expit(-y * margin) ** 2 * np.logaddexp(0, -y * margin)


def focal_slope(margin, y):
    miss = special.expit(-y * margin)
    return -y * miss**2 * (2 * (1 - miss) * np.logaddexp(0, -y * margin) + miss)


def cauchy(shift=0.0, curved=True):
    return fn.Loss(
        lambda m, y: np.log1p((m - y) ** 2) + shift,
        lambda m, y: 2 * (m - y) / (1 + (m - y) ** 2),
        (lambda m, y: 2 * (1 - (m - y) ** 2) / (1 + (m - y) ** 2) ** 2) if curved else None,
    )


class Absolute(fn.Loss):
    jump = 2.0

    def value(self, margin, y):
        return np.abs(margin - y)

    def derivative(self, margin, y):
        return np.sign(margin - y)

    def knots(self, y):
        return y[None]


CASES = {
    "quantile": (fn.Quantile(0.8), lambda t: t),
    "rare quantile": (fn.Quantile(0.02), np.round),
    "absolute": (Absolute(), lambda t: t),
    "hinge": ("hinge", np.sign),
    "perceptron": ("perceptron", np.sign),
    "huber": (fn.Huber(0.1), lambda t: t),
    "tweedie": (fn.Tweedie(1.4), lambda t: np.floor(np.exp(t))),
    "gamma": (fn.Tweedie(2), np.exp),
    "poisson": ("poisson", lambda t: np.floor(np.exp(t))),
    "quadratic": ("quadratic", lambda t: t),
    "logistic": ("logistic", np.sign),
    "focal": (fn.Loss(focal, focal_slope), np.sign),
    "cauchy": (cauchy(), lambda t: t),
    "negative cauchy": (cauchy(-50.0, curved=False), lambda t: t),
    "zero at zero": (fn.Loss(lambda m, y: m * (m - 2 * y), lambda m, y: 2 * (m - y)), lambda t: t),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("penalty", PENALTIES, ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_every_loss_with_every_option(name, penalty, seed):
    (loss, to_targets), (X, t, options) = CASES[name], rows(seed)
    X *= 10.0 ** (seed * np.arange(-1, 4) / 2)
    options["intercept"] = seed != 1
    risk = fn.LinearRisk(sparse.csr_array(X) if seed == 1 else X, to_targets(t), loss, **options, **penalty)
    assert_stationary(risk, risk.minimize())


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("penalty", PENALTIES[1:], ids=str)
def test_every_loss_without_a_hessian(name, penalty, monkeypatch):
    monkeypatch.setattr(newton_steps, "DIRECT_SIZE", 0)
    (loss, to_targets), (X, t, options) = CASES[name], rows(n=30, m=40)
    risk = fn.LinearRisk(X, to_targets(t), loss, **options, **penalty)
    assert_stationary(risk, risk.minimize())


@pytest.mark.parametrize("l1", [0, 0.05])
@pytest.mark.parametrize("direct", [False, True])
def test_quantile_regression_has_the_weights_and_zeros_of_scikit_learn(l1, direct, monkeypatch):
    monkeypatch.setattr(newton_steps, "DIRECT_SIZE", 1000 * direct)
    X, y, options = rows(n=200)
    fitted = QuantileRegressor(quantile=0.3, alpha=l1).fit(X, y - options["offset"], options["sample_weight"])
    w = fn.LinearRisk(X, y, fn.Quantile(0.3), l1=l1, **options).minimize()
    np.testing.assert_allclose(w, [*fitted.coef_, fitted.intercept_], atol=1e-8)
    assert np.array_equal(w[:-1] == 0, fitted.coef_ == 0) and (w == 0).any() == bool(l1)


@pytest.mark.parametrize(("scale", "shift"), [(1e-30, 0), (1e30, 0), (1, 1e9)])
@pytest.mark.parametrize("l1", [0, 0.05])
def test_a_quantile_follows_the_units_of_its_targets(scale, shift, l1):
    X, y, _ = rows()
    w, moved = (
        fn.LinearRisk(X, t, fn.Quantile(0.35), l1=l1, intercept=True).minimize() for t in (y, y * scale + shift)
    )
    np.testing.assert_allclose((moved - shift * np.eye(6)[5]) / scale, w, atol=1e-5 if shift else 1e-8)


def test_the_dual_of_the_quantile_loss_agrees_with_the_primal(monkeypatch):
    X, y, options = rows()
    risk = fn.LinearRisk(X, y, fn.Quantile(0.3), l2=0.1, **options)
    monkeypatch.setattr(dual, "FEW_ROUNDS", 0)
    primal = risk.minimize()
    monkeypatch.setattr(dual, "FEW_ROUNDS", 1000)
    monkeypatch.delattr(dual, "augmented_lagrangian")
    np.testing.assert_allclose(risk.minimize(), primal, atol=1e-8)


@pytest.mark.parametrize("power", [1, 1.5, 2])
def test_tweedie_regression_matches_scikit_learn(power):
    X, t, options = rows()
    y, weights, offset = np.exp(t), options["sample_weight"], options["offset"]
    # Under the log link, an offset is a factor of the target and of the weight.
    tilted = weights * np.exp((2 - power) * offset)
    alpha = 0.02 * weights.sum() / tilted.sum()
    peer = TweedieRegressor(power=power, alpha=alpha, link="log", solver="newton-cholesky", tol=1e-12)
    peer.fit(X, y / np.exp(offset), tilted)
    w = fn.LinearRisk(X, y, fn.Tweedie(power), l2=0.01, **options).minimize()
    np.testing.assert_allclose(w, [*peer.coef_, peer.intercept_], atol=1e-9)


def test_a_loss_that_is_not_convex_matches_a_general_solver():
    X, t, _ = rows()
    peer = optimize.minimize(lambda w: focal(X @ w, np.sign(t)).mean(), np.zeros(5), tol=1e-10).x
    np.testing.assert_allclose(fn.LinearRisk(X, np.sign(t), CASES["focal"][0]).minimize(), peer, atol=1e-5)


def hopeless():
    X, t, _ = rows()
    rare = np.column_stack([X, X[:, 0] + (t > 2)])
    for loss in (CASES["focal"][0], fn.Loss(lambda m, y: np.exp(-y * m), lambda m, y: -y * np.exp(-y * m))):
        yield X, np.sign(X[:, 0]), loss, {}, "no minimiser"
        yield rare, np.sign(t), loss, {}, "no minimiser"
        yield X, np.ones(N), loss, {"l2": 1.0, "intercept": True}, "no minimiser"
    yield rare, (t <= 2) * np.exp(t), fn.Tweedie(1.5), {"offset": t}, "has no minimiser"
    yield X, t, fn.Loss(lambda m, y: -y * m, lambda m, y: -y + 0 * m), {}, "bounded below"
    yield X, t, fn.Loss(lambda m, y: np.abs(m - y), lambda m, y: np.sign(m - y)), {}, "must be smooth"
    yield np.ones((2, 1)), [-5, 5], cauchy(), {}, "saddle"
    yield (
        X,
        100 + t,
        fn.Loss(lambda m, y: -np.exp(-((m - y) ** 2)), lambda m, y: 2 * (m - y) / np.exp((m - y) ** 2)),
        {},
        "plateau",
    )


@pytest.mark.parametrize(("X", "y", "loss", "options", "message"), list(hopeless()))
def test_what_cannot_be_solved_is_refused(X, y, loss, options, message):
    with pytest.raises(fn.ConvergenceError, match=message):
        fn.LinearRisk(X, y, loss, **options).minimize(max_iter=200)


def test_a_saddle_is_refused_without_a_hessian(monkeypatch):
    monkeypatch.setattr(newton_steps, "DIRECT_SIZE", 0)
    X, y = np.tile(np.eye(30), (2, 1)), np.repeat([1.0, -1.0], 30) * np.tile(np.append(5, np.full(29, 0.1)), 2)
    with pytest.raises(fn.ConvergenceError, match="saddle"):
        fn.LinearRisk(X, y, cauchy()).minimize()


def test_separation_is_found_without_a_copy_of_the_matrix(monkeypatch):
    monkeypatch.setattr(design, "HELD_NUMBERS", 1 << 14)
    X = np.random.default_rng(0).standard_normal((20_000, 100), np.float32)
    partly = np.where(X[:, 0] > X[:, 1] + 3, 1, np.sign(X[:, 3]) * (-1) ** np.arange(len(X)))
    hidden = X.copy()
    hidden[:, 2] = X[:, 1] + (X[:, 0] > X[:, 1] + 3)
    for risk in (fn.LinearRisk(X, X[:, 0] > X[:, 1], "logistic"), fn.LinearRisk(hidden, partly, "logistic")):
        tracemalloc.start()
        try:
            with pytest.raises(fn.ConvergenceError, match="has no minimiser"):
                risk.minimize()
            assert tracemalloc.get_traced_memory()[1] < X.nbytes / 2
        finally:
            tracemalloc.stop()


def test_the_hinge_with_l1_on_wide_text_reaches_the_value_of_its_dual():
    rng = np.random.default_rng(0)
    words = np.arange(12_000) // 40, (6000 * rng.random(12_000) ** 3).astype(int)
    X = sparse.csr_array((np.ones(12_000), words))
    y = np.where(X @ rng.normal(size=X.shape[1]) + rng.normal(size=300) > 0, 1.0, -1.0)
    signed = (X.T * y).tocsr()
    program = optimize.linprog(
        -np.ones(300), sparse.vstack([signed, -signed]), np.full(2 * X.shape[1], 3e-3), [y], [0], (0, 1 / 300)
    )
    risk = fn.LinearRisk(X, y, "hinge", l1=3e-3, intercept=True)
    w = risk.minimize()
    assert risk.value(w) == pytest.approx(-program.fun, rel=1e-9)
    assert np.count_nonzero(w) <= 300


def test_the_hinge_with_l1_on_news20():
    X, y = load_svmlight_file(data_file("news20-multiclass.gz"))
    risk = fn.LinearRisk(X, y > 10, "hinge", l1=1e-3, intercept=True)
    assert risk.value(risk.minimize()) == pytest.approx(0.164813580522, abs=1e-11)


def test_a_ridge_on_news20_takes_one_long_run_of_conjugate_gradients(monkeypatch):
    X, y = load_svmlight_file(data_file("news20-multiclass.gz"))
    accuracies, iterated = [], newton_steps.iterated
    monkeypatch.setattr(newton_steps, "iterated", lambda *given: accuracies.append(given[2]) or iterated(*given))
    risk = fn.LinearRisk(X, 1.0 * (y > 10), "quadratic", l2=1e-4, intercept=True)
    assert np.abs(risk.gradient(risk.minimize())).max() < 1e-12
    assert sum(accuracy < 0.1 for accuracy in accuracies) == 1
