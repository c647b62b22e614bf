"""SGD against a NumPy loop over the sampler's own batches."""

import numpy as np
import pytest
from scipy import sparse

import fastnoise as fn

from ..support.reference import LAYOUTS, LOSSES, assert_close, explicit_gradients, problem

N = 400
SAMPLERS = {
    "one-row": lambda: fn.WithReplacement(N, 1, rng=1),
    "few": lambda: fn.WithoutReplacement(N, 3, rng=1),
    "whole-tile": lambda: fn.WithoutReplacement(N, 64, rng=1),
    "across-tiles": lambda: fn.WithReplacement(N, 333, rng=1),
    "importance": lambda: fn.Importance(np.linspace(1, 3, N), 2, rng=1),
    "reshuffling": lambda: fn.Reshuffling(N, 57, rng=1),
    "often-empty": lambda: fn.Poisson(N, 1, rng=1),
    "thinned": lambda: fn.Poisson.from_probabilities(np.linspace(0.01, 0.1, N), rng=1),
    "stratified": lambda: fn.Stratified(np.arange(N) % 3, 5, rng=1),
}


def numpy_path(X, y, w, loss, options, sampler, sizes):
    path = [w]
    for t, size in enumerate(sizes):
        rows = sampler.batch(sampler.position + t)
        estimate = sampler.correction(rows) @ explicit_gradients(X, y, path[-1], loss, **options)[rows]
        path.append(path[-1] - size * estimate.reshape(w.shape))
    return np.array(path)


@pytest.mark.parametrize("layout", ["c", "fortran32", "csr"])
@pytest.mark.parametrize("scheme", SAMPLERS)
@pytest.mark.parametrize(("loss", "l1"), [("logistic", 0), ("softmax", 0), ("quadratic", 0.01)])
def test_run_zero_follows_the_sampler(loss, l1, scheme, layout):
    X, y, w = problem(loss, N, 11, intercept=True)
    options = {"l2": 3.0, "l1": l1, "intercept": True, "sample_weight": 1 + np.arange(N) % 3}
    risk, sampler, schedule = (
        fn.LinearRisk(LAYOUTS[layout](X), y, loss, **options),
        SAMPLERS[scheme](),
        fn.EpochDoubling(0.05, 20),
    )
    sampler.seek(3)
    expected = numpy_path(X, y, w, loss, options, sampler, [0.05] * 20 + [0.025] * 40 + [0.0125] * 5)
    for runs in (1, 17):
        found = fn.sgd(risk, w, sampler, schedule, steps=65, runs=runs, record_every=7, record_path=True)
        assert found.steps.tolist() == [*range(0, 65, 7), 65]
        assert_close(found.path[0], expected[found.steps])
        assert_close(found.w[0], expected[-1])
        assert_close(found.averages[0], np.array([expected[:20].mean(0), expected[20:60].mean(0)]))
        assert not found.diverged.any()
    assert sampler.position == 3
    assert len(np.unique(found.w.reshape(17, -1), axis=0)) == 17


@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss_with_a_decaying_step(loss):
    X, y, w = problem(loss, N, 37)
    sampler = fn.WithReplacement(N, 1, rng=0)
    found = fn.sgd(fn.LinearRisk(X, y, loss), w, sampler, fn.Decaying(0.01, offset=10, power=0.5), steps=50)
    assert_close(found.w[0], numpy_path(X, y, w, loss, {}, sampler, 0.01 / np.sqrt(1 + np.arange(50) / 10))[-1])


def test_a_step_that_cancels_the_weights_exactly():
    X, y, w = problem("logistic", N, 5)
    sampler = fn.WithReplacement(N, 1, rng=0)
    found = fn.sgd(fn.LinearRisk(sparse.csr_array(X), y, "logistic", l2=1), w, sampler, 0.5, steps=9)
    assert_close(found.w[0], numpy_path(X, y, w, "logistic", {"l2": 1}, sampler, [0.5] * 9)[-1])


@pytest.mark.parametrize("scheme", ["one-row", "often-empty", "whole-tile"])
def test_long_runs_do_not_depend_on_threads_or_on_records(scheme):
    X, y, w = problem("logistic", N, 5)
    risk, results = fn.LinearRisk(X, y, "logistic", l2=0.01), []
    for count, every in ((1, None), (3, None), (2, 999)):
        with fn.threads(count):
            results.append(fn.sgd(risk, w, SAMPLERS[scheme](), 0.05, steps=5000, runs=20, record_every=every).w)
    np.testing.assert_array_equal(results[0], results[1])
    assert_close(results[2], results[0])


def test_curves_match_the_path_and_settle_at_the_worked_value():
    risk = fn.LinearRisk([[1, 0], [0, 1], [1, 1], [1, -1]], [1, 2, 0, -1], "quadratic", l2=0.5)
    arguments = (risk, [0, 0], fn.WithReplacement(4, 1, rng=0), 0.1)
    found = fn.sgd(*arguments, steps=100, runs=4000, record_every=50)
    path = fn.sgd(*arguments, steps=100, runs=4000, record_every=50, record_path=True).path
    distances = ((path - [0, 0.6]) ** 2).sum(2)
    assert_close(found.msd, distances.mean(0), 1e-8)
    assert_close(found.excess_risk, 1.25 * distances.mean(0), 1e-8)
    assert_close(found.msd_error, distances.std(0, ddof=1) / 4000**0.5, 1e-8)
    assert abs(found.msd[-1] - 91 / 1025) < 4 * found.msd_error[-1]
    assert_close(fn.sgd(*arguments, steps=100, runs=4000).msd, found.msd[[0, -1]])


