import inspect
import os
import pickle
import signal
import time
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from scipy import sparse

import fastnoise as fn
from fastnoise._core.runtime.parallel import thread_count
from fastnoise.integrations.dask import distribute

from ..support import reference
from ..support.reference import assert_close

X, Y, W = reference.problem("logistic", 100, 4)

CHUNKINGS = {
    "one": lambda a: da.from_array(a, -1),
    "single rows": lambda a: da.from_array(a, (1, -1)),
    "tiles": lambda a: da.from_array(a, (30, 3)),
    "columns": lambda a: da.from_array(a, (-1, 1)),
    "empty chunks": lambda a: da.from_array(a, ((0, 40, 0, 0, 60, 0), -1)),
    "empty tiles": lambda a: da.from_array(a, ((0, 40, 0, 60), (1, 0, 3))),
    "unknown sizes": lambda a: da.from_array(np.vstack([a, a]), (35, 2))[da.arange(200, chunks=35) < 100],
    "sparse": lambda a: da.from_array(a, (30, -1)).map_blocks(sparse.csr_matrix),
    "sparse tiles": lambda a: da.from_array(a, (30, 3)).map_blocks(sparse.csr_matrix),
}


def assert_moments(found, q):
    z = q - q.mean(0)
    assert found.n == len(q)
    assert_close(found.mean, q.mean(0))
    assert_close(found.variance, np.mean(np.sum(z**2, 1)))
    if found.covariance is not None:
        assert_close(found.covariance, z.T @ z / len(q))
    if found.fourth is not None:
        assert_close(found.fourth, np.mean(np.sum(z**2, 1) ** 2))


@pytest.mark.parametrize("chunking", CHUNKINGS)
def test_any_chunking(chunking):
    chunks = CHUNKINGS[chunking](X)
    before = chunks.chunks
    found = fn.moments(chunks, covariance=True, fourth=True)
    assert found.covariance is not None and found.fourth is not None
    assert_moments(found, X)
    labels = da.from_array(np.tile(Y, 2), 17)[da.arange(200, chunks=17) >= 100]
    risk = fn.LinearRisk(chunks, labels, "logistic")
    assert_moments(fn.moments(risk.gradients(W)), reference.explicit_gradients(X, Y, W, "logistic"))
    assert chunks.chunks is before


@pytest.mark.parametrize("loss", reference.LOSSES)
def test_labels_and_weights_are_global(loss):
    X, y, w = reference.problem(loss, 90, 3, intercept=True)
    y = np.sort(y)  # so that most chunks hold one class
    weights = np.maximum(np.arange(90.0) - 20, 0)  # and two chunks no weight
    options = {"l2": 0.1, "l1": 0.05, "intercept": True}
    risk = fn.LinearRisk(da.from_array(X, (10, 2)), y, loss, sample_weight=da.from_array(weights, 7), **options)
    q, other = (reference.explicit_gradients(X, y, v, loss, sample_weight=weights, **options) for v in (w, -w))
    assert isinstance(risk, fn.Risk) and (risk.n, risk.w_shape, risk.l2) == (90, w.shape, 0.1)
    found = fn.moments(risk.gradients(w), fourth=True)
    assert found.covariance is None and found.fourth is not None
    assert_moments(found, q)
    assert_moments(fn.moments(risk.gradients(w) - risk.gradients(-w)), q - other)
    assert_moments(fn.moments_along(risk, [w, -w])[1], other)
    assert_close(risk.gradient(w), q.mean(0).reshape(w.shape))
    assert_close(risk.gradients(w).norms(), np.linalg.norm(q, axis=1))
    assert_close(risk.value(w), fn.LinearRisk(X, y, loss, sample_weight=weights, **options).value(w))


