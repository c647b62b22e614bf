"""States and pickles written by the first release, with what that release did after loading them."""

import pickle

import pytest

import fastnoise as fn

from ...support.paths import STORED
from ...support.schemes import SMALL

torch = pytest.importorskip("torch")

from torch.utils.data import DataLoader  # noqa: E402
from torchdata.stateful_dataloader import StatefulDataLoader  # noqa: E402

from fastnoise.integrations.torch import Batch, BatchSampler  # noqa: E402

STATES = torch.load(STORED / "torch-states.pt", weights_only=True)
OBJECTS = pickle.loads((STORED / "torch-objects.pickle").read_bytes())


def two_passes(batches):
    return [[(list(batch), batch.corrections.tolist()) for batch in batches] for _ in range(2)]


@pytest.mark.parametrize("name", STATES["samplers"])
def test_states_saved_in_a_pass(name):
    batches = BatchSampler(SMALL[name](None), batches=6 if name == "reshuffling-drop-last" else None)
    batches.load_state_dict(STATES["samplers"][name]["state"])
    assert two_passes(batches) == STATES["samplers"][name]["passes"]


def test_a_state_whose_passes_were_rounded_up():
    batches = BatchSampler(fn.Poisson(1234, 12.34))
    batches.load_state_dict(STATES["rounded up"]["state"])
    assert list(batches) == STATES["rounded up"]["rest"]


@pytest.mark.parametrize(("name", "workers"), STATES["loaders"])
def test_states_of_stateful_loaders(name, workers):
    stored = STATES["loaders"][name, workers]
    loader = StatefulDataLoader(range(50), batch_sampler=BatchSampler(SMALL[name](None)), num_workers=workers)
    loader.load_state_dict(stored["state"])
    assert [[rows.tolist() for rows in loader] for _ in range(2)] == stored["passes"]


@pytest.mark.parametrize("name", OBJECTS["samplers"])
def test_pickled_batch_samplers(name):
    stored = OBJECTS["samplers"][name]
    batches = pickle.loads(stored["pickle"])
    assert batches.state_dict()["position"] == batches.sampler.position
    assert two_passes(pickle.loads(pickle.dumps(batches))) == two_passes(batches) == stored["passes"]


def test_pickled_batch_dataset_and_collator():
    batch = OBJECTS["Batch"]
    assert batch == [3, 1] and batch.corrections.tolist() == [0.25, 0.5]
    batches = [batch, Batch([], batch.corrections[:0])]
    full, empty = DataLoader(OBJECTS["Corrected"], batch_sampler=batches, collate_fn=OBJECTS["KeepEmpty"])
    assert (full[0][0].tolist(), list(full[0][1]), full[1].tolist()) == ([[3, 3], [1, 1]], ["3", "1"], [0.25, 0.5])
    assert (empty[0][0].shape, list(empty[0][1]), empty[1].shape) == ((0, 2), [], (0,))
