"""Users' losses, in every form that they may take, against explicit NumPy."""

import ctypes
import math
import pickle
import signal
import tracemalloc

import numba
import numpy as np
import pytest
from scipy import LowLevelCallable, sparse

import fastnoise as fn

from ..support.reference import assert_close

RNG = np.random.default_rng(0)
X = RNG.normal(size=(30_000, 12)) * (RNG.random((30_000, 12)) < 0.5)
Y, W = RNG.normal(size=len(X)), RNG.normal(size=12) / 3
compiled = numba.cfunc("float64(float64, float64)")


def value(margin, y):
    return np.log(np.cosh(margin - y))


def derivative(margin, y):
    return np.tanh(margin - y)


def curvature(margin, y):
    return 1 / np.cosh(margin - y) ** 2


class LogCosh(fn.Loss):
    max_curvature = 1.0

    def value(self, margin, y):
        return value(margin, y)

    def derivative(self, margin, y):
        return derivative(margin, y)

    def curvature(self, margin, y):
        return curvature(margin, y)


CFUNCS = [compiled(function) for function in (value, derivative, curvature)]
FORMS = {
    "NumPy": fn.Loss(value, derivative, curvature),
    "subclass": LogCosh(),
    "cfunc": fn.Loss(*CFUNCS),
    "LowLevelCallable": fn.Loss(*(LowLevelCallable(function.ctypes) for function in CFUNCS)),
    "mixed": fn.Loss(value, CFUNCS[1], curvature),
}
LAYOUTS = {"rows": np.asarray, "columns": np.asfortranarray, "CSR": sparse.csr_array}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_explicit_result_on_any_number_of_threads(form, layout):
    risk = fn.LinearRisk(LAYOUTS[layout](X), Y, FORMS[form], l2=0.1)
    q, rows = derivative(X @ W, Y)[:, None] * X + 0.2 * W, RNG.integers(len(X), size=500)
    assert_close(risk.value(W), value(X @ W, Y).mean() + 0.1 * W @ W)
    assert_close(risk.gradient(W, rows), q[rows].mean(0))
    assert_close(risk.hessian_matrix(W), X.T * curvature(X @ W, Y) @ X / len(X) + 0.2 * np.eye(12))
    variances = []
    for threads in (1, 3):
        with fn.threads(threads):
            variances.append(fn.moments(risk.gradients(W)).variance)
    assert variances[0] == variances[1] == pytest.approx(q.var(0).sum(), rel=1e-12)
    assert_close(FORMS[form].derivative(np.array([[0.5], [2]]), [1, 0]), np.tanh([[-0.5, 0.5], [1, 2]]))


def test_a_low_level_callable_gets_its_user_data():
    @numba.cfunc(numba.float64(numba.float64, numba.float64, numba.types.voidptr))
    def scaled(margin, y, data):
        return numba.carray(data, 1, numba.float64)[0] * (margin - y)

    factor = ctypes.c_double(3)
    loss = fn.Loss(None, LowLevelCallable(scaled.ctypes, ctypes.cast(ctypes.pointer(factor), ctypes.c_void_p)))
    assert_close(fn.LinearRisk(X, Y, loss).derivatives(W), 3 * (X @ W - Y))


def test_numpy_gets_blocks_in_flat_memory():
    sizes, n = [], 1_000_000

    def watched(margin, y):
        sizes.append(len(margin))
        return derivative(margin, y)

    g = fn.LinearRisk(np.broadcast_to(X[0], (n, 12)), np.zeros(n), fn.Loss(value, watched)).gradients(W)
    tracemalloc.start()
    fn.moments(g)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.median(sizes) > 1000 and peak < 4e6


def test_a_function_may_change_its_arguments():
    def in_place(margin, y):
        margin -= y
        y[:] = np.nan
        return np.tanh(margin, out=margin)

    risk = fn.LinearRisk(X, Y, fn.Loss(value, in_place))
    assert_close(
        (risk.gradients(W) - risk.gradients(0 * W)).norms(),
        np.abs(derivative(X @ W, Y) + np.tanh(Y)) * np.linalg.norm(X, axis=1),
    )


def test_an_override_is_honoured_and_may_call_its_parent():
    class Doubled(fn.Loss):
        def value(self, margin, y):
            return 2 * super().value(margin, y)

        def derivative(self, margin, y):
            return 2 * super().derivative(margin, y)

    assert_close(fn.LinearRisk(X, Y, Doubled(value, CFUNCS[1])).derivatives(W), 2 * derivative(X @ W, Y))


def test_a_built_in_formula_cannot_be_overridden():
    with pytest.raises(TypeError, match="cannot override derivative"):
        type("Other", (fn.Huber,), {"derivative": lambda self, margin, y: margin})
    with pytest.raises(TypeError, match="cannot override delta"):
        type("Other", (fn.Huber,), {"delta": 3})
    loss = type("Labelled", (fn.Huber,), {"label": "mine"})()
    with pytest.raises(TypeError, match="cannot override derivative"):
        loss.derivative = derivative


