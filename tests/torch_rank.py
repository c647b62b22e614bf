"""One of two ranks that train a linear model with DistributedDataParallel: `python torch_rank.py FOLDER RANK`."""

import copy
import gc
import pickle
import sys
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


def main(folder, rank):
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    rng = np.random.default_rng(0)
    risk = fn.LinearRisk(rng.normal(size=(23, 3)), rng.normal(size=23), "quadratic")
    samplers = [fn.Reshuffling(23, 5, rng=1), fn.Importance(range(5, 28), 5, rng=1), fn.Poisson(23, 2, rng=1)]
    results = [(risk, sampler, *train(risk, copy.copy(sampler), rank)) for sampler in samplers]
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(results))
    # The models keep gloo's threads alive, and one that is still running when Python exits aborts the process.
    gc.collect()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
