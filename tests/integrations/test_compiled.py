"""The Cython and Numba interfaces, and the two SAGA examples built against the package under test."""

import gc
import importlib.util
import math
import os
import pickle
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numba import cfunc, njit, prange

import fastnoise as fn
from fastnoise.integrations import numba as api

from ..support.paths import ROOT
from ..support.reference import LOSSES, assert_close, explicit_gradients, problem
from ..support.schemes import ALL, SMALL, uneven

EXAMPLES = ROOT / "docs" / "examples"

CALLER = """
from fastnoise.api cimport *

def edge_cases(SamplerHandle sampler, LossHandle loss):
    cdef int64_t[7] rows
    cdef double margin = 0
    return {
        "without corrections": [rows[i] for i in range(max(fill_batch(sampler, 3, rows, NULL), 0))],
        "bad batches": [fill_batch(sampler, t, rows, NULL) == OUT_OF_RANGE for t in (-1, 2**63 - 1)],
        "bad rows": [loss_derivatives(loss, row, &margin, &margin) == OUT_OF_RANGE for row in (-1, 50)],
        "derivatives": [loss_derivative(loss, 0, 0), loss_derivative(loss, 50, 0)],
        "sizes": [batch_capacity(sampler), margin_count(loss)],
    }
"""


def load(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def cython_example(tmp_path_factory):
    """The example, built by its own setup.py, with one more function that calls the rest of the interface."""
    folder = tmp_path_factory.mktemp("cython")
    shutil.copy(EXAMPLES / "saga_cython" / "setup.py", folder)
    (folder / "saga.pyx").write_text((EXAMPLES / "saga_cython" / "saga.pyx").read_text() + CALLER)
    command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    subprocess.run(command, cwd=folder, env={**os.environ, "CFLAGS": "-O0 -g0"}, check=True)
    generated = (folder / "saga.c").read_text()
    assert "fastnoise._core" not in generated and '#include "numpy/' not in generated
    return load("saga", folder / f"saga{sysconfig.get_config_var('EXT_SUFFIX')}")


@pytest.fixture(scope="module")
def numba_example(tmp_path_factory):
    return load("saga_numba", shutil.copy(EXAMPLES / "saga_numba.py", tmp_path_factory.mktemp("numba")))


def small_risk(loss="logistic"):
    X, y, _ = problem(loss, 50, 4)
    return fn.LinearRisk(X, y, loss, l2=0.05, sample_weight=uneven(50) + 0.5)


def plain_saga(risk, sampler, step, steps):
    w, stored = np.zeros(4), np.zeros(risk.n)
    for rows in sampler.draw(steps):
        fresh = risk.derivatives(w, rows)
        change = sampler.correction(rows) * (fresh - stored[rows])
        w = w - step * (change @ risk.X[rows] + stored @ risk.X / risk.n + 2 * risk.l2 * w)
        stored[rows] = fresh
    return w


@pytest.mark.parametrize("example", ["cython_example", "numba_example"])
class TestSaga:
    @pytest.mark.parametrize("name", [name for name in SMALL if name != "reshuffling-drop-last"])
    def test_it_takes_the_steps_of_a_plain_version(self, example, name, request):
        sampler, twin = SMALL[name](0), SMALL[name](0)
        for steps in (3, 40):
            w = request.getfixturevalue(example).saga(small_risk(), sampler, 0.05, steps)
            assert_close(w, plain_saga(small_risk(), twin, 0.05, steps))

    @pytest.mark.parametrize("loss", ["logistic", "quadratic"])
    def test_it_reaches_the_minimiser(self, example, loss, request):
        risk = small_risk(loss)
        for sampler in (fn.Poisson(50, 2, rng=0), fn.Importance(uneven(50) + 0.5, 4, rng=0)):
            w = request.getfixturevalue(example).saga(risk, sampler, 0.02, 20_000)
            gradients = explicit_gradients(risk.X, risk.y, w, loss, l2=0.05, sample_weight=risk.sample_weight)
            assert np.abs(gradients.mean(0)).max() < 1e-12

    def test_it_refuses_to_diverge_quietly(self, example, request):
        with pytest.raises(ValueError, match="diverged|not finite"):
            request.getfixturevalue(example).saga(small_risk("quadratic"), SMALL["poisson"](0), 100.0, 1000)


def test_cython_reports_failures_by_value(cython_example):
    sampler, risk = SMALL["importance"](0), small_risk()
    expected = {
        "without corrections": sampler.batch(3).tolist(),
        "bad batches": [True, True],
        "bad rows": [True, True],
        "derivatives": [risk.derivatives(np.zeros(4))[0], np.nan],
        "sizes": [7, 1],
    }
    np.testing.assert_equal(cython_example.edge_cases(api.SamplerHandle(sampler), api.LossHandle(risk)), expected)
    expected |= {"without corrections": [], "derivatives": [np.nan] * 2, "sizes": [-1, -1]}
    np.testing.assert_equal(cython_example.edge_cases(None, None), expected)


def test_numba_callers_can_be_cached(numba_example):
    w = numba_example.saga(small_risk(), fn.Poisson(50, 2, rng=0), 0.05, 10)
    script = (
        "import pickle, sys, saga_numba; print(saga_numba.saga(*pickle.load(sys.stdin.buffer)).tolist());"
        "assert saga_numba.iterate.stats.cache_hits"
    )
    arguments = pickle.dumps((small_risk(), fn.Poisson(50, 2, rng=0), 0.05, 10))
    folder = Path(numba_example.__file__).parent
    assert subprocess.check_output([sys.executable, "-c", script], cwd=folder, input=arguments).decode() == (
        f"{w.tolist()}\n"
    )


def filled(handle, t):
    rows, corrections = np.full(handle.capacity, -1), np.full(handle.capacity, np.nan)
    size = api.fill_batch(handle, t, rows, corrections)
    return rows[:size], corrections[:size]


@pytest.mark.parametrize("name", ALL)
def test_every_sampler_fills_its_own_batches(name):
    sampler = ALL[name](0)
    handle, numbers = api.SamplerHandle(sampler), [0, 1, 7, 8, 10**9]
    assert api.batch_capacity(handle) == handle.capacity
    with ThreadPoolExecutor(3) as pool:
        for t, (rows, corrections) in zip(numbers, pool.map(filled, [handle] * 5, numbers), strict=True):
            np.testing.assert_array_equal(rows, sampler.batch(t))
            np.testing.assert_array_equal(corrections, sampler.correction(rows))


TINY = {
    **SMALL,
    "one row": lambda rng: fn.WithReplacement(50, 1, rng=rng),
    "one row an epoch": lambda rng: fn.Reshuffling(1000, 1, rng=rng),
    "often empty": lambda rng: fn.Poisson(9, 0.5, rng=rng),
    "thinned": lambda rng: fn.Poisson.from_probabilities([0.1, 0, 0.9, 0.3], rng=rng),
    "sparse subsets": lambda rng: fn.WithoutReplacement(10**9, 16, rng=rng),
}


@pytest.mark.parametrize("name", TINY)
def test_tiny_batches_are_the_same_in_any_order_of_calls(name):
    samplers = TINY[name](0), TINY[name](1)
    handles, last = [api.SamplerHandle(sampler) for sampler in samplers], samplers[0].scheme.limit
    calls = [(0, t) for t in (*range(700), *range(690, 680, -1), 9, 2, *range(last - 20, last))]
    calls += [(t // 5 % 2, t) for t in range(40)] + [(which, t) for t in range(9) for which in (0, 1)]
    for which, t in calls:
        rows, corrections = filled(handles[which], t)
        assert np.array_equal(rows, samplers[which].batch(t))
        assert np.array_equal(corrections, samplers[which].correction(rows))


def test_a_new_handle_gets_none_of_an_old_ones_batches():
    for seed in range(20):
        sampler = fn.WithReplacement(2**40, 1, rng=seed)
        handle = api.SamplerHandle(sampler)
        assert [filled(handle, t)[0][0] for t in (5, 6, 7, 8, 4, 5, 6)] == sampler.draw(9)[
            [5, 6, 7, 8, 4, 5, 6], 0
        ].tolist()
        del handle


def test_a_handle_serves_a_parallel_loop():
    @njit(parallel=True)
    def draw(handle, rows, corrections):
        for t in prange(len(rows)):
            api.fill_batch(handle, t, rows[t], corrections[t])

    sampler, rows = SMALL["stratified"](0), np.empty((100, 7), np.int64)
    draw(api.SamplerHandle(sampler), rows, np.empty((100, 7)))
    np.testing.assert_array_equal(rows, sampler.draw(100))


def test_a_handle_keeps_its_weights_and_outlives_its_sampler():
    sampler = SMALL["importance"](0)
    handle = api.SamplerHandle(sampler)
    before = filled(handle, 0)
    sampler.update([1], [1e30])
    assert set(filled(api.SamplerHandle(sampler), 0)[0]) == {1}
    # No handle has the new weights any more, so they are updated in place.
    weights = sampler.scheme.tree.weights
    sampler.update([1], [2.0])
    assert weights[1] == 2
    del sampler
    gc.collect()
    np.testing.assert_array_equal(filled(handle, 0), before)


@pytest.mark.parametrize(("loss", "classes"), [*((loss, None) for loss in LOSSES), ("softmax", range(70))])
def test_derivatives_match_explicit_gradients(loss, classes):
    _, y, _ = problem(loss, 70, 1)
    y = y if classes is None else np.array(classes)
    weights, ones = uneven(70) + 0.5, np.ones((70, 1))
    handle = api.LossHandle(fn.LinearRisk(ones, y, loss, sample_weight=weights))
    margins = np.random.default_rng(0).normal(size=api.margin_count(handle))
    expected = explicit_gradients(ones, y, margins[:, None], loss, sample_weight=weights)
    derivatives = np.tile(margins, (70, 1))
    for row, values in enumerate(derivatives):
        api.loss_derivatives(handle, row, values, values)
    assert_close(derivatives, expected)
    if loss != "softmax":
        assert_close([api.loss_derivative(handle, row, margins[0]) for row in range(70)], expected[:, 0])


@njit(parallel=True)
def both_derivatives(loss, margins):
    singly, together = np.empty(len(margins)), margins.copy()
    for row in prange(len(margins)):
        singly[row] = api.loss_derivative(loss, row, margins[row])
        api.loss_derivatives(loss, row, together[row : row + 1], together[row : row + 1])
    return singly, together


def log_cosh():
    compiled = cfunc("float64(float64, float64)")
    return fn.Loss(compiled(lambda m, y: math.log(math.cosh(m - y))), compiled(lambda m, y: math.tanh(m - y)))


@pytest.mark.parametrize("with_offset", [False, True])
@pytest.mark.parametrize(
    ("make", "derivative"),
    [
        (lambda: "poisson", lambda m, y: np.exp(m) - y),
        (lambda: fn.Tweedie(1.3), lambda m, y: np.exp(0.7 * m) - y * np.exp(-0.3 * m)),
        (lambda: fn.Tweedie(2), lambda m, y: 1 - y * np.exp(-m)),
        (lambda: fn.Quantile(0.2), lambda m, y: (m > y) - 0.2),
        (log_cosh, lambda m, y: np.tanh(m - y)),
    ],
    ids=["poisson", "tweedie", "gamma", "quantile", "cfuncs"],
)
def test_a_handle_adds_offsets_and_takes_any_compiled_loss(make, derivative, with_offset):
    rng, weights = np.random.default_rng(0), uneven(70) + 0.5
    margins, y, offset = rng.normal(size=70), rng.gamma(2, size=70), rng.normal(size=70) * with_offset
    options = {"sample_weight": weights, "offset": offset if with_offset else None}
    # The handle is all that keeps the risk and its functions alive.
    handle = api.LossHandle(fn.LinearRisk(np.ones((70, 1)), y, make(), **options))
    gc.collect()
    for found in both_derivatives(handle, margins):
        assert_close(found, weights / weights.mean() * derivative(margins + offset, y))


def test_a_nan_from_a_compiled_loss_is_refused():
    root = cfunc("float64(float64, float64)")(lambda m, y: math.sqrt(m))
    handle = api.LossHandle(fn.LinearRisk([[1.0]], [1.0], fn.Loss(derivative=root)))
    assert api.loss_derivative(handle, 0, 4.0) == 2
    with pytest.raises(ValueError, match="derivative is not finite"):
        api.loss_derivative(handle, 0, -1.0)


def test_a_loss_that_needs_python_is_refused():
    class Squares(fn.Loss):
        def derivative(self, margin, y):
            return 2 * (margin - y)

    for loss in (fn.Loss(lambda m, y: (m - y) ** 2, lambda m, y: 2 * (m - y)), Squares()):
        risk = fn.LinearRisk([[1.0], [2.0]], [1.0, 0.0], loss)
        with pytest.raises(TypeError, match="cannot call this loss's derivative: make it a Numba cfunc"):
            api.LossHandle(risk)


def test_bad_input_is_refused():
    sampler, loss = api.SamplerHandle(SMALL["stratified"](0)), api.LossHandle(small_risk())
    softmax, rows, values = api.LossHandle(small_risk("softmax")), np.empty(14, np.int64), np.zeros(7)
    for message, call in [
        ("batch_capacity", lambda: api.fill_batch(sampler, 0, rows[:6], values)),
        ("batch_capacity", lambda: api.fill_batch(sampler, 0, rows, values[:6])),
        ("t is negative", lambda: api.fill_batch(sampler, -1, rows, values)),
        ("No matching", lambda: api.fill_batch(sampler, 0, rows[::2], values)),
        ("No matching", lambda: api.fill_batch(sampler, 0, rows.astype(np.int32), values)),
        ("No matching", lambda: api.fill_batch(loss, 0, rows, values)),
        ("row is out of range", lambda: api.loss_derivative(loss, 50, 0.0)),
        ("not finite", lambda: api.loss_derivative(loss, 0, np.inf)),
        ("several margins", lambda: api.loss_derivative(softmax, 0, 0.0)),
        ("margin_count", lambda: api.loss_derivatives(softmax, 0, values, values)),
        ("row is out of range", lambda: api.loss_derivatives(softmax, -1, values[:3], values[:3])),
        ("not finite", lambda: api.loss_derivatives(softmax, 0, np.full(3, np.nan), values[:3])),
        ("sampler must be", lambda: api.SamplerHandle(None)),
        ("risk must be", lambda: api.LossHandle("logistic")),
        ("targets in memory", lambda: api.LossHandle(fn.GaussianRegression([1.0], 1.0, 0.1).sample(5, rng=0))),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_unaligned_buffers_are_refused():
    unaligned = np.zeros(17, np.uint8)[1:].view(np.float64)
    batches, loss = api.SamplerHandle(fn.WithReplacement(9, 2)), api.LossHandle(fn.LinearRisk([[1]], [1], "huber"))
    for call in (
        lambda: api.fill_batch(batches, 0, np.zeros(2, np.int64), unaligned),
        lambda: api.fill_batch(batches, 0, unaligned.view(np.int64), np.zeros(2)),
        lambda: api.loss_derivatives(loss, 0, unaligned[:1], np.zeros(1)),
        lambda: api.loss_derivatives(loss, 0, np.zeros(1), unaligned[:1]),
    ):
        with pytest.raises((TypeError, ValueError), match="aligned"):
            call()


@njit(parallel=True)
def sum_in_parallel(loss, sampler, rows, margins, batches):
    total = 0.0
    for i in prange(len(rows)):
        total += api.loss_derivative(loss, rows[i], margins[i])
        api.fill_batch(sampler, batches[i], np.empty(4, np.int64), np.empty(4))
    return total


@pytest.mark.parametrize("place", [0, 25, 49])
@pytest.mark.parametrize(("name", "value"), [("margins", np.nan), ("rows", 50), ("batches", -1)])
def test_an_error_inside_prange_arrives(place, name, value):
    risk = small_risk()
    handles = api.LossHandle(risk), api.SamplerHandle(fn.WithReplacement(50, 4))
    good = {"rows": np.arange(50), "margins": np.zeros(50), "batches": np.arange(50)}
    bad = good | {name: np.where(np.arange(50) == place, value, good[name])}
    # Numba wraps an error that comes from inside a parallel loop.
    with pytest.raises((SystemError, ValueError)) as caught:
        sum_in_parallel(*handles, **bad)
    assert ("t is negative" if name == "batches" else "row is out of range") in str(
        caught.value.__cause__ or caught.value
    )
    assert_close(sum_in_parallel(*handles, **good), risk.derivatives(np.zeros(risk.w_shape)).sum())