@pytest.mark.parametrize("form", ["NumPy", "subclass"])
def test_pickles(form):
    risk = fn.LinearRisk(X[:50], Y[:50], FORMS[form])
    assert pickle.loads(pickle.dumps(risk)).value(W) == risk.value(W)


@pytest.mark.parametrize(
    ("pieces", "culprit"),
    [
        ((value, lambda m, y: -derivative(m, y)), "derivative"),
        ((value, lambda m, y: 1.01 * derivative(m, y)), "derivative"),
        ((lambda m, y: (m - y) ** 2, lambda m, y: m - y), "derivative"),
        ((lambda m, y: np.abs(m - y), lambda m, y: 1.0 * (m > y)), "derivative"),
        ((lambda m, y: 1e-20 * value(m, y), lambda m, y: 2e-20 * derivative(m, y)), "derivative"),
        ((value, derivative, lambda m, y: 1), "curvature"),
        ((CFUNCS[0], CFUNCS[2]), "derivative"),
        ((lambda m, y: np.maximum(0, 1 - y * m), lambda m, y: -y), "derivative"),
    ],
)
def test_a_wrong_derivative_is_refused(pieces, culprit):
    with pytest.raises(ValueError, match=f"the loss's {culprit} is .* has the slope"):
        fn.LinearRisk(X, Y, fn.Loss(*pieces))
    assert_close(fn.LinearRisk(X, Y, fn.Loss(*pieces, check_derivatives=False)).derivatives(W), meant(pieces[1]))


def meant(function):
    return (function.__wrapped__ if function in CFUNCS else function)(X @ W, Y)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6, 1e12])
def test_a_derivative_that_is_wrong_in_one_place_is_refused_on_any_scale(scale):
    def huber(m, y):
        return np.where(abs(m - y) < scale, (m - y) ** 2 / 2, scale * (abs(m - y) - scale / 2))

    for pieces in [
        (huber, lambda m, y: scale * np.sign(m - y)),
        (lambda m, y: np.maximum(0.3 * (y - m), 0.7 * (m - y)), lambda m, y: np.where(m > y, 1, -0.3)),
    ]:
        with pytest.raises(ValueError, match="has the slope"):
            fn.LinearRisk(X, scale * np.exp(Y), fn.Loss(*pieces))


@pytest.mark.parametrize("scale", [1e-6, 1, 30, 1e3, 1e6, 1e9, 1e13])
@pytest.mark.parametrize(
    "pieces",
    [
        (value, derivative, curvature),
        (lambda m, y: (m - y) ** 2, lambda m, y: 2 * (m - y), lambda m, y: 2),
        (lambda m, y: np.abs(m - y), lambda m, y: np.sign(m - y), lambda m, y: 0),
        (lambda m, y: np.log1p(np.exp(-y * m)), lambda m, y: -y / (1 + np.exp(y * m))),
        (lambda m, y: np.log(1 + np.exp(m)) - y * m, lambda m, y: 1 / (1 + np.exp(-m)) - y),
        (lambda m, y: m - y * np.log(m), lambda m, y: 1 - y / m),
        (lambda m, y: np.exp(m) - y * m, lambda m, y: np.exp(m) - y, lambda m, y: np.exp(m)),
        (lambda m, y: (y + 1) * np.logaddexp(m, 0) - y * m, lambda m, y: (y + 1) / (1 + np.exp(-m)) - y),
        (lambda m, y: m * m - 2 * m * y + y * y, lambda m, y: 2 * (m - y)),
        (lambda m, y: np.float32(m - y) ** 2, lambda m, y: 2 * np.float32(m - y)),
        (lambda m, y: np.abs(m / y - 1), lambda m, y: np.sign(m / y - 1) / y),
    ],
)
def test_a_right_derivative_is_accepted(pieces, scale):
    for y in (scale * Y, scale * np.abs(Y), np.sign(Y), Y > 0):
        assert fn.LinearRisk(X, y, fn.Loss(*pieces)).n == len(X)


@pytest.mark.parametrize("scale", [1, 30, 1e3, 1e9])
def test_a_log_link_is_not_checked_at_margins_as_large_as_its_targets(scale):
    loss = fn.Loss(lambda m, y: np.exp(np.minimum(m, 30)) - y * m, lambda m, y: np.exp(np.minimum(m, 30)) - y)
    assert fn.LinearRisk(X, scale * np.exp(Y), loss).n == len(X)


def test_a_subclass_that_skips_the_constructor_gets_no_parameter():
    with pytest.raises(AttributeError, match="_parameter"):
        fn.LinearRisk(X, Y, type("Forgetful", (fn.Huber,), {"__init__": lambda self: None})())


class Fault(Exception):
    pass


def raising(margin, y):
    if np.any(margin > 50):
        raise Fault("too large")
    return np.tanh(margin - y)


def lost(margin, y):
    return np.tanh(margin - y) + 0 * np.sqrt(50 - margin)


