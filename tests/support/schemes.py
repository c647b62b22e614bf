"""One sampler for each way of drawing, as functions of the seed."""

import hashlib

import numpy as np

import fastnoise as fn
from fastnoise._core.random.batches import as_batches


def uneven(n):
    """Numbers in [0, 1) that are the same on every machine, a few of them zero."""
    return (np.arange(n) * 37 % 101) ** 2 / 101**2


def updated(sampler):
    sampler.update([3, 5], [0, 2.5])
    return sampler


SMALL = {
    "with-replacement": lambda rng: fn.WithReplacement(50, 7, rng=rng),
    "without-replacement": lambda rng: fn.WithoutReplacement(50, 7, rng=rng),
    "importance": lambda rng: updated(fn.Importance(uneven(50), 7, rng=rng)),
    "reshuffling": lambda rng: fn.Reshuffling(50, 7, rng=rng),
    "reshuffling-drop-last": lambda rng: fn.Reshuffling(1000, 7, drop_last=True, rng=rng),
    "poisson": lambda rng: fn.Poisson(50, 7, rng=rng),
    "poisson-per-row": lambda rng: fn.Poisson.from_probabilities(uneven(50), rng=rng),
    "stratified": lambda rng: fn.Stratified(np.resize(["b", "a", "b", "c"], 50), 7, rng=rng),
}
LARGE = {
    "half-words": lambda rng: fn.WithReplacement(2**24 - 2**15, 1001, rng=rng),
    "whole-words": lambda rng: fn.WithReplacement(2**64 // 3 + 1, 33, rng=rng),
    "stream": lambda rng: fn.Streaming(50, rng=rng),
    "bitmap": lambda rng: fn.WithoutReplacement(5000, 500, rng=rng),
    "filter": lambda rng: fn.WithoutReplacement(10**6, 3000, rng=rng),
    "fisher-yates": lambda rng: fn.WithoutReplacement(100_000, 30_001, rng=rng),
    "scatter": lambda rng: fn.WithoutReplacement(140_000, 50_000, rng=rng),
    "deep-tree": lambda rng: fn.Importance(uneven(100_000), 333, rng=rng),
    "network": lambda rng: fn.Reshuffling(70_001, 999, rng=rng),
    "wide-network": lambda rng: fn.Reshuffling(2**62 + 1, 999, rng=rng),
    "large-poisson": lambda rng: fn.Poisson(10**6, 256, rng=rng),
    "large-thinned": lambda rng: fn.Poisson.from_probabilities(uneven(10_000), rng=rng),
    "large-strata": lambda rng: fn.Stratified(np.arange(50_000) ** 2 % 11, 600, rng=rng),
}
ALL = SMALL | LARGE


def listed(drawn):
    return [batch.tolist() for batch in drawn]


def fingerprints():
    """A digest of what each algorithm draws, in calls long enough for several threads."""
    drawn = {
        "permutation": fn.permutation(2**21 + 5, rng=1),
        "prefix": fn.choice(2**22, 2**20 + 9, replace=False, rng=1),
        "large subset": fn.choice(10**9, 2**20 + 9, replace=False, rng=1),
        "dense large subset": fn.choice(10**7, 2**20 + 9, replace=False, rng=1),
        "successive": fn.choice(200_000, 50_000, replace=False, p=uneven(200_000), rng=1),
        "lazy": fn.LazyPermutation(10**12, rng=1)[np.arange(100_000) * 9_999_991],
    }
    for name, make in ALL.items():
        sampler = make(1)
        batches = as_batches(sampler.draw(int(200_000 / sampler.batch_size)))
        drawn[name] = np.concatenate([batches.indices, batches.offsets])
    return {name: hashlib.sha256(rows.tobytes()).hexdigest() for name, rows in drawn.items()}