@pytest.mark.filterwarnings("ignore:Dask currently has limited support")
def test_text_labels_dataframes_and_pickles():
    import dask.dataframe as dd
    import pandas as pd

    frame = dd.from_pandas(pd.DataFrame(X, columns=list("abcd")).assign(label=np.where(Y, "yes", "no")), 3)
    risk = fn.LinearRisk(frame[list("abcd")], frame["label"], "logistic")
    assert risk.classes.tolist() == ["no", "yes"]
    expected = reference.explicit_gradients(X, Y, W, "logistic")
    assert_moments(fn.moments(pickle.loads(pickle.dumps(risk)).gradients(W)), expected)
    swapped = fn.LinearRisk(da.from_array(X, 30), Y[:, None], "logistic", classes=[1, 0])
    out = np.empty(4)
    assert swapped.gradient(-W, out=out) is out
    assert_close(out, -expected.mean(0))


def test_the_signature_is_the_constructors():
    assert (
        list(inspect.signature(fn.LinearRisk).parameters.values())
        == list(inspect.signature(fn.LinearRisk.__init__).parameters.values())[1:]
    )
    assert fn.LinearRisk(X=da.from_array(X, 30), y=Y, loss="hinge").n == 100


LOSS_OBJECTS = {
    "gamma": (fn.Tweedie(2), lambda m, y: 1 - y * np.exp(-m)),
    "quantile": (fn.Quantile(0.3), lambda m, y: (m > y) - 0.3),
    "own": (
        fn.Loss(lambda m, y: (m - np.log(y)) ** 4, lambda m, y: 4 * (m - np.log(y)) ** 3),
        lambda m, y: 4 * (m - np.log(y)) ** 3,
    ),
}


@pytest.mark.parametrize("name", LOSS_OBJECTS)
@pytest.mark.parametrize("chunked", [False, True])
def test_loss_objects_and_offsets(name, chunked, client):
    (loss, slope), y, offset = LOSS_OBJECTS[name], np.linspace(0.5, 3, 100), np.sin(np.arange(100))
    risk = fn.LinearRisk(da.from_array(X, 30), y, loss, offset=da.from_array(offset, 7) if chunked else offset)
    q, other = (slope(X @ w + offset, y)[:, None] * X for w in (W, -W))
    assert risk.loss is loss
    with dask.config.set(scheduler=client if chunked else "threads"):
        assert_moments(fn.moments(risk.gradients(W) - risk.gradients(-W)), q - other)
        assert_close(fn.AdditiveNoise(risk, 0.0).gradient(W, [5]), q.mean(0))


def test_an_error_in_a_loss_reaches_the_caller():
    class Refusal(ValueError):
        def __init__(self, code, place):
            super().__init__(f"{code} at {place}")

    def slope(margin, y):
        raise Refusal(3, "home")

    with pytest.raises(Refusal, match="3 at home"):
        fn.LinearRisk(da.from_array(X, 30), Y, fn.Loss(derivative=slope)).gradient(W)


def test_a_large_offset_costs_no_accuracy():
    q = 2.0**30 + np.round(X * 1024) / 1024
    assert fn.moments(da.from_array(q, 7)).variance == pytest.approx((q - 2.0**30).var(0).sum(), rel=1e-13)


def test_noise_and_noise_sweeps(tmp_path):
    risk, local = fn.LinearRisk(da.from_array(X, 30), Y, "hinge"), fn.LinearRisk(X, Y, "hinge")
    sampler = fn.WithoutReplacement(100, 8)
    found, expected = (fn.noise(r.gradients(W), sampler, fourth=True) for r in (risk, local))
    assert_close(found.fourth_moment, expected.fourth_moment)
    options = {"batch_sizes": [1, 9], "schemes": ["poisson", "reshuffling"]}
    table = fn.noise_sweep(risk, [W, -W], path=tmp_path / "f", **options)
    assert_close(table["exact"], fn.noise_sweep(local, [W, -W], **options)["exact"])
    same, other = (fn.LinearRisk(da.from_array(X, 30, name=False) * k, Y, "hinge") for k in (1, 2))
    assert fn.noise_sweep(same, [W, -W], path=tmp_path / "f", **options) == table
    with pytest.raises(ValueError, match="differ in risk and its data"):
        fn.noise_sweep(other, [W, -W], path=tmp_path / "f", **options)