@pytest.mark.parametrize("steps", [40, 5000])
def test_divergence_is_flagged_and_never_nan(steps):
    X, y, w = problem("quadratic", N, 5)
    risk = fn.LinearRisk(X, y, "quadratic")
    found = fn.sgd(risk, w, fn.WithReplacement(N, 1, rng=0), 3, steps=steps, runs=3, record_path=True)
    assert found.diverged.all()
    assert not any(np.isnan(a).any() for a in (found.w, found.path, found.msd, found.msd_error, found.excess_risk))


def test_weights_that_overflow_under_a_bounded_slope_have_diverged():
    X, y, w = problem("hinge", N, 5)
    assert fn.sgd(fn.LinearRisk(X, y, "hinge"), w, fn.WithReplacement(N, 5, rng=0), 1e308, steps=3).diverged.all()


def test_bad_data_is_not_mistaken_for_divergence():
    X, y, w = problem("hinge", N, 5)
    X[17, 2] = np.nan
    with pytest.raises(ValueError, match="NaN in row 17, column 2"):
        fn.sgd(fn.LinearRisk(X, y, "hinge"), w, fn.Reshuffling(N, 1, rng=0), 0.1, steps=N)


def test_no_minimiser_is_needed_until_a_curve_is_read():
    found = fn.sgd(fn.LinearRisk([[1.0], [-1]], [1, 0], "logistic"), [0], fn.WithReplacement(2, 1), 1, steps=1)
    assert found.w.tolist() == [[0.5]]
    with pytest.raises(ValueError, match="minimiser"):
        _ = found.msd


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": -1}, "step must be finite and positive"),
        ({"step": lambda t: -1.0 * t - 1}, "at least 0"),
        ({"w0": [0]}, r"w0 must have shape \(2,\)"),
        ({"runs": 0}, "runs must be at least 1"),
        ({"runs": 10**15}, "GiB"),
        ({"steps": 10**15, "record_path": True}, "GiB"),
        ({"sampler": fn.WithReplacement(3, 1)}, "from 3 rows"),
    ],
)
def test_bad_arguments(changes, message):
    risk = fn.LinearRisk(np.eye(2), [1, 2], "quadratic")
    arguments = {"w0": [0, 0], "sampler": fn.WithReplacement(2, 1), "step": 0.1, "steps": 5} | changes
    with pytest.raises(ValueError, match=message):
        fn.sgd(risk, **arguments)


def test_epoch_doubling_meets_its_prediction():
    risk = fn.LinearRisk([[1, 0], [0, 1], [1, 1], [1, -1]], [1, 2, 0, -1], "quadratic", l2=0.5)
    # nu = delta_risk = 5/2, delta_ms = 3 and V* = 91/25, so E‖estimate‖² <= (25/4 + 18) d² + 182/25.
    schedule, known = fn.EpochDoubling(0.1, 16), {"nu": 2.5, "a0": 182 / 25, "distance2": 9.0}
    epochs = schedule.epochs_for(0.05, **known)
    found = fn.sgd(
        risk, [3, 0.6], fn.WithReplacement(4, 1, rng=0), schedule, steps=schedule.steps_for(epochs), runs=200
    )
    errors = ((found.averages - [0, 0.6]) ** 2).sum(2).mean(0)
    assert epochs == 6
    assert all(error <= schedule.error_bound(t + 1, **known) for t, error in enumerate(errors))
    assert schedule.error_bound(epochs, **known) <= 0.05
    with pytest.raises(ValueError, match=">= 4"):
        fn.EpochDoubling(0.1, 15).epochs_for(0.05, **known)


@pytest.mark.parametrize(("n", "size", "steps"), [(1000, 1, 13_000), (10**5, 1, 20_000), (10**5, 8, 2000)])
def test_a_blow_up_in_one_rare_column_is_divergence(n, size, steps):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=n), np.zeros(n)])
    y, sampler = X[:, 0] + rng.normal(size=n), fn.WithReplacement(n, size, rng=0)
    # Each of these rows multiplies the error of the second weight by -3.5, and together they are drawn 13 times.
    rows, times = np.unique(sampler.draw(steps), return_counts=True)
    rare = rows[times == 13][-1:] if n == 1000 else rows[times == 1][-13:]
    X[rare], y[rare] = [0, 15 * size**0.5], 1
    sampler.seek(0)
    found = fn.sgd(fn.LinearRisk(X, y, "quadratic"), np.zeros(2), sampler, 0.01, steps=steps)
    assert 1e5 < abs(found.w[0, 1]) < 1e7 and found.diverged.all()


def test_tiny_additive_noise_is_not_hidden_by_a_distant_start():
    X = np.random.default_rng(0).normal(size=(3000, 20))
    risk, sampler = fn.AdditiveNoise(fn.LinearRisk(X, np.zeros(3000), "quadratic"), 1e-12), fn.Streaming(4, rng=0)
    found = fn.sgd(risk, np.full(20, 1e6), sampler, 0.1, steps=400, runs=50)
    assert found.msd[-1] == pytest.approx(fn.steady_state(risk, sampler, 0.1).msd, rel=0.2, abs=0)
