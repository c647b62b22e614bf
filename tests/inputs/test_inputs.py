"""The forms that X comes in: read in place, converted, or refused."""

import os
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import fastnoise as fn

from ..support.processes import measures_memory
from ..support.reference import LAYOUTS, assert_close, explicit_gradients, problem

X, Y, W = problem("logistic", 50, 6)
X = np.round(4 * X)
X[[0, 17, 49]] = 0


def scrambled(copies):
    """CSR with each row's entries reversed, and split into `copies` equal parts."""
    rows, columns = np.nonzero(X[:, ::-1])
    parts = np.repeat(X[rows, 5 - columns] / copies, copies), np.repeat(5 - columns, copies)
    return sparse.csr_array((*parts, copies * np.searchsorted(rows, np.arange(51))), X.shape)


def misaligned():
    return np.frombuffer(b"\0" + X.tobytes(), offset=1).reshape(X.shape)


FORMS = {
    "integers": lambda: X.astype(np.int8),
    "half": lambda: X.astype(np.float16),
    "long": lambda: X.astype(np.longdouble),
    "big-endian": lambda: X.astype(">f8"),
    "misaligned": misaligned,
    "list": X.tolist,
    "matrix": lambda: sparse.csr_matrix(X).todense(),
    "frame": lambda: pd.DataFrame(X).astype({0: int, 1: "Float64", 2: np.float32}),
    "unsorted": lambda: scrambled(1),
    "duplicates": lambda: scrambled(2),
    "sparse integers": lambda: sparse.csr_matrix(X.astype(np.int8)),
    **{name: lambda name=name: sparse.csr_array(X).asformat(name) for name in ("csc", "coo", "lil", "dok", "bsr")},
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_give_the_dense_answer_and_stay_as_they_were(form):
    matrix = FORMS[form]()
    before = pickle.dumps(matrix)
    g, q = fn.LinearRisk(matrix, Y, "logistic").gradients(W), explicit_gradients(X, Y, W, "logistic")
    assert_close(g.norms(), np.linalg.norm(q, axis=1))
    assert_close(fn.moments(g, covariance=True).covariance, np.cov(q.T, bias=True))
    assert_close(fn.moments(matrix).variance, X.var(0).sum())
    if hasattr(matrix, "indices"):
        np.testing.assert_array_equal(matrix.indices, pickle.loads(before).indices)
        np.testing.assert_array_equal(matrix.data, pickle.loads(before).data)


def test_duplicates_of_small_integers_do_not_wrap():
    matrix = sparse.coo_array((np.int8([100, 100]), ([0, 0], [0, 0])), (2, 1))
    assert fn.moments(matrix).mean.tolist() == [100]


def test_a_matrix_without_entries():
    risk = fn.LinearRisk(sparse.csr_array((4, 300)), [1, 2, 3, 6], "quadratic", intercept=True)
    found = fn.moments(risk.gradients(np.zeros(301)), covariance=True, fourth=True)
    assert (found.variance, found.covariance.sum(), risk.minimize()[-1]) == pytest.approx((14, 14, 3))


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (X + 0j, "complex"),
        (sparse.csr_array(X + 0j), "complex"),
        (sparse.csc_array(X + 0j), "complex"),
        (np.ma.masked_equal(X, 0), "masked"),
        (list(np.ma.masked_equal(X, 0)), "masked"),
        (X.astype(str), "text"),
        (X[:, 0], "two-dimensional"),
        (X[:, :0], "empty"),
        ([[1, 2], [3]], "not an array"),
        (None, "None"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_real_matrix_is_refused(matrix, message):
    for call in (fn.moments, lambda rows: fn.LinearRisk(rows, Y, "logistic")):
        with pytest.raises((TypeError, ValueError), match=message):
            call(matrix)


@pytest.mark.parametrize("layout", ["csr", "csr32-wide-indices"])
@pytest.mark.parametrize(
    ("field", "value"), [("indices", 6), ("indices", -1), ("indices", 2**31 - 1), ("indptr", -5), ("indptr", 10**6)]
)
def test_a_corrupt_sparse_matrix_is_an_error(layout, field, value):
    matrix = LAYOUTS[layout](X)
    risk = fn.LinearRisk(matrix, Y, "logistic")
    getattr(matrix, field)[20] = value
    for call, *arguments in [
        (fn.LinearRisk, matrix, Y, "logistic"),
        (risk.gradient, W),
        (risk.gradient, W, np.arange(50)),
        (risk.minimize,),
        (fn.moments, risk.gradients(W)),
    ]:
        with pytest.raises(ValueError, match="out of range"):
            call(*arguments)


@pytest.mark.parametrize(("kind", "field"), [("csc", "indices"), ("coo", "row"), ("coo", "col"), ("bsr", "indices")])
def test_other_corrupt_formats_are_refused_before_they_are_converted(kind, field):
    matrix = sparse.csr_array(X).asformat(kind)
    getattr(matrix, field)[3] = 10**9
    with pytest.raises(ValueError, match="not a valid sparse matrix"):
        fn.moments(matrix)


def test_w_is_copied_and_a_failed_call_leaves_out_alone():
    w, out = W.copy(), np.ones(6)
    g = fn.LinearRisk(X, Y, "logistic").gradients(w)
    w += 1
    assert_close(g.toarray(), explicit_gradients(X, Y, W, "logistic"))
    with pytest.raises(ValueError, match="overflows"):
        fn.LinearRisk(X, Y, "poisson").gradient(1e4 * W, out=out)
    assert out.tolist() == [1] * 6


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_memmap_is_read_in_place_and_pickled_by_reference(tmp_path, order, dtype):
    data, y, w = problem("logistic", 2000, 40)
    np.save(tmp_path / "X.npy", np.asarray(data, dtype, order))
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    for view in (np.s_[:, :], np.s_[1500:100:-2, 3:]):
        risk = fn.LinearRisk(mapped[view], y[view[0]], "logistic", l2=0.1)
        assert np.shares_memory(risk.X, mapped)
        stored = pickle.dumps(risk.gradients(w[view[1]]))
        assert len(stored) < mapped[view].nbytes / 10
        expected = explicit_gradients(data[view], y[view[0]], w[view[1]], "logistic", l2=0.1)
        assert_close(pickle.loads(stored).toarray(), expected)


def test_a_changed_file_is_not_mistaken_for_the_memmap(tmp_path):
    path = tmp_path / "X.npy"
    np.save(path, X)
    private = np.load(path, mmap_mode="c")
    private[:] = 1
    assert pickle.loads(pickle.dumps(fn.LinearRisk(private, Y, "logistic"))).X.min() == 1
    stored = pickle.dumps(fn.LinearRisk(np.load(path, mmap_mode="r"), Y, "logistic"))
    np.save(tmp_path / "other.npy", X + 1)
    (tmp_path / "other.npy").replace(path)
    with pytest.raises(ValueError, match="no longer holds"):
        pickle.loads(stored)


def wide_matrix(width):
    rng = np.random.default_rng(0)
    columns = np.sort(rng.choice(width, 50, replace=False))
    small = rng.normal(size=(40, 50)) * (rng.random((40, 50)) < 0.2)
    rows, places = np.nonzero(small)
    return small, sparse.csr_array((small[rows, places], (rows, columns[places])), (40, width))


def test_a_covariance_that_cannot_fit_is_refused_before_any_row_is_read():
    matrix = wide_matrix(3_000_000)[1]
    matrix.data[0] = np.nan
    for call in (fn.moments, lambda g, **options: fn.noise(g, fn.Poisson(40, 3), **options)):
        with pytest.raises(fn.TooLargeError, match="3000000 x 3000000"):
            call(matrix, covariance=True)
    with pytest.raises(fn.TooLargeError):
        fn.moments(np.broadcast_to(np.int8(1), (10**7, 10**7)))


@pytest.mark.parametrize("dense", [False, True])
def test_wide_fourth_moments_form_no_square_matrix(dense):
    small, matrix = wide_matrix(8000 if dense else 200_000)
    matrix, weights = matrix.toarray() if dense else matrix, np.arange(1, 41) / 41
    samplers = [fn.WithReplacement(40, 5), fn.WithoutReplacement(40, 5), fn.Importance(weights, 5)]
    samplers += [fn.Poisson.from_probabilities(weights), fn.Stratified(np.arange(40) % 2, 6), fn.Reshuffling(40, 5)]
    tracemalloc.start()
    try:
        found = [fn.noise(matrix, sampler, fourth=True).fourth_moment for sampler in samplers]
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
    assert_close(found, [fn.noise(small, sampler, fourth=True).fourth_moment for sampler in samplers])


PEAK_MEMORY = """
import sys
import numpy as np, scipy.optimize, scipy.sparse, fastnoise as fn

def peak():
    return 1024 * int(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])

def work(X):
    n = X.shape[0]
    risk, w = fn.LinearRisk(X, np.arange(n) % 2, "logistic", intercept=True), np.full(X.shape[1] + 1, 0.01)
    g = risk.gradients(w)
    risk.value(w), risk.gradient(w), g.norms(), fn.moments(X), fn.moments(g - risk.gradients(-w))
    fn.moments(g, covariance=True, fourth=True), fn.noise(g, fn.Importance(np.arange(n), 8))

def csr(dtype, index):
    arrays = np.ones(n * m, dtype), np.tile(np.arange(m, dtype=index), n), np.arange(n + 1, dtype=index) * m
    X = scipy.sparse.csr_array((n, m))
    X.data, X.indices, X.indptr = arrays
    return X

def mapped():
    np.save(sys.argv[1], np.ones((n, m), np.float32))
    X = np.load(sys.argv[1], mmap_mode="r")
    X.sum()
    return X

n, m = 100_000, 120
work(np.ones((2000, m)))
makers = [lambda t=t, o=o: np.ones((n, m), t, o) for t in "fd" for o in "CF"]
makers.append(lambda: np.ones((n, 2 * m))[::-1, ::2])
for make in [*makers, mapped, lambda: csr("d", np.int32), lambda: csr("f", np.int64)]:
    X = make()
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = peak()
    work(X)
    print((peak() - before) / (n * m * X.dtype.itemsize))
    del X
"""


@measures_memory
def test_peak_memory_stays_far_below_the_size_of_x(tmp_path):
    command = [sys.executable, "-c", PEAK_MEMORY, str(tmp_path / "X.npy")]
    shares = [float(line) for line in subprocess.check_output(command, text=True).split()]
    assert len(shares) == 8
    assert max(shares) < 0.25, shares


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("where", [(slice(None), 1), (501, 77)])
def test_any_change_to_a_mapped_file_is_noticed(tmp_path, order, where):
    path = tmp_path / "X.npy"
    np.save(path, np.ones((1000, 100), order=order))
    stored = pickle.dumps(fn.LinearRisk(np.load(path, mmap_mode="r"), np.zeros(1000), "quadratic"))
    os.utime(path, (1, 1))
    assert pickle.loads(stored).value(np.ones(100)) == 100**2
    np.load(path, mmap_mode="r+")[where] *= 2
    with pytest.raises(ValueError, match="no longer holds the array"):
        pickle.loads(stored)


def test_a_file_replaced_before_pickling_is_noticed(tmp_path):
    for name, entry in (("X.npy", 1), ("new.npy", 2)):
        np.save(tmp_path / name, np.where(np.arange(100) == 1, entry, np.ones((1000, 100))))
    risk = fn.LinearRisk(np.load(tmp_path / "X.npy", mmap_mode="r"), np.zeros(1000), "quadratic")
    os.replace(tmp_path / "new.npy", tmp_path / "X.npy")
    with pytest.raises(ValueError, match="no longer holds the array"):
        pickle.loads(pickle.dumps(risk))
