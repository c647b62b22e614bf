"""Odd shapes, strides, dtypes, byte orders and values: the right answer or a clear refusal, and nothing else."""

import dataclasses
import itertools
import linecache
import pickle
import traceback
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import sparse

import fastnoise as fn
from fastnoise._core.random.batches import as_batches

from ..support.reference import (
    LOSSES,
    explicit_gradients,
    independent_batches,
    noise_of,
    poisson_batches,
    subset_batches,
)


def fuzz(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


def unaligned(array):
    moved = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), 1)
    moved[...] = array
    return moved


def field_of_records(array):
    records = np.zeros(array.shape, [("before", "i4"), ("value", array.dtype), ("after", "i8")])
    records["value"] = array
    return records["value"]


def read_only(array):
    return np.broadcast_to(array, array.shape)


STORAGE = [
    np.ascontiguousarray,
    np.asfortranarray,
    lambda array: np.flip(np.flip(array).copy()),
    lambda array: np.repeat(array, 3, -1)[..., 1::3],
    lambda array: np.asfortranarray(np.repeat(array, 2, 0))[::2],
    lambda array: array.astype(array.dtype.newbyteorder()),
    lambda array: array.astype(object) if array.dtype.kind == "f" else array,
    lambda array: array.tolist(),
    unaligned,
    field_of_records,
    read_only,
]
SPARSE = [sparse.csr_array, sparse.csr_matrix, sparse.csc_array, sparse.coo_array, sparse.lil_array]
FLOATS, INTEGERS = ["f8", "f8", "f4", "f2", "g"], ["i8", "i4", "i2", "u1", "u8"]
SEEDS = st.integers(0, 2**32).map(np.random.default_rng)


def disguised(data, array, dtypes=FLOATS + INTEGERS, may_be_sparse=False):
    """The same numbers, in any type that holds them and any storage."""
    with np.errstate(all="ignore"):
        exact = [dtype for dtype in dtypes if np.array_equal(array.astype(dtype), array)]
    array = array.astype(data.draw(st.sampled_from(exact)))
    forms = STORAGE + SPARSE * (may_be_sparse and array.dtype != np.float16)
    return data.draw(st.sampled_from(forms))(array)


def numbers(rng, *shape):
    """Eighths or whole numbers, which many types hold, with zeros among them."""
    return rng.integers(-16 * rng.integers(2), 17, shape) / rng.choice([1, 8]) * (rng.random(shape) < 0.8)


def assert_near(found, expected, size):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-11 * size + 1e-25)


def assert_moments(found, q):
    z, size = q - q.mean(0), np.abs(q).max()
    assert_near(found.mean, q.mean(0), size)
    assert_near(found.variance, np.mean(np.sum(z * z, 1)), size**2)
    assert_near(found.covariance, z.T @ z / len(q), size**2)
    assert_near(found.fourth, np.mean(np.sum(z * z, 1) ** 2), size**4)


@fuzz(150)
@given(st.data(), SEEDS, st.sampled_from(LOSSES), st.integers(1, 70), st.integers(1, 35), st.booleans())
def test_a_risk_in_any_storage(data, rng, loss, n, m, intercept):
    labels = 3 if loss == "softmax" else 2
    n = max(n, labels) if loss not in ("quadratic", "huber", "poisson") else n
    X, y, weights = numbers(rng, n, m), rng.permutation(n) % labels, 1.0 + rng.integers(3, size=n)
    w = numbers(rng, *(labels,) * (loss == "softmax"), m + intercept) / 256
    options = {"l2": rng.choice([0, 0.5]), "l1": rng.choice([0, 0.25]), "intercept": intercept}
    q, anchor = (explicit_gradients(X, y, v, loss, sample_weight=weights, **options) for v in (w, -w))
    stored = disguised(data, X, may_be_sparse=True), disguised(data, y)
    risk = fn.LinearRisk(*stored, loss, sample_weight=disguised(data, weights), **options)
    rows, factors, size = rng.integers(n, size=5), numbers(rng, 5), np.abs(q).max() + np.abs(anchor).max()
    point, indices = disguised(data, w), disguised(data, rows, INTEGERS)
    g = pickle.loads(pickle.dumps(risk)).gradients(point)
    assert_near(g.toarray(indices), q[rows], size)
    assert_near(g.norms(), np.linalg.norm(q, axis=1), size)
    assert_near(risk.gradient(point).ravel(), q.mean(0), size)
    assert_near(risk.gradient(point, indices, correction=disguised(data, factors)).ravel(), factors @ q[rows], size)
    assert_near((risk.gradients(point) - risk.gradients(-w)).toarray(), q - anchor, size)
    assert_moments(fn.moments(g, covariance=True, fourth=True), q)
    along = fn.moments_along(risk, disguised(data, np.array([w, -w, w])))
    assert_near(along[1].variance, anchor.var(0).sum(), size**2)
    sampler = fn.WithReplacement(n, int(rng.integers(1, 4)), rng=0)
    assert_near(fn.sgd(risk, point, sampler, 0.5, steps=1).w.ravel(), w.ravel() - q[sampler.draw()].mean(0) / 2, size)


