"""Training runs under each stack, which one process or each of two ranks goes through.

A run is a list of this rank's batches. Each scenario compares runs with a sampler's own batches, or a resumed run with
the one that was never stopped.
"""

import io
import itertools
import logging
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import fastnoise as fn
from fastnoise.integrations.torch import BatchSampler, Corrected, KeepEmpty

ROWS = range(38)  # five batches an epoch, the last one short


def reshuffling(rng=0):
    return fn.Reshuffling(len(ROWS), 8, rng=rng)


def importance():
    return fn.Importance(np.arange(1.0, len(ROWS) + 1), 8, rng=0)


class Coins(fn.Sampler):
    """A user's scheme, whose batches differ in size and may be empty."""

    def __init__(self, rng=0):
        super().__init__(len(ROWS), 3, rng=rng)

    def batch(self, t):
        return np.flatnonzero(self.generator(t).random(self.n) < self.batch_size / self.n)

    def correction(self, indices):
        return np.full(len(indices), 1 / self.batch_size)


class Hardest(fn.Sampler):
    """A user's scheme that adapts. It changes its scores in place, and its state does not copy them."""

    def __init__(self, rng=0):
        super().__init__(len(ROWS), 8, rng=rng)
        self.scores = np.full(self.n, 0.2)

    def batch(self, t):
        return np.flatnonzero(self.generator(t).random(self.n) < self.scores)

    def correction(self, indices):
        return 1 / (self.n * self.scores[indices])

    def update(self, rows, scores):
        self.scores[rows] = np.minimum(scores, 1)

    def state_dict(self):
        return super().state_dict() | {"scores": self.scores, "highest": self.scores.max()}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        assert type(state["scores"]) is np.ndarray
        self.scores = state["scores"]


def group():
    return (torch.distributed.get_rank(), 2) if torch.distributed.is_initialized() else (0, 1)


def shared(sampler):
    rank, ranks = group()
    return BatchSampler(sampler, rank=rank, world_size=ranks)


def expected(numbers):
    rank, ranks = group()
    return [reshuffling().batch(t)[rank::ranks].tolist() for t in numbers]


def saved(state):
    """Through a checkpoint, read with PyTorch's safe default."""
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def run(loader, passes=1):
    return [batch.tolist() for _ in range(passes) for batch in loader]


def reweigh(sampler, step):
    """A large change, the same on every rank."""
    sampler.update(ROWS, np.random.default_rng(step).random(len(ROWS)) ** 4 + 0.01)


def weighted_run(loader, sampler, first=0, save=lambda step: None):
    """Steps `first` to 15, updating the weights in each."""
    seen = []
    while first + len(seen) < 15:
        for rows, corrections in loader:
            seen.append((rows.tolist(), corrections.tolist()))
            reweigh(sampler, first + len(seen))
            save(first + len(seen))
    return seen


def assert_weighted_resumes(make):
    """`make()` gives a sampler, a loader, and functions that save and load."""
    (sampler, loader, save, _), states = make(), {}
    whole = weighted_run(loader, sampler, save=lambda step: states.update({step: save(step)}))
    for step in (1, 5, 7, 9):
        sampler, loader, _, load = make()
        load(states[step])
        assert weighted_run(loader, sampler, step) == whole[step:], step


def plain_loader(folder, workers):
    batches, states, seen = shared(reshuffling()), [], []
    loader = DataLoader(ROWS, batch_sampler=batches, num_workers=workers)
    for _ in range(2):
        for rows in loader:
            seen.append(rows.tolist())
            states.append((len(seen), saved(batches.state_dict())))
    assert seen == expected(range(10))
    states.append((10, batches.state_dict()))
    next(iter(loader))
    states.append((11, batches.state_dict()))
    for done, state in states:
        resumed = shared(reshuffling(1))
        resumed.load_state_dict(state)
        assert [*resumed, *resumed] == expected(range(done, done - done % 5 + 10))


def updated_weights(folder, workers):
    def make(kind, adaptive):
        batches = shared(adaptive())
        loader = kind(Corrected(ROWS), batch_sampler=batches, num_workers=workers)
        keeper = loader if kind is StatefulDataLoader else batches
        # States are held unsaved while training goes on.
        return batches.sampler, loader, lambda _: keeper.state_dict(), lambda s: keeper.load_state_dict(saved(s))

    for kind, adaptive in itertools.product((DataLoader, StatefulDataLoader), (importance, Hardest)):
        if workers and (kind, adaptive) == (StatefulDataLoader, Hardest):
            with pytest.raises(ValueError, match="miss changes to the state.*num_workers=0"):
                list(make(kind, adaptive)[1])
        else:
            assert_weighted_resumes(partial(make, kind, adaptive))


