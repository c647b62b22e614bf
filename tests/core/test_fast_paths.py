"""The special cases of SGD's loop and of the moments' pass, each against plain NumPy."""

import numpy as np
import pytest

import fastnoise as fn
from fastnoise.sampling.sampler import RUN_STREAM

from ..support.reference import LAYOUTS, LOSSES, assert_close, explicit_gradients, problem

N = 40
ONE_ROW = {
    "uniform": lambda: fn.WithReplacement(N, 1, rng=1),
    "subset": lambda: fn.WithoutReplacement(N, 1, rng=1),
    "importance": lambda: fn.Importance(np.linspace(1, 3, N), 1, rng=1),
    "reshuffling": lambda: fn.Reshuffling(N, 1, rng=1),
}
OPTIONS = {"plain": {}, "full": {"l2": 0.3, "intercept": True, "sample_weight": np.arange(N) % 3}}


def samplers_of_runs(sampler, runs):
    keys = sampler.derived_keys(RUN_STREAM, 0, runs - 1)
    return [sampler, *(sampler.replica(key, sampler.position) for key in keys)]


def numpy_runs(X, y, w, loss, options, sampler, sizes, runs):
    """Every run's path. Each step takes all runs' slopes from the explicit gradients of a one-column model."""
    samplers, steps = samplers_of_runs(sampler, runs), len(sizes)
    rows = np.array([[own.batch(sampler.position + t)[0] for t in range(steps)] for own in samplers])
    H = np.column_stack([X, np.ones(N)]) if options.get("intercept") else X
    weights = options.get("sample_weight", np.ones(N))
    ridge = 2 * options.get("l2", 0) * (np.arange(len(w)) < X.shape[1])
    path = [np.tile(w, (runs, 1))]
    for row, size in zip(rows.T, sizes, strict=True):
        # With w = (1, 0), a row (margin, 1) has the slope as its second entry. The last row fixes the labels.
        margins = np.column_stack([np.append(np.sum(H[row] * path[-1], 1), 0), np.ones(runs + 1)])
        slopes = explicit_gradients(margins, np.append(y[row], y.max()), [1, 0], loss)[:-1, 1]
        gradients = (slopes * weights[row] / weights.mean())[:, None] * H[row] + ridge * path[-1]
        path.append(path[-1] - size * sampler.correction(row[:, None]) * gradients)
    return np.array(path).swapaxes(0, 1)


def assert_every_run_matches(loss, layout, width, options, sampler, step, runs, steps=90):
    X, y, w = problem(loss, N, width, intercept=options.get("intercept", False))
    sampler.seek(3)
    sizes = step(np.arange(steps)) if callable(step) else [step] * steps
    expected = numpy_runs(X, y, w, loss, options, sampler, sizes, runs)
    risk = fn.LinearRisk(LAYOUTS[layout](X), y, loss, **options)
    assert_close(fn.sgd(risk, w, sampler, step, steps=steps, runs=runs).w, expected[:, -1])
    found = fn.sgd(risk, w, sampler, step, steps=steps, runs=runs, record_every=7, record_path=True)
    assert_close(found.path, expected[:, found.steps])


@pytest.mark.parametrize("runs", [1, 17, 130])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("layout", ["c", "float32", "fortran", "csr"])
@pytest.mark.parametrize("scheme", ["uniform", "importance", "reshuffling"])
def test_one_row_steps(scheme, layout, options, runs):
    assert_every_run_matches("logistic", layout, 11, OPTIONS[options], ONE_ROW[scheme](), 0.05, runs)


@pytest.mark.parametrize("runs", [2, 23])
@pytest.mark.parametrize("width", [1, 8, 65, 513])
@pytest.mark.parametrize("loss", [loss for loss in LOSSES if loss != "softmax"])
def test_one_row_steps_of_each_loss_and_width(loss, width, runs):
    step = fn.Decaying(0.05 / width, 20)
    assert_every_run_matches(loss, "c", width, OPTIONS["full"], ONE_ROW["subset"](), step, runs)


@pytest.mark.parametrize(("runs", "steps"), [(1, 4200), (17, 600), (130, 300)])
@pytest.mark.parametrize("l2", [0.01, 9.0, 10.0, 15.0])
def test_one_row_steps_across_chunks_with_a_scale_that_vanishes_or_turns(l2, runs, steps):
    options = {**OPTIONS["full"], "l2": l2}
    assert_every_run_matches("logistic", "c", 5, options, ONE_ROW["uniform"](), 0.05, runs, steps)


