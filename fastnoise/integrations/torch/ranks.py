"""Checks that the ranks will share out each batch, so that no row is missed or taken twice."""

from __future__ import annotations

import os

from torch import distributed

from ...sampling.reshuffling import Reshuffling
from ...sampling.sampler import Sampler

# For each kind of sampler, the keys and first batches that this rank has shared, in order of first use.
_shared: dict[str, list[str]] = {}


def check_shares(sampler: Sampler, ranks: int) -> None:
    if ranks == 1:
        return
    if not sampler.is_seeded or sampler.key != sampler.batch_key:
        raise ValueError(f"{ranks} ranks need an explicit seed: give the sampler the same rng= on each")
    if min(sampler.batch_size, sampler.scheme.capacity) < ranks:
        raise ValueError(f"batch_size is global, and {sampler!r} cannot give a row to each of {ranks} ranks")
    tail = sampler.n % sampler.batch_size if isinstance(sampler, Reshuffling) and not sampler.drop_last else 0
    if 0 < tail < ranks:
        raise ValueError(
            f"an epoch's last batch has {tail} rows, too few for {ranks} ranks: "
            "build the sampler with drop_last=True, or with another batch_size"
        )


def check_group(rank: int, ranks: int | None) -> bool:
    """Whether PyTorch's process group shares the batches. `ranks` is None if nobody has said."""
    size = distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1
    if size > 1 and ranks is None:
        raise ValueError(
            f"each of {size} ranks would get the same rows: give BatchSampler rank= and world_size={size}, "
            "or world_size=1 if this rank is meant to have all of its sampler's rows"
        )
    if size > 1 and ranks == size and rank != distributed.get_rank():
        raise ValueError(f"BatchSampler has rank {rank} on rank {distributed.get_rank()}: pass rank=get_rank()")
    return size > 1 and ranks == size


def check_agreement(sampler: Sampler, start: int) -> None:
    """Refuse if another rank's sampler has another seed, or starts at another batch."""
    kind, ours = repr(sampler.identity()), f"{sampler.key} {start}"
    shared = _shared.setdefault(kind, [])
    if ours in shared:
        return
    # Unlike a collective call, the store never waits for a rank that is doing something else.
    store = distributed.distributed_c10d._get_default_store()  # noqa: SLF001  (PyTorch has no public way)
    # Under torchrun, it outlives the workers that it restarts.
    attempt = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{distributed.get_world_size()}"
    theirs = store.compare_set(f"fastnoise/{attempt}/{kind}/{len(shared)}", "", ours).decode()
    shared.append(ours if ours == theirs else "")
    key, their_start = map(int, theirs.split())
    if key != sampler.key:
        raise ValueError("the ranks' samplers have different seeds, so rows would overlap: give each the same rng=")
    if their_start != start:
        raise ValueError(
            f"this rank starts at batch {start} and another at {their_start}, so rows would overlap: "
            "load the same state, and set the same epoch, on every rank"
        )