def stateful_loader(folder, workers):
    def make(rng):
        return StatefulDataLoader(ROWS, batch_sampler=shared(reshuffling(rng)), num_workers=workers)

    loader = make(0)
    states = {}
    assert run(loader) == expected(range(5))
    states[5] = saved(loader.state_dict())
    list(itertools.islice(loader, 2))
    states[7] = saved(loader.state_dict())
    for done, state in states.items():
        (resumed := make(1)).load_state_dict(state)
        assert run(resumed, 2) == expected(range(done, 15))


def accelerator(**options):
    from accelerate import Accelerator, DataLoaderConfiguration

    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))


def prepared(sampler, workers=0, dataset=ROWS, **options):
    batches, engine = BatchSampler(sampler), accelerator(**options)
    engine.register_for_checkpointing(batches)
    return engine, batches, engine.prepare(DataLoader(dataset, batch_sampler=batches, num_workers=workers))


def save_state(engine, folder):
    engine.save_state(folder)
    engine.wait_for_everyone()
    return folder


def accelerate(folder, workers):
    (engine, _, loader), seen = prepared(reshuffling(), workers), []
    assert len(loader) == 5
    for _ in range(3):
        for rows in loader:
            seen.append(rows.tolist())
            save_state(engine, folder / str(len(seen)))
    assert seen == expected(range(15))
    for done, skipped in [(7, 0), (7, 2), (9, 0), (10, 0)]:
        engine, _, loader = prepared(reshuffling(1), workers)
        engine.load_state(folder / str(done))
        rest = run(engine.skip_first_batches(loader, skipped) if skipped else loader)
        assert rest + run(loader) == expected(range(done, done - done % 5 + 10))

    # With a seed, the epoch and the step are enough.
    for before_skipping, skipped in itertools.product((True, False), (3, 5)):
        engine, _, loader = prepared(reshuffling(), workers)
        if before_skipping:
            loader.set_epoch(2)
        shortened = engine.skip_first_batches(loader, skipped)
        shortened.set_epoch(2)
        assert run(shortened) + run(loader) == expected(range(10 + skipped, 20))

    engine, _, loader = prepared(reshuffling(), workers)
    engine.load_state(folder / "7")
    with pytest.raises(ValueError, match="already 2 into its pass"):
        run(engine.skip_first_batches(loader, 1))
    explicit = DataLoader(
        ROWS, batch_sampler=shared(reshuffling()), num_workers=workers, persistent_workers=workers > 0
    )
    assert run(accelerator().prepare(explicit), 2) == expected(range(10))


def accelerate_unregistered(folder, workers):
    def make(sampler, dataset=ROWS):
        batches, engine = BatchSampler(sampler), accelerator()
        return engine, batches, engine.prepare(DataLoader(dataset, batch_sampler=batches, num_workers=workers))

    (engine, _, loader), seen = make(reshuffling()), []
    for _ in range(2):
        for rows in loader:
            seen.append(rows.tolist())
            save_state(engine, folder / str(len(seen)))
    engine, batches, loader = make(reshuffling(1))
    # The second is a return to a checkpoint, in a run that has set its epochs.
    for done in (10, 7):
        engine.load_state(folder / "2")
        engine.load_state(folder / str(done))
        assert run(loader, 2) == expected(range(done, done - done % 5 + 10))
        batches.set_epoch(4)
        assert run(loader) == expected(range(20, 25))
    # Some loops go back to the epoch that was saved, and skip all of it.
    engine, _, loader = make(reshuffling())
    engine.load_state(folder / "10")
    loader.set_epoch(1)
    assert run(engine.skip_first_batches(loader, 5)) + run(loader) == expected(range(10, 15))

    engine, batches, loader = make(reshuffling())
    save_state(accelerator(), folder / "without")
    with pytest.raises(ValueError, match="holds no state for the BatchSampler.*set_epoch"):
        engine.load_state(folder / "without")
    batches.set_epoch(2)
    engine.load_state(folder / "without")
    assert run(loader) == expected(range(10, 15))

    def make_weighted():
        engine, batches, loader = make(importance(), Corrected(ROWS))
        return batches.sampler, loader, lambda step: save_state(engine, folder / f"w{step}"), engine.load_state

    assert_weighted_resumes(make_weighted)

    # Accelerate would cut the last batch to `n % batch_size` rows, if it were told a batch size.
    sampler = fn.WithReplacement(len(ROWS), 7, rng=0)
    engine, _, loader = make(sampler)
    gathered = [sorted(engine.gather_for_metrics(rows.tolist(), use_gather_object=True)) for rows in loader]
    assert gathered == [sorted(sampler.batch(t)) for t in range(6)]