FAR = np.vstack([X[:20_000], 100 * np.eye(12)[:1], X[20_001:]]), np.eye(12)[0]
CALLS = {
    "gradient": lambda risk, w: risk.gradient(w),
    "batch": lambda risk, w: risk.gradient(w, [5, 20_000]),
    "moments": lambda risk, w: fn.moments(risk.gradients(w), covariance=True),
    "simulate": lambda risk, w: fn.simulate(risk.gradients(w), fn.WithReplacement(risk.n, 8, rng=0), batches=10),
    "sgd": lambda risk, w: fn.sgd(risk, w, fn.Reshuffling(risk.n, 1000, rng=0), 1e-9, steps=30, runs=2),
    "single steps": lambda risk, w: fn.sgd(risk, w, fn.Importance(np.arange(risk.n) == 20_000, 1), 1e-9, steps=3),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("form", [lambda function: function, compiled], ids=["NumPy", "cfunc"])
def test_an_exception_arrives_and_a_nan_is_named(form, call):
    matrix, w = FAR
    risk = fn.LinearRisk(matrix, Y, fn.Loss(value, form(raising)))
    with fn.threads(2), pytest.raises(Fault, match="too large"):
        CALLS[call](risk, w)
    assert_close(risk.derivatives(0 * w), -np.tanh(Y))
    with (
        fn.threads(2),
        pytest.raises(ValueError, match="derivative is NaN in row 20000, where the margin is (99.9|100)"),
    ):
        CALLS[call](fn.LinearRisk(matrix, Y, fn.Loss(value, form(lost))), w)


def test_a_compiled_division_by_zero_is_not_taken_for_zero():
    loss = fn.Loss(None, compiled(lambda margin, y: 1 / margin))
    with pytest.raises(ZeroDivisionError):
        fn.LinearRisk([[0.0]], [1], loss).gradient([1])


@pytest.mark.parametrize("form", ["NumPy", "cfunc"])
def test_bad_data_is_not_blamed_on_the_loss(form):
    with pytest.raises(ValueError, match="X has an infinite value in row 1, column 0"):
        fn.LinearRisk([[1.0], [math.inf]], [0, 0], FORMS[form]).gradient([1])


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: fn.Loss(value, lambda m, y: m[:, None]), ValueError, r"derivative has shape \(\d+, 1\)"),
        (lambda: fn.Loss(lambda m, y: value(m, y).mean(), derivative), ValueError, r"value has shape \(\)"),
        (lambda: fn.Loss(value, lambda m, y: None), TypeError, "derivative must be an array"),
        (lambda: fn.Loss(value, lambda m, y: m + 0j), TypeError, "derivative must hold real numbers"),
        (lambda: fn.Loss(value, "tanh"), TypeError, "derivative must be a function"),
        (lambda: fn.Loss(value), ValueError, "needs the loss's derivative"),
        (lambda: fn.Loss(value, derivative, max_curvature=-1), ValueError, "max_curvature"),
        (lambda: fn.Loss(value, numba.cfunc("f4(f4, f4)")(derivative)), TypeError, "signature"),
        (lambda: fn.Loss(value, LowLevelCallable(numba.cfunc("f8(f8)")(lambda m: m).ctypes)), TypeError, "signature"),
    ],
)
def test_bad_functions_are_named(build, error, message):
    with pytest.raises(error, match=message):
        fn.LinearRisk(X, Y, build())


def test_a_missing_piece_is_named():
    with pytest.raises(ValueError, match="needs the loss's curvature"):
        fn.LinearRisk(X, Y, fn.Loss(value, derivative)).hessian_matrix(W)
    with pytest.raises(ValueError, match="needs the loss's value"):
        fn.LinearRisk(X, Y, fn.Loss(None, derivative)).value(W)


def test_ctrl_c_stops_a_slow_compiled_function_within_a_tile():
    libc = ctypes.CDLL(None)
    press, sleep = (ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)((name, libc)) for name in ("raise", "usleep"))
    number, calls = int(signal.SIGINT), ctypes.c_int64(0)

    @numba.cfunc(numba.float64(numba.float64, numba.float64, numba.types.voidptr))
    def slow(margin, y, data):
        count = numba.carray(data, 1, numba.int64)
        count[0] += 1
        if count[0] == 100:
            press(number)
            sleep(200_000)
        return margin

    function = LowLevelCallable(slow.ctypes, ctypes.cast(ctypes.pointer(calls), ctypes.c_void_p))
    risk = fn.LinearRisk(np.ones((10**6, 1)), np.zeros(10**6), fn.Loss(None, function))
    with fn.threads(1), pytest.raises(KeyboardInterrupt):
        risk.gradient([1])
    assert calls.value < 1000


def test_a_run_is_flagged_without_the_losss_value():
    risk = fn.LinearRisk(X, Y, fn.Loss(None, lambda margin, y: 2 * (margin - y)))
    runs = fn.sgd(risk, W, fn.WithReplacement(risk.n, 1, rng=0), 1.0, steps=40)
    assert runs.diverged.all() and np.isfinite(runs.w).all()