@fuzz(60)
@given(st.data(), SEEDS, st.integers(1, 30), st.integers(1, 9))
def test_ridge_regression_in_any_storage(data, rng, n, m):
    X, y, w = numbers(rng, n, m), numbers(rng, n), numbers(rng, m)
    risk = fn.LinearRisk(disguised(data, X, may_be_sparse=True), disguised(data, y), "quadratic", l2=0.5)
    hessian = 2 * X.T @ X / n + np.eye(m)
    assert_near(risk.value(disguised(data, w)), np.mean((y - X @ w) ** 2) + w @ w / 2, 0)
    assert_near(risk.derivatives(w), 2 * (X @ w - y), 0)
    assert_near(risk.minimize(), np.linalg.solve(hessian, 2 * X.T @ y / n), 100)
    assert_near(risk.constants().delta_risk, np.linalg.eigvalsh(hessian)[-1], 0)


@fuzz(100)
@given(st.data(), SEEDS, st.integers(1, 5), st.integers(1, 10), st.integers(-60, 60))
def test_an_array_of_gradients_in_any_storage_and_units(data, rng, n, m, power):
    q = np.ldexp(numbers(rng, n, m), power * rng.integers(2))
    g, size = disguised(data, q, may_be_sparse=True), int(rng.integers(1, min(n, 3) + 1))
    assert_moments(fn.moments(g, covariance=True, fourth=True), q)
    pieces = [disguised(data, piece, may_be_sparse=True) for piece in np.array_split(q, size)]
    assert_moments(fn.moments(iter(pieces), covariance=True, fourth=True), q)
    weights = np.maximum(rng.integers(5, size=n), np.arange(n) == 0)
    for sampler, outcomes in [
        (fn.WithoutReplacement(n, size), subset_batches(range(n), size)),
        (fn.Importance(disguised(data, weights), size), independent_batches(weights / weights.sum(), size)),
        (fn.Poisson.from_probabilities(disguised(data, weights / 4)), poisson_batches(weights / 4)),
    ]:
        found = fn.noise(g, sampler, covariance=True, fourth=True)
        fields = found.mean, found.second_moment, found.covariance, found.fourth_moment
        for field, expected, order in zip(fields, noise_of(q, outcomes), (1, 2, 2, 4), strict=True):
            assert_near(field, expected, np.abs(q).max() ** order)
    sampler, norms = fn.WithReplacement(n, size, rng=0), np.linalg.norm(q, axis=1)
    measured = fn.simulate(g, sampler, batches=7).mean
    assert_near(measured, q[sampler.draw(7)].mean((0, 1)) - q.mean(0), np.abs(q).max())
    assert_near(fn.optimal_weights(g, mix=0), norms / norms.sum() if norms.any() else np.full(n, 1 / n), 1)