STREAMS = {
    "regression": fn.GaussianRegression([1, -2, 0.5], [1, 2, 0.5], 0.3, l2=0.1),
    "lasso": fn.GaussianRegression([1, -2, 0.5], np.eye(3) + 0.4, 0.3, l1=0.1),
    "logistic": fn.GaussianClassification([1, -2, 0.5], np.eye(3) + 0.4, l2=0.1),
    "hinge": fn.GaussianClassification([1, -2, 0.5], [1, 2, 0.5], loss="hinge", l2=0.1),
}


@pytest.mark.parametrize(("size", "runs"), [(1, 1), (1, 17), (5, 17), (200, 2)])
@pytest.mark.parametrize("name", STREAMS)
def test_runs_on_a_stream_follow_its_batch_gradients(name, size, runs):
    risk, sampler = STREAMS[name], fn.Streaming(size, rng=0)
    sampler.seek(2)
    found = fn.sgd(risk, np.ones(3), sampler, 0.03, steps=40, runs=runs)
    for own, last in zip(samplers_of_runs(sampler, runs), found.w, strict=True):
        w = np.ones(3)
        for rows in own.draw(40):
            w = w - 0.03 * risk.gradient(w, rows)
        assert_close(last, w)


def test_runs_on_a_stream_settle_at_the_exact_steady_state():
    risk, sampler = STREAMS["regression"], fn.Streaming(2, rng=0)
    found = fn.sgd(risk, np.zeros(3), sampler, 0.05, steps=300, runs=3000)
    assert abs(found.msd[-1] - fn.steady_state(risk, sampler, 0.05).msd) < 4 * found.msd_error[-1] < found.msd[-1] / 8


@pytest.mark.parametrize("loss", ["logistic", "softmax"])
def test_additive_noise_adds_independent_normal_steps_to_gradient_descent(loss):
    X, y, w = problem(loss, N, 4)
    risk, sampler = fn.AdditiveNoise(fn.LinearRisk(X, y, loss, l2=0.1), 3.0), fn.Streaming(4, rng=0)
    path = fn.sgd(risk, w, sampler, 0.1, steps=500, runs=2, record_path=True).path
    exact = np.array([[explicit_gradients(X, y, v, loss, l2=0.1).mean(0) for v in run[:-1]] for run in path])
    noises = (-np.diff(path, axis=1).reshape(exact.shape) / 0.1 - exact) / (3.0 / 4**0.5)
    # Across entries, runs and neighbouring steps alike.
    columns = np.hstack([*noises[:, 1:], *noises[:, :-1]])
    np.testing.assert_allclose(columns.T @ columns / 499, np.eye(columns.shape[1]), atol=0.25)
    assert np.mean(noises**2) == pytest.approx(1, abs=0.08)
    assert_close(fn.sgd(risk, w, sampler, 0.1, steps=500, runs=2, record_every=77).w, path[:, -1])


def test_additive_noise_of_zero_is_gradient_descent_and_can_diverge():
    inner, w = STREAMS["regression"], np.ones(3)
    risk = fn.AdditiveNoise(inner, 0)
    found = fn.sgd(risk, w, fn.Streaming(1), 0.1, steps=20)
    for _ in range(20):
        w = w - 0.1 * inner.gradient(w)
    assert_close(found.w[0], w)
    wild = fn.sgd(risk, w, fn.Streaming(1), 50, steps=400)
    assert wild.diverged.all() and not np.isnan(wild.w).any()