def accelerate_for_another_stage(folder, workers):
    def make(*loaders):
        engine, model = accelerator(), torch.nn.Linear(1, 1)
        engine.prepare_model(model, evaluation_mode=True)
        return engine, model, [engine.prepare(loader) for loader in loaders]

    def loader_of(sampler):
        return DataLoader(range(sampler.n), batch_sampler=BatchSampler(sampler), num_workers=workers)

    engine, trained, (loader,) = make(loader_of(reshuffling()))
    torch.nn.init.constant_(trained.weight, 7)
    run(loader, 2)
    save_state(engine, folder)
    plain = DataLoader(ROWS, batch_size=8)
    for given in ([], [plain], [plain, loader_of(reshuffling(1))]):
        engine, model, ready = make(*given)
        engine.load_state(folder)
        assert model.weight == 7
    assert run(ready[1]) == expected(range(10, 15))

    rank, ranks = group()
    for n, size in [(38, 16), (38, 9), (80, 8), (38, 8)]:
        engine, model, (loader,) = make(given := loader_of(sampler := fn.Reshuffling(n, size, rng=1)))
        if (n, size) != (38, 8):
            with pytest.raises(ValueError, match="does not fit the BatchSampler.*set_epoch"):
                engine.load_state(folder)
        epoch = [sampler.batch(t)[rank::ranks].tolist() for t in range(sampler.batches_per_epoch)]
        given.batch_sampler.set_epoch(0)
        engine.load_state(folder)
        assert model.weight == 7 and run(loader) == epoch


class Wrapper:
    """A batch sampler of the user's, around ours."""

    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        yield from self.batches


def accelerate_with_a_wrapper(folder, workers):
    class Subclass(BatchSampler):
        def __iter__(self):
            return (rows[::-1] for rows in super().__iter__())

    def loader_of(source):
        return DataLoader(ROWS, batch_sampler=source, num_workers=workers)

    with pytest.raises(ValueError, match="inside another sampler.*subclass"):
        run(accelerator().prepare(loader_of(Wrapper(shared(reshuffling())))))
    engine = accelerator()
    loader = engine.prepare(loader_of(Subclass(reshuffling())))
    seen = run(loader) + run(itertools.islice(loader, 2))
    save_state(engine, folder)
    engine = accelerator()
    loader = engine.prepare(loader_of(Subclass(reshuffling(1))))
    engine.load_state(folder)
    assert [rows[::-1] for rows in seen + run(loader, 2)] == expected(range(15))


def accelerate_with_own_samplers(folder, workers):
    def make(sampler):
        engine, data = accelerator(), Corrected(ROWS)
        loader = DataLoader(data, batch_sampler=BatchSampler(sampler), collate_fn=KeepEmpty(data), num_workers=workers)
        return sampler, engine.prepare(loader), lambda step: save_state(engine, folder / str(step)), engine.load_state

    (sampler, loader, _, _), (rank, ranks) = make(Coins()), group()
    loader.set_epoch(2)
    seen = [rows.tolist() for _ in range(2) for rows, _ in loader]
    assert seen == [sampler.batch(t)[rank::ranks].tolist() for t in range(26, 52)] and [] in seen
    assert_weighted_resumes(lambda: make(Hardest()))


def accelerate_with_updated_weights(folder, workers):
    def make(stateful):
        batches, engine = BatchSampler(importance()), accelerator(use_stateful_dataloader=stateful)
        loader = engine.prepare(DataLoader(Corrected(ROWS), batch_sampler=batches, num_workers=workers))
        if not stateful:
            engine.register_for_checkpointing(batches)
        place = folder / str(stateful)
        return batches.sampler, loader, lambda step: save_state(engine, place / str(step)), engine.load_state

    assert_weighted_resumes(lambda: make(False))
    if group()[1] == 1:
        assert_weighted_resumes(lambda: make(True))


