"""Subclasses of Sampler, and Reshuffling with one order, under DataLoaders and on several ranks."""

import copy
import itertools
import pickle

import numpy as np
import pytest

import fastnoise as fn

torch = pytest.importorskip("torch")

from torch.utils.data import DataLoader  # noqa: E402
from torchdata.stateful_dataloader import StatefulDataLoader  # noqa: E402

from fastnoise.integrations.torch import BatchSampler, Corrected, KeepEmpty  # noqa: E402

from .stacks import ROWS, Coins, Hardest, reweigh, saved  # noqa: E402

DATA = Corrected(ROWS)


class Systematic(fn.Sampler):
    def batch(self, t):
        gap = self.n / self.batch_size
        return ((self.generator(t).random() + np.arange(self.batch_size)) * gap).astype(int)


class Sorted(fn.Reshuffling):
    def batch(self, t):
        return np.sort(super().batch(t))


class Summed(fn.WithReplacement):
    def correction(self, indices):
        return np.ones(len(indices))


SAMPLERS = {
    "systematic": lambda rng: Systematic(len(ROWS), 8, rng=rng),
    "coins": Coins,
    "hardest": Hardest,
    "own batch": lambda rng: Sorted(len(ROWS), 8, rng=rng),
    "own correction": lambda rng: Summed(len(ROWS), 8, rng=rng),
    "once": lambda rng: fn.Reshuffling(len(ROWS), 8, once=True, rng=rng),
}
every_sampler = pytest.mark.parametrize("make", SAMPLERS.values(), ids=list(SAMPLERS))


def loader_of(batches, kind=DataLoader, **options):
    return kind(DATA, batch_sampler=batches, collate_fn=KeepEmpty(DATA), **options)


def listed(loader):
    return [(rows.tolist(), corrections.tolist()) for rows, corrections in loader]


def by_hand(sampler, numbers, rank=0, ranks=1):
    batches = (sampler.batch(t) for t in numbers)
    return [(b[rank::ranks].tolist(), (ranks * sampler.correction(b))[rank::ranks].tolist()) for b in batches]


@every_sampler
@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (1, 2), (3, 0)])
def test_each_rank_gets_its_rows_and_corrections(make, ranks, workers):
    for rank in range(ranks):
        loader = loader_of(BatchSampler(make(0), rank=rank, world_size=ranks), num_workers=workers)
        assert listed(loader) + listed(loader) == by_hand(make(0), range(2 * len(loader)), rank, ranks)


def test_the_samplers_own_methods_are_the_ones_used():
    found = {name: listed(loader_of(BatchSampler(make(0), batches=60))) for name, make in SAMPLERS.items()}
    assert all(rows == sorted(rows) for rows, _ in found["own batch"])
    assert all(corrections == [1] * 8 for _, corrections in found["own correction"])
    assert all(corrections == [1 / 8] * 8 for _, corrections in found["systematic"])
    assert {len(rows) for rows, _ in found["coins"]} >= {0, 1, 5}
    assert all(corrections == [1 / 3] * len(rows) for rows, corrections in found["coins"])
    assert found["once"][:5] * 12 == found["once"]


@every_sampler
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_state_resumes_in_mid_pass(make, kind, workers):
    def begin(rng):
        loader = loader_of(batches := BatchSampler(make(rng)), kind, num_workers=workers)
        return loader, loader if kind is StatefulDataLoader else batches

    (loader, keeper), (resumed, new_keeper) = begin(0), begin(None)
    if workers and (kind, make) == (StatefulDataLoader, Hardest):
        with pytest.raises(ValueError, match="plain DataLoader"):
            listed(loader)
        return
    seen = listed(loader) + listed(itertools.islice(loader, 2))
    new_keeper.load_state_dict(saved(keeper.state_dict()))
    assert seen + listed(resumed) + listed(resumed) == by_hand(make(0), range(3 * len(loader)))


@every_sampler
def test_copies_continue_and_the_sampler_is_given_no_attribute(make):
    batches = BatchSampler(sampler := make(0))
    listed(loader_of(batches))
    assert vars(sampler).keys() == vars(make(0)).keys()
    for twin in (copy.deepcopy(batches), pickle.loads(pickle.dumps(batches))):
        assert listed(loader_of(twin)) == by_hand(sampler, range(len(batches), 2 * len(batches)))


def test_the_state_of_another_scheme_is_refused():
    state = BatchSampler(fn.Reshuffling(len(ROWS), 8, rng=0)).state_dict()
    for name in ("once", "systematic"):
        with pytest.raises(ValueError, match="another sampler's"):
            BatchSampler(SAMPLERS[name](0)).load_state_dict(state)


@pytest.mark.parametrize("method", ["batch", "correction"])
def test_an_error_arrives_at_its_own_batch_and_moves_nothing(method):
    class Failing(Systematic):
        fails = None

        def batch(self, t):
            return super().batch(t) + (self.n if self.fails == "batch" else 0)

        def correction(self, indices):
            return 1 / (0 if self.fails == "correction" else 8)

    sampler = Failing(len(ROWS), 8, rng=0)
    batches = iter(BatchSampler(sampler))
    next(batches)
    sampler.fails = method
    with (
        pytest.raises(ValueError, match=r"Failing.batch\(1\)") if method == "batch" else pytest.raises(ArithmeticError)
    ):
        next(batches)
    sampler.fails = None
    assert sampler.position == 1 and next(batches) == sampler.batch(1).tolist()


def test_what_would_lose_a_change_of_the_samplers_own_state_is_refused():
    batches = BatchSampler(Hardest(0), batches=40)
    for step, _ in enumerate(itertools.islice(batches, 30)):
        reweigh(batches.sampler, step)
    with pytest.raises(ValueError, match="too long ago"):
        batches.state_dict(consumed=2)
    loader = loader_of(batches, StatefulDataLoader, num_workers=1, snapshot_every_n_steps=3)
    with pytest.raises(ValueError, match="snapshot_every_n_steps"):
        listed(loader)


@pytest.mark.parametrize(
    "spoiled",
    [{"pass_drawn": [[[99], [1.0]]]}, {"pass_drawn": [[[1], [1.0, 2.0]]]}, {"pass_drawn": 3}, {"pass_arrays": ["key"]}],
)
def test_a_spoiled_state_is_refused_and_changes_nothing(spoiled):
    batches = BatchSampler(Hardest(0))
    with pytest.raises(ValueError, match="pass_arrays or pass_drawn"):
        batches.load_state_dict(BatchSampler(Hardest(1)).state_dict() | spoiled)
    assert listed(loader_of(batches)) == by_hand(Hardest(0), range(5))