@fuzz(60)
@given(st.data(), SEEDS, st.integers(1, 200), st.integers(0, 5))
def test_draws_do_not_depend_on_how_their_arguments_are_stored(data, rng, n, k):
    weights, labels, rows = 1.0 + rng.integers(9, size=n), rng.integers(3, size=n), rng.integers(n, size=k + 1)
    integer, size = data.draw(st.sampled_from([int, np.uint8, np.int16, np.uint64])), min(n, 3 + k)

    def draws(stored, count):
        weighted = fn.Importance(stored(weights), count(size), rng=0)
        weighted.update(stored(rows, INTEGERS), stored(weights[rows] * 2))
        samplers = [weighted, fn.Stratified(stored(labels), count(size), rng=0)]
        samplers += [kind(count(n), count(size), rng=0) for kind in (fn.WithoutReplacement, fn.Reshuffling, fn.Poisson)]
        return [
            *(as_batches(sampler.draw(count(k))).indices for sampler in samplers),
            *(sampler.correction(stored(rows, INTEGERS)) for sampler in samplers),
            fn.choice(count(n), count(size), replace=False, p=stored(weights), rng=0),
            fn.permutation(stored(weights), rng=0),
            fn.LazyPermutation(count(n), rng=0)[stored(rows, INTEGERS)],
        ]

    plain = draws(lambda array, *_: array, int)
    for found, expected in zip(draws(lambda *given: disguised(data, *given), integer), plain, strict=True):
        assert np.array_equal(found, expected)


X = np.array([[1, 0], [0, 1], [1, 1], [1, -1.0]])
Y, W, P = np.array([1, 0, 0, 1.0]), np.array([0.5, -1]), np.array([0.25, 0.5, 0.75, 1])
RISK = fn.LinearRisk(X, Y, "quadratic", l2=0.5)
STREAM = fn.GaussianRegression(W, [1, 2], 0.5)
FLAGS = {"covariance": True, "fourth": True}


def pairs():
    return fn.Importance(P, 2, rng=0)


def used(sampler):
    """A sampler that was built must work."""
    if sampler.batch_size > 10**6:
        return None
    rows = sampler.draw()
    assert ((rows >= 0) & (rows < sampler.n)).all()
    return sampler.correction(rows), fn.noise(X, sampler, **FLAGS)


def evaluated(risk):
    w = np.full(risk.w_shape, 0.5)
    found = [risk.value(w), risk.gradient(w), fn.moments(risk.gradients(w), **FLAGS), risk.minimize()]
    return found if getattr(risk, "loss", None) == "poisson" else [*found, risk.constants()]


def then(after, call):
    return lambda **arguments: after(call(**arguments))


def changed(method):
    def call(**arguments):
        sampler = pairs()
        before = pickle.dumps(sampler)
        try:
            result = getattr(sampler, method)(**arguments)
        except (TypeError, ValueError):
            assert pickle.dumps(sampler) == before
            raise
        return result, used(sampler)

    return call


def estimated(small, big, **arguments):
    estimator = fn.NoiseScaleEstimator(**arguments)
    estimator.update(3.0, 1.0)
    estimator.update(small, big)
    return estimator.estimate()


def descended(**arguments):
    runs = fn.sgd(**arguments)
    return runs, runs.msd, runs.excess_risk