@pytest.mark.parametrize("layout", ["c", "fortran", "csr"])
@pytest.mark.parametrize(
    ("offset", "scale"), [(0, 1), (2, 1), (1e4, 1), (1e8, 1), (1e8, 1e146), (0, 1e150), (0, 1e-140)]
)
@pytest.mark.parametrize("loss", ["softmax", "hinge"])
def test_many_classes_or_points_keep_their_digits(loss, offset, scale, layout):
    # With one label and tiny margins, all rows have the same residuals, so an offset in X is one in the gradients.
    X = (problem(loss, 700, 9)[0] + offset) * scale
    classes = [0, 1, 2] if loss == "softmax" else [0, 1]
    risk = fn.LinearRisk(LAYOUTS[layout](X), np.ones(700), loss, classes=classes)
    residuals = np.array([1 / 3, -2 / 3, 1 / 3] if loss == "softmax" else [-1.0])
    unscaled = (X - X[0]) / scale
    variance = unscaled.var(0).sum() * np.sum(residuals**2) * scale * scale
    points = np.zeros((3, *risk.w_shape))
    for found in (fn.moments(risk.gradients(points[0])), *fn.moments_along(risk, points)):
        assert_close(found.mean, np.outer(residuals, X.mean(0)).ravel())
        # A third is rounded, and so is its product with a large entry.
        assert found.variance == pytest.approx(variance, rel=1e-12 + (loss == "softmax") * offset * 1e-16, abs=0)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("loss", ["softmax", "quadratic"])
def test_one_point_with_an_offset_among_others(loss, layout):
    X, y, w = problem(loss, 333, 9, intercept=True)
    options = {"l2": 0.1, "intercept": True, "sample_weight": 1 + np.arange(333) % 2}
    points = [w, -w, w + 1e6 * (np.arange(10) == 9), 0 * w]
    found = fn.moments_along(fn.LinearRisk(LAYOUTS[layout](X), y, loss, **options), points)
    for point, known in zip(points, found, strict=True):
        q = explicit_gradients(X, y, point, loss, **options)
        assert_close(known.mean, q.mean(0), 1e-9)
        assert_close(known.variance, q.var(0).sum(), 1e-9)


@pytest.mark.parametrize("layout", ["c", "csr"])
def test_rows_whose_own_squares_overflow_or_underflow(layout):
    X, y, _ = problem("quadratic", 100, 5)
    for size, residual in [(1e160, 1e-100), (1e-170, 1e100), (1e100, 1e-170), (1e-100, 1e170)]:
        risk = fn.LinearRisk(LAYOUTS[layout](X * size), y * residual, "quadratic")
        variance = (2 * y[:, None] * X).var(0).sum() * (size * residual) ** 2
        for found in (fn.moments(risk.gradients(np.zeros(5))), *fn.moments_along(risk, np.zeros((3, 5)))):
            assert found.variance == pytest.approx(variance, rel=1e-12, abs=0)


def test_sparse_rows_that_are_fuller_than_the_rest_keep_their_digits():
    q = np.zeros((2000, 400))
    q[:20, :200] = 1e8 + np.random.default_rng(0).normal(size=(20, 200))
    q[np.arange(20, 2000), np.arange(20, 2000) % 400] = 1
    sampler = fn.Stratified(np.arange(2000) < 20, 100, allocation=[95, 5])
    strata = [(q[20:], 95), (q[:20], 5)]
    expected = sum((len(z) / 2000) ** 2 * (1 / b - 1 / len(z)) * z.var(0, ddof=1).sum() for z, b in strata)
    assert_close(fn.noise(LAYOUTS["csr"](q), sampler).second_moment, expected)


def test_a_warm_start_is_not_mistaken_for_divergence():
    risk = fn.LinearRisk([[1, 0], [-1, 0], [2, 1], [-2, 1]], [1, 0, 1, 0], "hinge", l2=1e-8)
    found = fn.sgd(risk, [1 + 1e-9, 0], fn.WithReplacement(4, 1, rng=0), 0.1, steps=100)
    assert found.w[0, 0] > 1.05 and not found.diverged.any()


@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize(("share", "diverged"), [(0.999, False), (1.001, True)])
def test_a_slow_blow_up_is_divergence(share, diverged, noisy):
    X, y, _ = problem("quadratic", N, 3)
    risk, sampler = fn.LinearRisk(X, y, "quadratic"), fn.WithoutReplacement(N, N, rng=0)
    if noisy:
        risk, sampler = fn.AdditiveNoise(risk, 0.01), fn.Streaming(1, rng=0)
    stable = 1 / np.linalg.eigvalsh(X.T @ X / N)[-1]
    found = fn.sgd(risk, np.zeros(3), sampler, share * stable, steps=7000, runs=2)
    assert found.diverged.tolist() == [diverged] * 2
    assert (found.excess_risk[-1] > 1e6) == diverged
