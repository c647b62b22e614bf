"""A risk written outside the package, against explicit NumPy."""

import copy
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from scipy import sparse

import fastnoise as fn

from ..support.reference import assert_close

RNG = np.random.default_rng(0)
X, Y, W = RNG.normal(size=(12, 3)), RNG.normal(size=12), RNG.normal(size=(2, 3)) / 2


def explicit(w):
    hidden = np.tanh(X @ w.T)
    return np.array(
        [np.outer(2 * (h.sum() - y) * (1 - h * h), x).ravel() for x, y, h in zip(X, Y, hidden, strict=True)]
    )


class TwoUnits(fn.Risk):
    """The squared error of tanh(w[0]·x) + tanh(w[1]·x). Its methods fail on a flattened w."""

    def __init__(self, form=np.asarray):
        self.n, self.w_shape, self.form = 12, (2, 3), form

    def value(self, w):
        return np.mean((np.tanh(X @ w.T).sum(1) - Y) ** 2)

    def gradients(self, w):
        return self.form(explicit(w))


FORMS = {
    "array": np.asarray,
    "lists": np.ndarray.tolist,
    "sparse": sparse.csr_array,
    "lazy": lambda q: fn.Gradients.from_derivatives(q / 2, np.full(12, 2)),
}


@pytest.fixture(params=FORMS)
def risk(request):
    return TwoUnits(FORMS[request.param])


def test_the_default_gradient(risk):
    q, rows, factors, out = explicit(W), [3, 0, 3], np.array([0.5, -1, 2]), np.empty(6)
    assert_close(risk.gradient(W), q.mean(0).reshape(2, 3))
    assert_close(risk.gradient(W, rows), q[rows].mean(0).reshape(2, 3))
    assert_close(risk.gradient(W, correction=Y).ravel(), Y @ q)
    assert risk.gradient(W.ravel(), rows, correction=factors, out=out) is out
    assert_close(out, factors @ q[rows])
    assert not risk.gradient(W, []).any() and risk.gradient(W).flags.writeable


def test_moments_and_noise(risk):
    variances = [explicit(w).var(0).sum() for w in (W, -W)]
    assert_close([found.variance for found in fn.moments_along(risk, [W.ravel(), -W.ravel()])], variances)
    sampler = fn.WithReplacement(12, 2, rng=0)
    assert_close(fn.noise(risk.gradients(W), sampler).second_moment, variances[0] / 2)
    assert fn.verify(risk.gradients(W), sampler).passed
    noises = explicit(W)[copy.copy(sampler).draw(20)].mean(1) - explicit(W).mean(0)
    assert_close(fn.simulate(risk.gradients(W), sampler, batches=20).mean, noises.mean(0))


def test_noise_sweep(risk):
    assert_close(fn.noise_sweep(risk, W, batch_sizes=3)["exact"], explicit(W).var(0).sum() / 3 * np.array([1, 9 / 11]))


def test_a_measured_noise_sweep(risk):
    q = explicit(W)
    table = fn.noise_sweep(
        risk, W, batch_sizes=3, schemes=["with-replacement", "importance"], mix=0, batches=2000, rng=0
    )
    least = np.linalg.norm(q, axis=1).mean() ** 2 - q.mean(0) @ q.mean(0)
    assert_close(table["exact"], [q.var(0).sum() / 3, least / 3])
    assert (abs(table["measured"] - table["exact"]) < 5 * table["error"]).all()


@pytest.mark.parametrize("shape", [(2, 3), (6,)])
def test_sgd(risk, shape):
    sampler, w = fn.Importance(np.arange(1, 13), 3, rng=0), W
    found = fn.sgd(risk, W.reshape(shape), sampler, 0.05, steps=10)
    for rows in sampler.draw(10):
        w = w - 0.05 * (sampler.correction(rows) @ explicit(w)[rows]).reshape(2, 3)
    assert_close(found.w[0], w.reshape(shape))
    with pytest.raises(TypeError, match="minimize method, which TwoUnits does not define"):
        _ = found.msd


def test_additive_noise(risk):
    noisy, mean = fn.AdditiveNoise(risk, 0.5), explicit(W).mean(0)
    found = fn.moments(noisy.gradients(W.ravel()))
    assert_close(found.mean, mean)
    assert found.variance == 6 * 0.25 and noisy.value(W.ravel()) == risk.value(W)
    assert fn.verify(noisy.gradients(W), fn.Streaming(2, rng=0)).passed
    quiet = fn.sgd(fn.AdditiveNoise(risk, 0.0), W, fn.Streaming(2), 0.1, steps=1)
    assert_close(quiet.w[0], W - 0.1 * mean.reshape(2, 3))
    with pytest.raises(TypeError, match="additive noise already"):
        fn.AdditiveNoise(noisy, 1.0)


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_run_whose_gradients_overflow_has_diverged():
    class Steep(TwoUnits):
        def gradients(self, w):
            return np.tile(w.ravel() ** 3, (12, 1))

    assert fn.sgd(Steep(), W + 5, fn.WithReplacement(12, 2), 1.0, steps=20).diverged.all()


