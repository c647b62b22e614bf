"""Every row once an epoch, and exact resumes, under torchdata, Lightning, Accelerate and Transformers."""

import copy
import importlib.util

import pytest

import fastnoise as fn

if not all(map(importlib.util.find_spec, ["torch", "torchdata", "lightning", "accelerate", "transformers"])):
    pytest.skip("needs PyTorch and its frameworks", allow_module_level=True)

from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from fastnoise.integrations.torch import BatchSampler, Corrected

from .test_torch_sampler import run_two_ranks
from .torch_stacks import ROWS, SCENARIOS, expected, fit, importance, loaders, prepared, reshuffling, reweigh, run

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_one_rank(scenario, workers, tmp_path):
    scenario(tmp_path, workers)


def test_two_ranks(tmp_path):
    run_two_ranks(tmp_path, "stacks")


def test_accelerate_keeps_a_state_loaded_before_prepare():
    sampler = reshuffling()
    sampler.seek(10)
    engine, _, _ = prepared(reshuffling())
    (batches := BatchSampler(reshuffling(None))).load_state_dict(BatchSampler(sampler).state_dict())
    assert run(engine.prepare(DataLoader(ROWS, batch_sampler=batches)), 2) == expected(range(10, 20))


@pytest.mark.parametrize("dispatch", [False, True])
def test_accelerate_moves_on_from_a_pass_of_one_batch(dispatch):
    sampler = fn.Reshuffling(len(ROWS), 99, rng=0)
    loader = prepared(sampler, dispatch_batches=dispatch)[2]
    assert run(loader, 3) == [sampler.batch(t).tolist() for t in range(3)]


def test_lightning_restarts_a_loader_that_was_peeked_at_and_resumes_one_that_it_has_used(tmp_path):
    loader = loaders(0)()
    next(iter(loader))
    assert fit(lambda: loader, tmp_path) == expected(range(20))
    assert fit(lambda: loader, tmp_path, 10) == expected(range(10, 20))


def test_lightning_reloads_around_one_sampler(tmp_path):
    sampler = fn.WithReplacement(len(ROWS), 8, rng=0)
    seen = fit(loaders(1, make=lambda: sampler), tmp_path, reload_dataloaders_every_n_epochs=1)
    assert seen == [sampler.batch(t).tolist() for t in range(20)]


def test_lightning_cycles_beside_a_longer_loader(tmp_path):
    def make():
        return {"rows": loaders(0)(), "longer": DataLoader(range(7))}

    whole = fit(make, tmp_path, every_step=True, max_epochs=3)
    assert whole == expected([*range(7), *range(10, 17), *range(20, 27)])
    for done in (7, 9, 13):
        assert fit(make, tmp_path, done, every_step=True, max_epochs=3) == whole[done:]


@pytest.mark.parametrize("make", [importance, lambda: reshuffling(None)])
def test_a_resume_that_counts_cannot_give_is_refused(make, tmp_path):
    fit(loaders(0, make=make), tmp_path, max_epochs=1)
    for workers in (0, 2):
        with pytest.raises(ValueError, match="has not restored.*StatefulDataLoader"):
            fit(loaders(workers, make=make), tmp_path, 5)
    engine, _, loader = prepared(make())
    with pytest.raises(ValueError, match="register_for_checkpointing"):
        run(engine.skip_first_batches(loader, 2))


def test_lightning_is_refused_what_would_make_a_stateful_resume_inexact(tmp_path):
    from lightning.pytorch.callbacks import LambdaCallback

    with pytest.raises(ValueError, match="snapshot_every_n_steps"):
        fit(loaders(1, StatefulDataLoader, snapshot_every_n_steps=2), tmp_path)
    make = loaders(1, StatefulDataLoader, importance, Corrected(ROWS))
    hook = LambdaCallback(on_train_epoch_start=lambda t, _: reweigh(t.train_dataloader.batch_sampler.sampler, 0))
    fit(make, tmp_path, hooks=[hook], max_epochs=1)
    with pytest.raises(ValueError, match="on_train_epoch_end"):
        fit(make, tmp_path, 5, hooks=[hook])


def test_a_copy_knows_what_was_consumed_and_a_second_wrapper_takes_nothing_away():
    batches = BatchSampler(reshuffling())
    iterator = iter(DataLoader(ROWS, batch_sampler=batches, num_workers=1))
    next(iterator)
    assert copy.deepcopy(batches).state_dict()["position"] == 1 < batches.sampler.position
    BatchSampler(batches.sampler)
    batches.sampler.set_epoch(2)
    assert list(batches) == expected(range(10, 15))