def fit(make_loader, folder, resume=None, every_step=False, validate=False, hooks=(), counts_steps=False, **options):
    """A Lightning run. It saves a checkpoint, named after the steps taken, at each epoch's end or at every step."""
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    seen, tune = [], options.pop("tune", False)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch, _):
            batch = batch["rows"] if isinstance(batch, dict) else batch
            seen.append([part.tolist() for part in batch] if isinstance(batch, list) else batch.tolist())
            if isinstance(batch, list):
                reweigh(self.trainer.train_dataloader.batch_sampler.sampler, self.global_step)
            return self.w.sum()

        def validation_step(self, *_):
            pass

        def train_dataloader(self):
            return make_loader()

        def val_dataloader(self):
            return DataLoader(ROWS, batch_sampler=shared(reshuffling(5)))

        def configure_optimizers(self):
            assert not counts_steps or self.trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), 0.1)

    when = {"every_n_train_steps": 1} if every_step else {"save_on_train_epoch_end": not validate}
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=0 if resume else -1, enable_version_counter=False, **when
    )
    if group()[1] > 1:
        options = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False} | options
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "default_root_dir": folder}
    with warnings.catch_warnings():
        # It advises more workers, and warns that a plain DataLoader cannot resume.
        warnings.simplefilter("ignore")
        options = {"max_epochs": 4, "limit_val_batches": int(validate) * 2, "accelerator": "cpu"} | quiet | options
        trainer = lightning.Trainer(callbacks=[saver, *hooks], **options)
        model = Model()
        if tune:
            lightning.pytorch.tuner.Tuner(trainer).lr_find(model, num_training=7, update_attr=False)
            seen.clear()
        trainer.fit(model, ckpt_path=folder / f"step={resume}.ckpt" if resume else None)
    return seen


def loaders(workers, kind=DataLoader, make=reshuffling, dataset=ROWS, **options):
    return lambda: kind(dataset, batch_sampler=shared(make()), num_workers=workers, **options)


def lightning(folder, workers):
    for kind, validate in itertools.product((DataLoader, StatefulDataLoader), (False, True)):
        make = loaders(workers, kind)
        for every_step, places in [(False, [10]), (True, [7, 10])]:
            options = {"every_step": every_step, "validate": validate, "max_epochs": 3 + (not workers)}
            whole = fit(make, folder, **options)
            assert whole == expected(range(5 * options["max_epochs"]))
            for done in places:
                assert fit(make, folder, done, **options) == whole[done:], (kind, options, done)


def lightning_with_other_epochs(folder, workers):
    for kind in (DataLoader, StatefulDataLoader):
        make = loaders(workers, kind, persistent_workers=workers > 0)
        for options, numbers, done in [
            ({"reload_dataloaders_every_n_epochs": 1}, range(15), 5),
            ({"limit_train_batches": 2}, [0, 1, 5, 6, 10, 11], 2),
        ]:
            assert fit(make, folder, max_epochs=3, **options) == expected(numbers)
            assert fit(make, folder, done, max_epochs=3, **options) == expected(numbers)[done:], (kind, options)
        first, rest = fit(make, folder, max_steps=8), fit(make, folder, 8, max_steps=16, max_epochs=-1)
        assert first + rest == expected(range(16))


def lightning_with_a_schedule_or_early_validation(folder, workers):
    for kind in (DataLoader, StatefulDataLoader):
        for options, places in [
            ({"counts_steps": True}, [5]),
            ({"counts_steps": True, "every_step": True}, [7, 10]),
            ({"validate": True, "val_check_interval": 2}, [7]),
            ({"validate": True, "val_check_interval": 7, "check_val_every_n_epoch": None}, [7]),
        ]:
            assert fit(loaders(workers, kind), folder, max_epochs=3, **options) == expected(range(15))
            for done in places:
                assert fit(loaders(workers, kind), folder, done, max_epochs=3, **options) == expected(range(done, 15))
    make, options = loaders(workers, StatefulDataLoader, importance, Corrected(ROWS)), {"counts_steps": True}
    whole = fit(make, folder, every_step=True, max_epochs=2, **options)
    assert fit(make, folder, 7, every_step=True, max_epochs=2, **options) == whole[7:]


def lightning_with_updated_weights(folder, workers):
    make = loaders(workers, StatefulDataLoader, importance, Corrected(ROWS))
    whole = fit(make, folder, every_step=True, max_epochs=3)
    for done in (5, 7):
        assert fit(make, folder, done, every_step=True, max_epochs=3) == whole[done:]
    assert fit(make, folder, max_epochs=2) + fit(make, folder, 10, max_epochs=3) == whole
    make = loaders(0, StatefulDataLoader, Hardest, Corrected(ROWS))
    assert fit(make, folder, every_step=True, max_epochs=2)[7:] == fit(make, folder, 7, every_step=True, max_epochs=2)


