"""Any sampler, ranks and place to resume, beside the sampler's own batches."""

import copy
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastnoise as fn

from ...fuzz.test_analysis import escapes
from ...fuzz.test_core import SEEDS, assert_moments, fuzz, numbers
from ...fuzz.test_integrations import any_sampler

torch = pytest.importorskip("torch")
from fastnoise.integrations.torch import BatchSampler, Corrected, KeepEmpty  # noqa: E402


@fuzz(100)
@given(st.data(), SEEDS, st.integers(1, 40), st.integers(1, 4), st.none() | st.integers(1, 300))
def test_ranks_share_each_batch_and_resume_anywhere(data, rng, n, ranks, length):
    sampler, rank = any_sampler(data, rng, n), int(rng.integers(ranks))
    options = {"rank": np.uint8(rank), "world_size": np.int16(ranks), "batches": length}
    try:
        first, resumed = (BatchSampler(copy.copy(sampler), **options) for _ in range(2))
    except ValueError:
        assert min(sampler.batch_size, len(sampler.batch(getattr(sampler, "batches_per_epoch", 1) - 1))) < ranks
        return
    found = list(itertools.islice(first, rng.integers(len(first))))
    resumed.load_state_dict(first.state_dict())
    found += [*resumed, *resumed]
    assert len(found) == 2 * len(first) == resumed.sampler.position
    for batch in found:
        rows = sampler.draw()
        assert batch == rows[rank::ranks].tolist()
        np.testing.assert_array_equal(batch.corrections, ranks * sampler.correction(rows)[rank::ranks])


def test_a_seed_loaded_during_a_pass_reaches_the_next_batch():
    sampler, other = (fn.WithReplacement(1000, 4, rng=seed) for seed in range(2))
    batches = iter(BatchSampler(sampler))
    next(batches)
    sampler.load_state_dict(other.state_dict())
    assert next(batches) == other.batch(1).tolist()


@fuzz(30)
@given(
    st.data(), SEEDS, st.integers(1, 9), st.sampled_from([(), (1,), (2, 3)]), st.sampled_from(["f2", "f8", "i2", "?"])
)
def test_a_loader_gives_the_rows_with_their_corrections(data, rng, n, shape, dtype):
    sampler, values = any_sampler(data, rng, n), numbers(rng, n, *shape).astype(dtype)
    dataset = Corrected(torch.from_numpy(values))
    batches = BatchSampler(copy.copy(sampler), batches=6)
    for found, corrections in torch.utils.data.DataLoader(
        dataset, batch_sampler=batches, collate_fn=KeepEmpty(dataset)
    ):
        rows = sampler.draw()
        np.testing.assert_array_equal(found.numpy(), values[rows], strict=True)
        np.testing.assert_array_equal(corrections.numpy(), sampler.correction(rows), strict=True)
    assert sampler.position == 6


@fuzz(30)
@given(SEEDS, st.integers(1, 20), st.integers(1, 9), st.sampled_from(["float16", "float32", "float64"]), st.booleans())
def test_tensors_of_gradients_in_any_strides(rng, n, m, dtype, tracked):
    q = numbers(rng, n, m)
    tensor = torch.tensor(q, dtype=getattr(torch, dtype), requires_grad=tracked)
    for view in (tensor, tensor.T.contiguous().T, tensor.repeat_interleave(2, 1)[:, ::2]):
        assert_moments(fn.moments(view, covariance=True, fourth=True), q)


def test_spoiled_arguments_are_refused_plainly():
    def batches():
        return BatchSampler(fn.Reshuffling(8, 4, rng=0))

    def loaded(**state):
        (resumed := batches()).load_state_dict(state)
        return list(resumed)

    valid = {"sampler": fn.Poisson(8, 4, rng=0), "rank": 0, "world_size": 2, "batches": 2}
    calls = {
        "BatchSampler": (lambda **given: list(BatchSampler(**given)), valid),
        "set_epoch": (batches().set_epoch, {"epoch": 1}),
        "state_dict": (batches().state_dict, {"consumed": 0}),
        "load_state_dict": (loaded, batches().state_dict()),
    }
    assert escapes(calls) == []
