"""Same seed, same indices: on any threads and instruction set, however draws are split, and from stored state."""

import itertools
import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastnoise as fn
from fastnoise._core.runtime.cpu import instruction_sets

from ..support.counts import assert_unrelated
from ..support.paths import ROOT, STORED
from ..support.schemes import ALL, SMALL, fingerprints, listed


@pytest.fixture(scope="module")
def on_one_thread():
    with fn.threads(1):
        return fingerprints()


@pytest.mark.parametrize("threads", [2, 5])
def test_any_number_of_threads(threads, on_one_thread):
    with fn.threads(threads):
        assert fingerprints() == on_one_thread


@pytest.mark.parametrize("isa", instruction_sets())
def test_any_instruction_set(isa, on_one_thread):
    # The tests' folder goes last on the path, so that the fastnoise under test is the one imported.
    script = (
        f"import json, sys; sys.path.append({str(ROOT / 'tests' / 'support')!r});"
        "import schemes, fastnoise._core as core; print(json.dumps([core.ISA, schemes.fingerprints()]))"
    )
    environment = {**os.environ, "FASTNOISE_ISA": isa}
    output = subprocess.check_output([sys.executable, "-P", "-c", script], env=environment)
    assert json.loads(output) == [isa, on_one_thread]


@pytest.mark.parametrize("name", ALL)
def test_any_split_of_the_draws(name):
    sampler = ALL[name](2)
    splits = [1, 0, 2, 5] + ([33, 59] if sampler.batch_size < 10_000 else [])
    whole = ALL[name](2).draw(sum(splits))
    pieces = [batch for count in splits for batch in sampler.draw(count)]
    assert sampler.position == len(whole) == len(pieces)
    sampler.seek(0)
    for t, expected in enumerate(whole):
        for batch in (pieces[t], sampler.batch(t), sampler.draw()):
            assert batch.dtype == np.int64 and np.array_equal(batch, expected)


@pytest.mark.parametrize("name", SMALL)
def test_concurrent_calls_share_out_the_batches(name):
    sampler = SMALL[name](3)
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(sampler.draw, [500] * 8))
    expected = listed(SMALL[name](3).draw(4000))
    assert sorted(map(listed, parts)) == sorted(expected[start : start + 500] for start in range(0, 4000, 500))


@pytest.mark.parametrize("name", SMALL)
def test_seeds_and_children_are_unrelated(name):
    parent = SMALL[name](0)
    first, second = parent.spawn(2)
    samplers = [parent, SMALL[name](1), first, second, *parent.spawn(1), *first.spawn(1)]
    sums = [np.array([batch.sum() % 3 for batch in sampler.draw(1000)]) for sampler in samplers]
    for ours, theirs in itertools.combinations(sums, 2):
        assert_unrelated(ours, theirs)


def test_rng_is_a_seed_or_a_generator_that_is_read_once():
    expected = fn.WithReplacement(10**9, 5, rng=7).draw()
    generator, twin = np.random.default_rng(7), np.random.default_rng(7)
    for rng in (generator, np.int8(7), [7], np.random.SeedSequence(7), np.random.PCG64(7)):
        np.testing.assert_array_equal(fn.WithReplacement(10**9, 5, rng=rng).draw(), expected)
    twin.bit_generator.random_raw()
    assert generator.bit_generator.state == twin.bit_generator.state
    assert fn.choice(2**62) != fn.choice(2**62)


def test_the_lazy_order_is_pinned():
    for entry in json.loads((STORED / "lazy_order.json").read_text()):
        n, seed = entry["n"], entry["seed"]
        assert fn.LazyPermutation(n, rng=seed)[entry["positions"]].tolist() == entry["rows"]
        sampler = fn.Reshuffling(n, 1, rng=seed)
        assert [sampler.batch(t).item() for t in entry["batches"]] == entry["batch_rows"]


@pytest.mark.parametrize("name", json.loads((STORED / "states.json").read_text()))
def test_stored_states_and_pickles_load(name):
    """They were saved from seed 11 after one `spawn` and five batches."""
    expected, loaded = SMALL[name](11), SMALL[name](None)
    expected.spawn(1)
    expected.seek(5)
    stored = json.loads((STORED / "states.json").read_text())[name]
    loaded.load_state_dict(stored["state"])
    batches, child = listed(expected.draw(10)), listed(expected.spawn(1)[0].draw(2))
    for sampler in (loaded, pickle.loads((STORED / "samplers.pickle").read_bytes())[name]):
        assert listed(sampler.draw(10)) == batches == stored["next"]
        assert listed(sampler.spawn(1)[0].draw(2)) == child


def test_a_stored_lazy_permutation_loads():
    order = pickle.loads((STORED / "samplers.pickle").read_bytes())["lazy"]
    np.testing.assert_array_equal(order[-50:], fn.LazyPermutation(10**12, rng=11)[-50:])