@pytest.mark.parametrize(
    "call",
    [
        lambda risk, g: np.asarray(g),
        lambda risk, g: g.toarray([0]),
        lambda risk, g: g @ W,
        lambda risk, g: Y @ g,
        lambda risk, g: fn.Gradients.from_derivatives(risk.X, Y),
        lambda risk, g: risk.gradient(W, [0]),
        lambda risk, g: risk.derivatives(W),
        lambda risk, g: risk.minimize(),
        lambda risk, g: fn.sgd(risk, W, fn.WithReplacement(100, 2), 0.1, steps=2),
        lambda risk, g: fn.bound(risk, fn.WithReplacement(100, 2)),
        lambda risk, g: risk.constants(),
        lambda risk, g: fn.simulate(g, fn.WithReplacement(100, 2), batches=5),
        lambda risk, g: fn.verify(g, fn.WithReplacement(100, 2)),
        lambda risk, g: fn.noise(g, fn.Importance(np.ones(100), 2)),
        lambda risk, g: fn.noise(g, fn.Stratified(Y, 2)),
        lambda risk, g: fn.noise(g, fn.Poisson(100, 2), fourth=True),
        lambda risk, g: fn.noise_sweep(risk, W, batch_sizes=2, batches=5),
    ],
)
def test_what_needs_single_rows_is_refused(call):
    risk = fn.LinearRisk(da.from_array(X, 30), Y, "logistic", l2=0.1)
    with pytest.raises((TypeError, ValueError), match="in Dask chunks"):
        call(risk, risk.gradients(W))


def spoiled(array, value):
    array = array.astype(float)
    array[[47, 95]] = value
    return da.from_array(array, 10)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": spoiled(X, np.nan)}, "X has NaN in row 47, column 0"),
        ({"X": da.zeros((0, 4))}, "X is empty"),
        ({"X": da.zeros(100)}, "two-dimensional"),
        ({"y": spoiled(Y, np.nan)}, r"y\[47\] is NaN"),
        ({"y": spoiled(Y, np.nan), "loss": "huber"}, r"y\[47\] is NaN"),
        ({"y": spoiled(Y, 5), "classes": [0, 1]}, r"y\[47\] is 5"),
        ({"y": np.arange(100) // 40}, "3 labels"),
        ({"y": np.ones(100)}, "only the label"),
        ({"y": Y[1:]}, "X has 100 rows"),
        ({"sample_weight": spoiled(Y, -1)}, r"sample_weight\[47\] is negative"),
        ({"sample_weight": np.zeros(100)}, "all zero"),
        ({"offset": spoiled(Y, np.nan)}, r"offset\[47\] is NaN"),
        ({"offset": Y[1:]}, "offset has shape"),
        ({"offset": Y, "loss": "softmax"}, "cancel from softmax"),
        ({"l2": -1}, "l2 must be"),
    ],
)
def test_bad_input_names_the_first_row_of_the_whole(change, message):
    with pytest.raises(ValueError, match=message):
        risk = fn.LinearRisk(**{"X": da.from_array(X, 10), "y": Y, "loss": "logistic"} | change)
        fn.moments(risk.gradients(W))


def generated(n):
    return fn.GaussianRegression(np.ones(3), np.eye(3), 0.5, l2=0.1).sample(n, rng=0)


def test_a_generated_risk_splits_by_row_range():
    risk, w = generated(1000), np.zeros(3)
    assert_moments(fn.moments(distribute(risk, chunk_rows=33).gradients(w), fourth=True), risk.gradients(w).toarray())
    assert distribute(generated(10**15)).n == 10**15
    with pytest.raises(fn.TooLargeError, match="chunk_rows"):
        distribute(generated(10**15), chunk_rows=1)
    with pytest.raises(TypeError, match="generated rows"):
        distribute(fn.LinearRisk(X, Y, "hinge"))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    # Without OMP_NUM_THREADS=1, which Dask would set, the workers' thread count is up to fastnoise.
    with (
        dask.config.set({"distributed.nanny.pre-spawn-environ.OMP_NUM_THREADS": 2}),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path_factory.mktemp("dask"),
            silence_logs=50,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def die_once(marker, parent):
    """Kill the worker process that first gets here."""
    if os.getpid() != parent and not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)


