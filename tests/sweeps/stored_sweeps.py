"""The experiments behind the files `stored/sweep-*`, which the first release wrote by running this module.

The files must never be written again, and these functions must stay as they are. All data is exact in binary.
"""

import dataclasses
import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np
from scipy import sparse

import fastnoise as fn
from fastnoise.cli import main

from ..support.paths import STORED

CALLS = []
SETTINGS = {"scale": 1.5, "shifts": [1, 2]}
X = (np.arange(120.0).reshape(40, 3) * 7 % 11 - 5) / 4
Y = np.arange(40) * 5 % 7 % 2


@dataclasses.dataclass
class Config:
    rate: float


def square(t):
    return t * t


def cube(t):
    return t**3


def power(exponent):
    return lambda t: t**exponent


def unsorted_counts():
    """A matrix that must be converted, and whose columns are out of order."""
    return sparse.csr_array(([1, 5, 2, 3, 4], [1, 0, 2, 1, 0], [0, 2, 4, 5]), shape=(3, 3))


def plain(a, b, offset=0.25):
    CALLS.append(a)
    return {"x": SETTINGS["scale"] * square(a) + b + offset, "row": X[a], "word": f"{a}"}


def seeded(value, rng):
    CALLS.append(value)
    return {"draw": int(rng.integers(2**62))}


def applied(step, t, rng):
    CALLS.append(t)
    return {"draw": int(rng.integers(2**62)), "x": float(step(t))}


def at_zero(risk, rng):
    CALLS.append(risk)
    return {"draw": int(rng.integers(2**62)), "x": float(risk.gradient(np.zeros(3)) @ [1, 2, 4])}


def values():
    plain_values = [1, 1.0, 1, None, "text", b"\0", 2j, float("nan"), (1, [2]), {"k": 1}, {1: 2}, np.float32(0.5)]
    data = [X, X.astype(np.float32), np.array(["a", None]), sparse.csr_array(X), {"a", "b"}, range(3), Path("a/b")]
    named = [fn.Reshuffling, Config, Config(0.5), np.tanh, np.dtype("f4")]
    samplers = [fn.WithReplacement(9, 2, rng=0), fn.Poisson(9, 2), fn.Importance([1, 3], 1, rng=1)]
    stream = fn.GaussianRegression([1.0, 0.5], 1.0, 0.5)
    risks = [first_rows(40), fn.LinearRisk(sparse.csr_array(X), Y, "hinge"), stream, stream.sample(9, rng=0)]
    return [*plain_values, *data, *named, *samplers, *risks]


def steps():
    return [square, cube, lambda t: t + 1, lambda t: 2 * t, power(4), power(5), functools.partial(pow, 3)]


def first_rows(n):
    return fn.LinearRisk(X[:n], Y[:n], "logistic", l2=0.125)


def counted_rows():
    return fn.LinearRisk(unsorted_counts(), [1.0, 2.0, 4.0], "quadratic")


def noise_options():
    schemes = ["with-replacement", "poisson", "importance", "stratified"]
    return {"sizes": [20, 40], "batch_sizes": [2, 8], "schemes": schemes, "batches": 50, "rng": 3}


# Each takes `path` and further options.
CALLS_OF = {
    "plain": lambda **o: fn.sweep(plain, {"a": [1, 2, 3], "b": [0.5, 2]}, **o),
    "values": lambda **o: fn.sweep(seeded, {"value": values()}, rng=5, **o),
    "functions": lambda **o: fn.sweep(applied, {"step": steps(), "t": [1, 2, 3]}, rng=5, **o),
    "risks": lambda **o: fn.sweep(at_zero, {"risk": [counted_rows(), first_rows(9)]}, rng=5, **o),
    "noise": lambda **o: fn.noise_sweep(first_rows, [X[0], X[1]], **noise_options() | o),
    "noise-minimiser": lambda **o: fn.noise_sweep(first_rows, lambda risk: risk.minimize(), **noise_options() | o),
    "noise-sparse": lambda **o: fn.noise_sweep(counted_rows(), X[0], batch_sizes=[1, 2], batches=50, rng=3, **o),
}
MEASURED = ["--batch-sizes", "2,8", "--batches", "50"]
COMMANDS = {
    "generated": ["--sizes", "1e2,1e3", *MEASURED],
    "generated-minimize": ["--sizes", "1e2,1e3", "--l2", "0.01", "--minimize", *MEASURED],
    "file": [str(STORED / "sweep-data.npy"), "--schemes", "all", *MEASURED],
    "file-minimize": [str(STORED / "sweep-data.npy"), "--l2", "0.01", "--intercept", "--minimize", *MEASURED],
}

if __name__ == "__main__":
    np.save(STORED / "sweep-data.npy", np.c_[X, Y])
    with tempfile.TemporaryDirectory() as folder:
        for name, call in CALLS_OF.items():
            call(path=f"{folder}/sweep-{name}.jsonl")
        for name, arguments in COMMANDS.items():
            main(["sweep", *arguments, "--checkpoint", f"{folder}/sweep-command-{name}.jsonl"])
        shutil.copytree(folder, STORED, dirs_exist_ok=True)