SIZES, PENALTIES = {"n": 4, "batch_size": 2, "rng": 0}, {"l2": 0.5, "l1": 0.0}
DATA = {"X": X, "y": Y, **PENALTIES, "intercept": False, "sample_weight": P, "classes": None, "huber_delta": 1.0}
BATCH = {"w": W, "indices": np.array([0, 3]), "correction": W, "out": None}
# Each call, with arguments that it accepts.
CALLS = {
    **{kind.__name__: (then(used, kind), SIZES) for kind in (fn.WithReplacement, fn.WithoutReplacement, fn.Poisson)},
    "Reshuffling": (then(used, fn.Reshuffling), {**SIZES, "drop_last": False}),
    "Importance": (then(used, fn.Importance), {"weights": P, "batch_size": 2}),
    "from_probabilities": (then(used, fn.Poisson.from_probabilities), {"pi": P}),
    "Stratified": (then(used, fn.Stratified), {"labels": Y, "batch_size": 2, "allocation": np.array([1, 1])}),
    "Streaming": (lambda batch_size: fn.noise(STREAM.gradients(W), fn.Streaming(batch_size)), {"batch_size": 2}),
    "draw": (changed("draw"), {"k": 2, "out": None}),
    **{name: (changed(name), {"t": 2}) for name in ("batch", "seek")},
    "spawn": (changed("spawn"), {"k": 2}),
    "correction": (changed("correction"), {"indices": np.array([0, 3])}),
    "update": (changed("update"), {"indices": np.array([0, 3]), "weights": P[:2]}),
    "load_state_dict": (lambda **state: changed("load_state_dict")(state=state), pairs().state_dict()),
    # These hand back the caller's own entries, which may be NaN.
    "choice": (then(np.shape, fn.choice), {"n": 4, "size": 2, "replace": False, "p": P, "rng": 0}),
    "permutation": (then(np.shape, fn.permutation), {"n": 4, "rng": 0}),
    "LazyPermutation": (lambda n, where: fn.LazyPermutation(n)[where], {"n": 4, "where": np.array([0, 3])}),
    **{f"LinearRisk-{loss}": (then(evaluated, fn.LinearRisk), {**DATA, "loss": loss}) for loss in LOSSES},
    "value": (RISK.value, {"w": W}),
    "gradient": (RISK.gradient, BATCH),
    "derivatives": (RISK.derivatives, {"w": W, "indices": np.array([0, 3])}),
    "gradients": (
        lambda w, indices: (RISK.gradients(w).norms(), RISK.gradients(w).toarray(indices)),
        {"w": W, "indices": None},
    ),
    "minimize": (RISK.minimize, {"tol": 1e-8, "max_iter": 9}),
    "GaussianRegression": (
        then(evaluated, fn.GaussianRegression),
        {"w_true": W, "covariance": np.eye(2), "noise_std": 0.5, **PENALTIES},
    ),
    "GaussianClassification": (
        then(evaluated, fn.GaussianClassification),
        {"w_true": W, "covariance": P[:2], "loss": "logistic", **PENALTIES},
    ),
    "AdditiveNoise": (then(evaluated, fn.AdditiveNoise), {"risk": RISK, "noise_std": 0.5}),
    "stream-gradient": (STREAM.gradient, BATCH),
    "additive-gradient": (fn.AdditiveNoise(RISK, 1).gradient, BATCH),
    "sample": (then(lambda risk: risk.gradient(W, [0]), STREAM.sample), {"n": 4, "rng": 0}),
    "moments": (fn.moments, {"g": X, **FLAGS}),
    "moments_along": (fn.moments_along, {"risk": RISK, "points": X}),
    "noise": (fn.noise, {"g": X, "sampler": pairs(), **FLAGS}),
    "simulate": (fn.simulate, {"g": X, "sampler": pairs(), "batches": 3, **FLAGS}),
    "verify": (fn.verify, {"g": X, "sampler": fn.WithoutReplacement(4, 2, rng=0), "batches": 3}),
    "optimal_weights": (fn.optimal_weights, {"g": X, "mix": 0.5}),
    "optimal_poisson": (fn.optimal_poisson, {"g": X, "batch_size": 2, "mix": 0.5}),
    "neyman_allocation": (fn.neyman_allocation, {"g": X, "labels": Y, "batch_size": 3}),
    "control_variate": (fn.control_variate, {"g": X, "anchor": X[::-1]}),
    "estimate_noise_scale": (fn.estimate_noise_scale, {"chunks": np.tile(X, (9, 1)), "population": 99, "level": 0.9}),
    "NoiseScaleEstimator": (estimated, {"small": 4.0, "big": 1.5, "small_batch": 2, "big_batch": 8}),
    "interpolation_step": (
        fn.interpolation_step,
        {"risk": fn.LinearRisk(X, X @ W, "quadratic"), "sampler": fn.WithReplacement(4, 2), "pl_constant": 1.0},
    ),
    "bound": (fn.bound, {"risk": RISK, "sampler": pairs()}),
    "verify_bounds": (fn.verify_bounds, {"risk": RISK, "sampler": pairs()}),
    "steady_state": (fn.steady_state, {"risk": RISK, "sampler": pairs(), "step": 0.01}),
    "recommend": (fn.recommend, {"risk": RISK, "excess_risk": 0.01, "w0": W, "batch_sizes": np.array([1, 2])}),
    "sgd": (
        descended,
        {"risk": RISK, "w0": W, "sampler": pairs(), "step": 0.1, "steps": 3, "runs": 2, "record_every": 2},
    ),
    "Decaying": (then(lambda steps: steps(np.arange(9)), fn.Decaying), {"step": 0.1, "offset": 1.0, "power": 1.0}),
    "EpochDoubling": (then(lambda steps: steps(np.arange(9)), fn.EpochDoubling), {"step": 0.1, "first_epoch": 2}),
    "sweep": (lambda grid, rng: len(fn.sweep(lambda **_: {}, grid, rng=rng)), {"grid": {"a": [1]}, "rng": 0}),
    "noise_sweep": (fn.noise_sweep, {"risk": RISK, "w": W, "batch_sizes": np.array([1, 2]), "mix": 0.5}),
}
EXTREMES = [0.0, -1.0, 0.5, 5e-324, 1e-300, 1e-160, 1e80, 1e160, -1e300, 1.7e308, np.inf, -np.inf, np.nan]
# No count between 9 and 2^63 is here, as it would be valid and take too long.
STRANGERS = [None, True, "2", b"2", 1j, (), {}, [None], [[1], [1, 2]], object(), 0, 1, 9, -1, 2**63, -(2**70), 10**400]
STRANGERS += [np.array(2), np.empty((0, 2)), np.ones((2, 2, 2)), np.array(["a", "b"]), np.ma.array([1, 2]), X, W]
DAMAGE = [
    lambda array: array[1:],
    lambda array: array[None],
    lambda array: array[..., None],
    lambda array: array[..., :0],
    lambda array: array.T,
    lambda array: -array,
    lambda array: array * 0,
    lambda array: array + 1j,
    lambda array: array.astype("m8[s]"),
    lambda array: array.astype(str),
    lambda array: array.astype(bool),
    lambda array: sparse.csr_array(np.atleast_2d(array)),
]