def test_a_dataclass_with_its_own_gradient_and_minimiser():
    @dataclass
    class Centre(fn.Risk):
        n: int
        w_shape: tuple
        l2: float

        def value(self, w):
            return np.mean(np.sum((w - X) ** 2, 1)) / 2

        def gradients(self, w):
            return w - X

        def gradient(self, w, indices=None, *, correction=None, out=None):
            return np.zeros(3)

        def minimize(self, **options):
            return X.mean(0)

    runs = fn.sgd(Centre(12, (3,), 0.0), np.ones(3), fn.WithReplacement(12, 2), 0.1, steps=3)
    assert_close(runs.msd[-1], np.sum((1 - X.mean(0)) ** 2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n": None}, "TwoUnits.n must be an integer"),
        ({"w_shape": 6}, "TwoUnits.w_shape must be a tuple"),
        ({"form": np.transpose}, r"TwoUnits.gradients\(w\) must have shape \(12, 6\)"),
        ({"form": lambda q: None}, r"TwoUnits.gradients\(w\) must be an array"),
        ({"form": lambda q: np.where(q == q[4, 1], np.nan, q)}, "NaN in row 4, column 1"),
    ],
)
def test_a_fault_in_a_risk_is_named(change, message):
    risk = TwoUnits()
    risk.model, risk.loss_function = "a network", abs
    vars(risk).update(change)
    for call in (
        lambda: fn.moments_along(risk, [W]),
        lambda: fn.sgd(risk, W, fn.WithoutReplacement(12, 12), 1e-9, steps=1),
        lambda: fn.AdditiveNoise(risk, 1.0).gradients(W),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"w": np.ones(5)}, "w must have shape"),
        ({"indices": [12]}, "out of range"),
        ({"indices": [1], "correction": [1, 2]}, "correction must have shape"),
        ({"out": np.zeros((2, 3), np.float32)}, "float64"),
        ({"out": np.zeros((3, 2))}, "out must have shape"),
    ],
)
def test_the_default_gradient_checks_its_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TwoUnits().gradient(**{"w": W} | options)


@pytest.mark.parametrize("kind", [fn.LinearRisk, fn.GaussianRegression, fn.GaussianClassification, fn.AdditiveNoise])
@pytest.mark.parametrize("method", ["value", "gradient", "gradients", "derivatives", "l2", "offset"])
def test_an_override_of_a_built_in_risk_is_refused(kind, method):
    override = {method: lambda self, w: 0.0}
    for bases, members in [((kind,), override), ((type("Mixin", (), override), kind), {})]:
        with pytest.raises(TypeError, match=rf"cannot override {method}.*Loss.*Risk"):
            type("Mine", bases, members)


def test_a_method_cannot_be_replaced_on_one_risk_either():
    with pytest.raises(TypeError, match="cannot override gradient"):
        fn.LinearRisk(X, Y, "quadratic").gradient = lambda w: w


def test_a_risk_may_change_the_point_that_it_gets():
    class Careless(TwoUnits):
        def gradients(self, w):
            found, w[:] = explicit(w), 7
            return found

    runs = [fn.sgd(risk, W, fn.WithReplacement(12, 2, rng=0), 0.1, steps=3).w for risk in (Careless(), TwoUnits())]
    assert_close(*runs)


def test_a_built_in_risk_may_gain_other_methods():
    class Anchored(fn.LinearRisk):
        def minimize(self, **options):
            return np.ones(3)

    assert fn.sgd(Anchored(X, Y, "quadratic"), np.zeros(3), fn.WithReplacement(12, 2), 0.1, steps=1).msd[0] == 3


class Named(fn.LinearRisk):
    def __init__(self, X, y, title):
        super().__init__(X, y, "logistic")
        self.title = title


def test_a_pickle_keeps_the_attributes_of_a_subclass():
    risk = Named([[1.0], [2.0]], [0, 1], "two rows")
    risk.y, risk.value([1])
    loaded = pickle.loads(pickle.dumps(risk))
    assert (type(loaded), loaded.value([1])) == (Named, risk.value([1]))
    assert loaded.__getstate__()["attributes"] == {"title": "two rows"}