def test_moments_survive_a_killed_worker(client, tmp_path):
    parent = os.getpid()

    def load(block, block_id=None):
        if block_id[0] == 20:
            die_once(tmp_path / "killed", parent)
        return block

    chunks = da.random.default_rng(0).normal(size=(40_000, 4), chunks=(1000, 4))
    chunks = chunks.map_blocks(load, meta=np.empty((0, 0)))
    g = fn.LinearRisk(chunks, chunks[:, 0], "huber").gradients(W)
    split = distribute(generated(10**6), chunk_rows=50_000).gradients(np.zeros(3))
    expected = [fn.moments(each, covariance=True) for each in (g, split)]
    with dask.config.set(scheduler=client):
        found = [fn.moments(each, covariance=True) for each in (g, split)]
    assert (tmp_path / "killed").exists()
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.variance == theirs.variance and np.array_equal(ours.covariance, theirs.covariance)


def test_a_sweep_survives_a_killed_worker(client, tmp_path):
    parent = os.getpid()

    def point(n, rng):
        if n == 5:
            die_once(tmp_path / "killed", parent)
        time.sleep(0.01)
        return {"variance": fn.moments(rng.normal(size=(n, 2))).variance, "threads": thread_count()}

    table = fn.sweep(point, {"n": range(1, 12)}, executor=client.get_executor(), path=tmp_path / "f", rng=0)
    with fn.threads(1):
        assert (tmp_path / "killed").exists() and table == fn.sweep(point, {"n": range(1, 12)}, rng=0)


def test_dask_neither_merges_repeated_points_nor_changes_a_noise_sweep(client):
    table = fn.sweep(lambda a: {"x": os.urandom(8)}, {"a": [1, 1, 1]}, executor=client.get_executor())
    assert len(set(table["x"])) == 3
    options = {"sizes": [100, 1000], "batch_sizes": [2, 8], "batches": 100, "rng": 0}
    found = fn.noise_sweep(generated, np.zeros(3), executor=client.get_executor(), **options)
    assert found == fn.noise_sweep(generated, np.zeros(3), **options)
    with pytest.raises(TypeError, match="get_executor"):
        fn.sweep(dict, {"a": [1]}, executor=client)


def test_a_chunk_gets_one_thread(monkeypatch):
    monkeypatch.setattr(
        "fastnoise.gradients.statistics.measure", lambda *args: fn.Moments(1, np.ones(1), thread_count())
    )
    with fn.threads(2), dask.config.set(scheduler="synchronous"):
        assert fn.moments(da.from_array(X, 50)).variance == 1


@pytest.fixture
def frame():
    import dask.dataframe as dd
    import pandas as pd

    rng = np.random.default_rng(0)
    a = rng.normal(size=4000)
    return dd.from_pandas(pd.DataFrame({"a": a, "y": a, "weight": a * a, "key": rng.integers(0, 40, 4000)}), 8)


REORDERINGS = {
    "shuffle": lambda t: t.shuffle("key"),
    "merge": lambda t: t.merge(t[["key"]].drop_duplicates(split_out=4), on="key", broadcast=False),
    "sort": lambda t: t.sort_values("key"),
    "filtered shuffle": lambda t: (s := t.shuffle("key"))[s.key > 30],
    "unseeded sample": lambda t: t.map_partitions(lambda part: part.sample(frac=1)),
}


@pytest.mark.parametrize("name", REORDERINGS)
def test_columns_of_a_reordered_frame_stay_together(frame, name):
    t = REORDERINGS[name](frame)
    a = t["a"].compute().to_numpy()
    risk = fn.LinearRisk(t[["a"]] * 1, t["y"] + 0, "quadratic", sample_weight=t["weight"])
    assert risk.value([1]) == 0 and risk.feature_names == ["a"]
    assert_close(risk.value([0]), np.sum(a**4) / np.sum(a**2))
    joined = t.to_dask_array()
    assert fn.LinearRisk(joined[:, :1], joined[:, 1], "quadratic").value([1]) == 0