def fabric(folder, workers):
    from lightning import Fabric

    engine = Fabric(accelerator="cpu", **({"devices": 2, "strategy": "ddp"} if group()[1] > 1 else {}))
    engine.launch()

    def make():
        batches = shared(reshuffling())
        loader = DataLoader(ROWS, batch_sampler=batches, num_workers=workers)
        return batches, engine.setup_dataloaders(loader, use_distributed_sampler=False)

    batches, loader = make()
    assert run(loader, 2) + run(itertools.islice(loader, 2)) == expected(range(12))
    engine.save(folder / "fabric.ckpt", {"batches": batches})
    batches, loader = make()
    engine.load(folder / "fabric.ckpt", {"batches": batches})
    assert run(loader, 2) == expected(range(12, 20))


def train(folder, batches, resume=0, workers=0):
    """A run of Transformers' Trainer, and the BatchSampler's state at each of its checkpoints."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    seen, states = [], {}

    class Model(torch.nn.Linear):
        def forward(self, rows):
            seen.append(rows.tolist())
            return {"loss": self.weight.sum()}

    class Ours(Trainer):
        def get_train_dataloader(self):
            data = [{"rows": row} for row in ROWS]
            return self.accelerator.prepare(DataLoader(data, batch_sampler=batches, num_workers=workers))

    class Saver(TrainerCallback):
        def on_save(self, args, state, control, **_):
            states[state.global_step] = batches.state_dict()

    options = {"num_train_epochs": 3, "save_steps": 1, "use_cpu": True, "disable_tqdm": True, "report_to": []}
    trainer = Ours(Model(1, 1, bias=False), TrainingArguments(folder, **options), train_dataset=ROWS, callbacks=[Saver])
    trainer.train(str(folder / f"checkpoint-{resume}") if resume else None)
    return seen, states


def transformers_trainer(folder, workers):
    for done in (0, 7, 10):
        assert train(folder, BatchSampler(reshuffling()), done, workers)[0] == expected(range(done, 15)), done


def refusals_on_two_ranks(folder):
    rank, _ = group()
    with pytest.raises(ValueError, match="same rows.*world_size=2"):
        run(DataLoader(ROWS, batch_sampler=BatchSampler(reshuffling())))
    assert sum(map(len, BatchSampler(reshuffling(rank), world_size=1))) == len(ROWS)
    with pytest.raises(ValueError, match=f"rank {1 - rank} on rank {rank}"):
        list(BatchSampler(reshuffling(), rank=1 - rank, world_size=2))

    # The rank that comes second finds the disagreement.
    disagreeing = shared(fn.Reshuffling(12, 4, rng=rank))
    if rank == 0:
        list(disagreeing)
    torch.distributed.barrier()
    if rank == 1:
        with pytest.raises(ValueError, match="different seeds"):
            list(disagreeing)
    ahead = shared(fn.Reshuffling(14, 4, rng=0))
    if rank == 0:
        ahead.set_epoch(1)
        list(ahead)
    torch.distributed.barrier()
    if rank == 1:
        with pytest.raises(ValueError, match="starts at batch 0 and another at 4"):
            list(ahead)

    with pytest.raises(ValueError, match="explicit seed"):
        run(prepared(reshuffling(None))[2])
    with pytest.raises(ValueError, match="use_stateful_dataloader.*set it to False"):
        run(prepared(reshuffling(), use_stateful_dataloader=True)[2])
    with pytest.raises(ValueError, match="split_batches"):
        prepared(reshuffling(), split_batches=True)
    if rank == 0:
        with pytest.raises(ValueError, match="dispatch_batches"):
            run(prepared(reshuffling(), dispatch_batches=True)[2])
    with pytest.raises(TypeError, match="use_distributed_sampler=False"):
        fit(loaders(0), folder, use_distributed_sampler=True)


SCENARIOS = [
    plain_loader,
    stateful_loader,
    updated_weights,
    accelerate,
    accelerate_unregistered,
    accelerate_for_another_stage,
    accelerate_with_a_wrapper,
    accelerate_with_own_samplers,
    accelerate_with_updated_weights,
    transformers_trainer,
    fabric,
    lightning,
    lightning_with_other_epochs,
    lightning_with_a_schedule_or_early_validation,
    lightning_with_updated_weights,
]
