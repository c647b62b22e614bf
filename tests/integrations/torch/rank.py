"""One of two ranks, which train a linear model: `python rank.py FOLDER RANK [stacks]`.

With `stacks` they go on through the scenarios of stacks.py.
"""

import copy
import datetime
import gc
import os
import pickle
import runpy
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import fastnoise as fn
from fastnoise.integrations.torch import BatchSampler, Corrected, KeepEmpty


def train(risk, sampler, rank):
    model = torch.nn.Linear(3, 1, bias=False, dtype=torch.float64)
    torch.nn.init.zeros_(model.weight)
    parallel, optimiser = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.05)
    dataset = Corrected(TensorDataset(torch.arange(risk.n), torch.tensor(risk.X), torch.tensor(risk.y)))
    batches = BatchSampler(sampler, rank=rank, world_size=2)
    loader, seen = DataLoader(dataset, batch_sampler=batches, collate_fn=KeepEmpty(dataset)), []
    for _ in range(2):
        for (rows, x, y), corrections in loader:
            optimiser.zero_grad()
            (corrections * (parallel(x)[:, 0] - y) ** 2).sum().backward()
            optimiser.step()
            seen.append(rows.tolist())
    return seen, model.weight.detach().numpy()[0]


def run_stacks(folder, rank):
    stacks = runpy.run_path(str(Path(__file__).with_name("stacks.py")))
    # Python 3.11 can deadlock in a child forked while one of gloo's threads is still tidying up after a collective.
    os.register_at_fork(before=lambda: time.sleep(0.02))
    runs = [(scenario, (workers,)) for scenario in stacks["SCENARIOS"] for workers in (0, 1)]
    for scenario, arguments in [*runs, (stacks["refusals_on_two_ranks"], ())]:
        # What a launcher sets, and Lightning removes. The frameworks then use the group that exists.
        os.environ.update(WORLD_SIZE="2", RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
        place = folder / f"{scenario.__name__}{len(arguments) and arguments[0]}"
        place.mkdir(exist_ok=True)
        scenario(place, *arguments)
        torch.distributed.barrier()


def main(folder, rank):
    store, patience = (folder / "store").as_uri(), datetime.timedelta(seconds=60)
    torch.distributed.init_process_group("gloo", store, patience, world_size=2, rank=rank)
    rng = np.random.default_rng(0)
    risk = fn.LinearRisk(rng.normal(size=(23, 3)), rng.normal(size=23), "quadratic")
    samplers = [fn.Reshuffling(23, 5, rng=1), fn.Importance(range(5, 28), 5, rng=1), fn.Poisson(23, 2, rng=1)]
    results = [(risk, sampler, *train(risk, copy.copy(sampler), rank)) for sampler in samplers]
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(results))
    if sys.argv[3:] == ["stacks"]:
        run_stacks(folder, rank)
    # The models keep gloo's threads alive, and one that is still running when Python exits aborts the process.
    gc.collect()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