@pytest.mark.parametrize(
    "split",
    [
        lambda t: (t[["a"]], t["y"].compute().to_numpy()),
        lambda t: (t[["a"]].to_dask_array(), t["y"].to_dask_array()),
        lambda t: (t[["a"]], t["y"].repartition(npartitions=3)),
    ],
)
def test_parts_of_a_shuffled_frame_that_dask_would_compute_apart_are_refused(frame, split):
    with pytest.raises(ValueError, match=r"X and y cannot be paired.*persist"):
        fn.LinearRisk(*split(frame.shuffle("key")), "quadratic")
    assert fn.LinearRisk(*split(frame.shuffle("key").persist()), "quadratic").value([1]) == 0


def test_rows_of_frames_with_other_labels_are_refused(frame):
    reversed_parts = frame.map_partitions(lambda part: part[::-1])
    for y in (reversed_parts["y"], reversed_parts["y"].repartition(npartitions=3), frame["y"].compute()[::-1]):
        with pytest.raises(ValueError, match="y and X label their rows differently: row 0 "):
            fn.LinearRisk(frame[["a"]], y, "quadratic").value([1])
    for y in (frame["y"].repartition(npartitions=3), frame["y"].compute(), frame[["y"]]):
        assert fn.LinearRisk(frame[["a"]], y, "quadratic").value([1]) == 0


def test_offsets_stay_with_the_rows_of_a_frame(frame):
    t = frame.shuffle("key")
    assert fn.LinearRisk(t[["a"]], t["y"], "quadratic", offset=t["a"] / 2).value([0.5]) == 0
    with pytest.raises(ValueError, match="offset and X label their rows differently"):
        fn.LinearRisk(frame[["a"]], frame["y"], "quadratic", offset=frame["a"].compute()[::-1])


@pytest.mark.filterwarnings("ignore:DatetimeIndex.values")
def test_rows_may_be_labelled_by_times(frame):
    import dask.dataframe as dd
    import pandas as pd

    table = frame.compute().set_axis(pd.date_range("2020", periods=4000, freq="s", tz="Asia/Tokyo"))
    assert fn.LinearRisk(dd.from_pandas(table[["a"]], 3), table["y"], "quadratic").value([1]) == 0
    with pytest.raises(ValueError, match="label their rows differently"):
        fn.LinearRisk(dd.from_pandas(table[["a"]], 3), table["y"][::-1], "quadratic")


def test_a_frames_column_is_named(frame):
    broken = frame.assign(a=frame.a.mask(frame.index.to_series() == 1234))
    for call in (
        lambda: fn.LinearRisk(broken[["key", "a"]], frame.y, "quadratic").value([0, 0]),
        lambda: fn.moments(broken[["key", "a"]]),
    ):
        with pytest.raises(ValueError, match=r"NaN in row 1234, column 1 \('a'\)"):
            call()


def test_chunks_of_pydata_sparse_and_xarray():
    import sparse as pydata
    import xarray as xr

    expected = reference.explicit_gradients(X, Y, W, "logistic")
    for chunks in (da.from_array(X, (30, 3)).map_blocks(pydata.COO), xr.DataArray(X).chunk(30)):
        assert_moments(fn.moments(chunks), X)
        assert_moments(fn.moments(fn.LinearRisk(chunks, xr.DataArray(Y), "logistic").gradients(W)), expected)


def test_a_dask_target_beside_rows_in_memory(frame):
    shuffled = frame.shuffle("key")
    for y in (shuffled["y"], shuffled["y"].to_dask_array()):
        with pytest.raises(ValueError, match=r"dask\.compute\(X, y\)"):
            fn.LinearRisk(shuffled[["a"]].compute(), y, "quadratic")
    assert fn.LinearRisk(*dask.compute(shuffled[["a"]], shuffled["y"]), "quadratic").value([1]) == 0
    with pytest.raises(ValueError, match="label their rows differently"):
        fn.LinearRisk(frame[["a"]].compute().sort_values("a"), frame["y"], "quadratic")


def test_rows_may_be_labelled_by_text(frame):
    import dask.dataframe as dd

    table = frame.compute().rename(index="row {:04}".format)
    assert fn.LinearRisk(dd.from_pandas(table[["a"]], 3), table["y"], "quadratic").value([1]) == 0