def spoiled(value):
    """What to pass in place of `value`."""
    others = STRANGERS + EXTREMES
    if isinstance(value, np.ndarray):
        others += [damage(value) for damage in DAMAGE]
        for factor, place in itertools.product(EXTREMES, (0, -1, slice(None))):
            others.append(value.astype(float))
            with np.errstate(all="ignore"):
                others[-1].flat[place] *= factor
    return others


def has_nan(result):
    if dataclasses.is_dataclass(result):
        result = [value for name, value in vars(result).items() if name[0] != "_"]
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, (list, tuple)):
        return any(map(has_nan, result))
    return isinstance(result, (float, np.ndarray)) and bool(np.any(result != result))


def is_deliberate(error):
    """Whether a `raise` of the package made it. NumPy's accidental errors name no argument."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    if place.filename.endswith(".pyx"):
        # An installed package has no source to look at.
        line = linecache.getline(str(Path(fn.__file__).parents[1] / place.filename), place.lineno) or "raise "
        return place.filename.startswith("fastnoise") and line.lstrip().startswith("raise ")
    return Path(fn.__file__).parent in Path(place.filename).parents and place.line.startswith("raise ")


def assert_refused_or_numbers(name, changes):
    call, valid = CALLS[name]
    try:
        result = call(**valid | changes)
    except (TypeError, ValueError) as error:
        if not is_deliberate(error):
            raise
        return
    assert not has_nan(result), changes
    read = [value for key, value in changes.items() if valid[key] is not True and valid[key] is not False]
    assert name in ("choice", "permutation") or not has_nan(read), changes


@pytest.mark.parametrize("name", CALLS)
def test_each_spoiled_argument_is_refused_or_gives_numbers(name):
    call, valid = CALLS[name]
    assert not has_nan(call(**valid))
    for key, value in valid.items():
        for other in spoiled(value):
            assert_refused_or_numbers(name, {key: other})


@fuzz(1000)
@given(st.data(), st.sampled_from(list(CALLS)))
def test_several_spoiled_arguments_in_any_storage(data, name):
    valid, changes = CALLS[name][1], {}
    for key in data.draw(st.lists(st.sampled_from(list(valid)), min_size=2, max_size=3)):
        other = data.draw(st.sampled_from(spoiled(valid[key])))
        is_array = type(other) is np.ndarray and other.ndim
        changes[key] = data.draw(st.sampled_from(STORAGE))(other) if is_array else other
    assert_refused_or_numbers(name, changes)
