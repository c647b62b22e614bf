"""Solvers and theory beside BLAS: Ctrl-C during its long calls, and its number of threads."""

import _thread
import subprocess
import sys
import textwrap
import threading
from dataclasses import astuple

import numpy as np
import pytest
from scipy import sparse
from threadpoolctl import threadpool_limits

import fastnoise as fn
from fastnoise.solvers import background

from ..support.reference import problem

# Matrices of this order stand for ones that take seconds.
ORDER = 140
SAMPLER = fn.WithReplacement(300, 4)


def linear(loss, dependent=False, n=300, m=ORDER, layout=np.asarray, density=0.7, **options):
    X, y, _ = problem(loss, n, m, density=density)
    if dependent:
        X[:, 0] = X[:, 1]
    return fn.LinearRisk(layout(X), y, loss, **options)


def stream(spread=0, m=ORDER, **options):
    scales = np.logspace(0, spread, m)
    covariance = (np.eye(m) + np.cos(np.subtract.outer(range(m), range(m)))) * np.outer(scales, scales)
    return fn.GaussianRegression(np.sin(np.arange(m)), covariance, 1.0, **options)


def interpolating():
    X = problem("quadratic", ORDER, 2 * ORDER)[0]
    X[0] = X[1]
    return fn.interpolation_step(fn.LinearRisk(X, X.sum(1), "quadratic"), fn.WithReplacement(ORDER, 4))


LONG_CALLS = {
    "minimize": lambda: linear("quadratic", True).minimize(),
    "constants-dependent": lambda: linear("quadratic", True).constants(),
    "exact-steady-state": lambda: fn.steady_state(linear("quadratic", l2=0.1), SAMPLER, 1e-3),
    "sparse-steady-state": lambda: fn.steady_state(
        linear("quadratic", layout=sparse.csr_array, density=0.05, l2=0.1), SAMPLER, 1e-3
    ),
    "first-order-steady-state": lambda: fn.steady_state(linear("logistic", l2=0.1), SAMPLER, 1e-3),
    "recommend": lambda: fn.recommend(linear("quadratic", l2=0.1), excess_risk=0.01, batch_sizes=[4]),
    "interpolation": interpolating,
    "stream-constants": lambda: stream(5).constants(),
    "stream-steady-state": lambda: fn.steady_state(stream(), fn.Streaming(4), 1e-3),
    "stream-ridge": lambda: stream(l2=1e-6).minimize(),
}


@pytest.fixture
def around_long_calls(monkeypatch):
    """Has a hook run before each decomposition or product of large matrices, in the thread that computes it."""
    monkeypatch.setattr(background, "QUICK_ENTRIES", (ORDER - 5) ** 2)

    def install(hook):
        def spied(function):
            def call(matrix, *args, **options):
                if matrix.size > background.QUICK_ENTRIES:
                    hook()
                return function(matrix, *args, **options)

            return call

        for name in ("eigh", "eigvalsh", "svd", "qr", "solve", "inv", "cholesky"):
            monkeypatch.setattr(np.linalg, name, spied(getattr(np.linalg, name)))
        monkeypatch.setattr(np, "matmul", spied(np.matmul))

    return install


@pytest.mark.parametrize("name", LONG_CALLS)
def test_no_long_call_runs_on_the_thread_that_hears_ctrl_c(name, around_long_calls):
    threads = set()
    around_long_calls(lambda: threads.add(threading.current_thread()))
    LONG_CALLS[name]()
    assert threads
    assert threading.main_thread() not in threads


@pytest.mark.parametrize("name", LONG_CALLS)
def test_ctrl_c_does_not_wait_for_a_long_call(name, around_long_calls):
    released, finished = threading.Event(), threading.Event()

    def endless():
        _thread.interrupt_main()
        released.wait(10)
        finished.set()

    around_long_calls(endless)
    with pytest.raises(KeyboardInterrupt):
        LONG_CALLS[name]()
    assert not finished.is_set()
    released.set()


@pytest.mark.parametrize(("ending", "printed"), [("pass", "finished"), ("raise", "")])
def test_only_an_orderly_exit_waits_for_an_abandoned_call(ending, printed):
    script = f"""
    import _thread, atexit, threading, time, numpy as np
    from fastnoise.solvers import background

    def long_call(matrix):
        _thread.interrupt_main()
        exiting.wait()
        time.sleep(0.2 if "{ending}" == "pass" else 60)
        print("finished", flush=True)

    exiting = threading.Event()
    try:
        background.on_matrices(long_call, np.empty((1000, 1000)))
    except KeyboardInterrupt:
        atexit.register(exiting.set)
        {ending}
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, timeout=300)
    assert done.stdout.strip() == printed


def test_a_call_in_the_background_keeps_its_errors_and_numpys_error_state(monkeypatch):
    monkeypatch.setattr(background, "QUICK_ENTRIES", 0)
    with pytest.raises(ValueError, match="positive definite"):
        fn.GaussianRegression([1, 1], [[1, 2], [2, 1]], 1.0)
    with np.errstate(over="ignore"):
        assert np.isinf(background.product(np.full((1, 1), 1e200), np.full((1, 1), 1e200)))


WIDE_SPARSE = {"n": 100, "m": 12_000, "layout": sparse.csr_array, "density": 0.05}
REPRODUCIBLE = {
    "direct": lambda: linear("logistic", n=900, m=300, intercept=True, l2=1e-12).minimize(),
    "softmax": lambda: linear("softmax", l2=1e-4, intercept=True).minimize(),
    "wide": lambda: linear("logistic", n=260, m=700, l2=1e-3).minimize(),
    "iterated": lambda: linear("logistic", **WIDE_SPARSE, l2=1e-3).minimize(),
    "lasso": lambda: linear("quadratic", l1=0.01).minimize(),
    "swept-lasso": lambda: linear("logistic", **WIDE_SPARSE | {"n": 900, "m": 2000}, l1=1e-4).minimize(),
    "hinge": lambda: linear("hinge", n=900, l2=0.01, intercept=True).minimize(),
    "formed-constants": lambda: astuple(linear("logistic", m=400).constants()),
    "quadratic-constants": lambda: astuple(linear("quadratic", n=900, m=400).constants()),
    "stream-constants": lambda: astuple(stream(1, 300).constants()),
    "iterated-constants": lambda: astuple(linear("quadratic", **WIDE_SPARSE, intercept=True).constants()),
    "stream-lasso": lambda: stream(m=300, l1=0.01).minimize(),
}


@pytest.mark.parametrize("name", REPRODUCIBLE)
def test_only_the_last_digits_depend_on_the_threads_of_blas_or_ours(name):
    results = []
    for count in (1, 2):
        with threadpool_limits(count, "blas"), fn.threads(count):
            results.append(np.asarray(REPRODUCIBLE[name]()))
    np.testing.assert_allclose(*results, rtol=1e-9, atol=1e-11)


def test_no_digit_of_a_generated_row_depends_on_them():
    results = set()
    for count in (1, 2, 3):
        with threadpool_limits(count, "blas"), fn.threads(count):
            results.add(stream(m=300).sample(3, rng=0).toarrays()[0].tobytes())
    assert len(results) == 1
