"""The headline jobs on this build and on another: `python -m benchmarks.against_build OTHER_CHECKOUT`.

A process for each build stays alive, and the two take short turns, so that a drift of the machine hits both alike.
"""

import functools
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import fastnoise as fn

from .problems import make_problem

TURNS, TURN_SECONDS = 15, 0.03
# A build's threads spin for a while after its turn.
PAUSE_SECONDS = 0.02


def on_risk(call, n, m, loss="logistic", layout="float64", **options):
    X, y, w = make_problem(n, m, loss, layout, entries=12)
    return functools.partial(call, fn.LinearRisk(X, y, loss, l2=1e-3), w, **options)


def moments(risk, w, **options):
    return fn.moments(risk.gradients(w), **options)


def gradient(risk, w, rows=None):
    return risk.gradient(w, rows)


def simulate(risk, w, batches, sampler=None):
    return fn.simulate(risk.gradients(w), sampler or fn.WithReplacement(risk.n, 64, rng=0), batches=batches)


def sgd(risk, w, size, **options):
    return fn.sgd(risk, w, fn.WithReplacement(risk.n, size, rng=0), 0.01, **options)


def importance(n, size=64):
    return fn.Importance(np.random.default_rng(0).random(n) + 0.1, size, rng=0)


def draw_and_update(sampler, weights):
    rows = sampler.draw()
    sampler.correction(rows)
    sampler.update(rows, weights)


def generated(n):
    return fn.GaussianRegression(np.ones(10), 1.0, 1.0).sample(n, rng=0), np.zeros(10)


JOBS = {
    "draw 32 of 1e6": lambda: fn.WithoutReplacement(10**6, 32, rng=0).draw,
    "draw 32 of an epoch": lambda: fn.Reshuffling(10**6, 32, rng=0).draw,
    "draw 32 of 1000 by weight": lambda: importance(1000, 32).draw,
    "draw 5000 batches": lambda: functools.partial(fn.WithoutReplacement(10**6, 32, rng=0).draw, 5000),
    "draw 5000 weighted batches": lambda: functools.partial(importance(10**6).draw, 5000),
    "draw, correct and update": lambda: functools.partial(draw_and_update, importance(10**6), np.ones(64)),
    "permutation of 1e6": lambda: functools.partial(fn.permutation, 10**6, rng=0),
    "moments, 1000 x 10": lambda: on_risk(moments, 1000, 10),
    "moments, array of 1000 x 10": lambda: functools.partial(fn.moments, make_problem(1000, 10)[0]),
    "moments, 30,000 x 12": lambda: on_risk(moments, 30_000, 12),
    "moments, 1e6 x 50": lambda: on_risk(moments, 10**6, 50),
    "moments, float32": lambda: on_risk(moments, 200_000, 70, layout="float32"),
    "moments, Fortran": lambda: on_risk(moments, 200_000, 30, layout="Fortran"),
    "moments, CSR": lambda: on_risk(moments, 100_000, 300, layout="CSR"),
    "moments, softmax": lambda: on_risk(moments, 50_000, 40, "softmax"),
    "moments, covariance": lambda: on_risk(moments, 5000, 200, covariance=True),
    "moments, 1e6 generated rows": lambda: functools.partial(moments, *generated(10**6)),
    "gradient of 32 rows": lambda: on_risk(gradient, 1000, 10, rows=np.arange(32)),
    "gradient, 20,000 x 50": lambda: on_risk(gradient, 20_000, 50),
    "simulate 100 batches": lambda: on_risk(simulate, 20_000, 50, batches=100),
    "simulate 5000 batches": lambda: on_risk(simulate, 20_000, 50, batches=5000),
    "simulate 5000 batches, CSR": lambda: on_risk(simulate, 20_000, 300, layout="CSR", batches=5000),
    "simulate 100 weighted batches": lambda: on_risk(simulate, 20_000, 50, batches=100, sampler=importance(20_000)),
    "simulate 5000 weighted batches": lambda: on_risk(simulate, 20_000, 50, batches=5000, sampler=importance(20_000)),
    "sgd, single rows": lambda: on_risk(sgd, 20_000, 50, size=1, steps=50_000),
    "sgd, single rows, quadratic": lambda: on_risk(sgd, 2000, 10, "quadratic", size=1, steps=50_000),
    "sgd, single rows, CSR": lambda: on_risk(sgd, 20_000, 300, layout="CSR", size=1, steps=50_000),
    "sgd, 200 runs of single rows": lambda: on_risk(sgd, 2000, 10, size=1, steps=1000, runs=200),
    "sgd, 8 runs of batches of 64": lambda: on_risk(sgd, 20_000, 50, size=64, steps=200, runs=8),
    "sgd, batches of 16, CSR": lambda: on_risk(sgd, 20_000, 300, layout="CSR", size=16, steps=3000),
    "sgd, batches of 8192": lambda: on_risk(sgd, 20_000, 50, size=8192, steps=20),
    "sgd, 10 steps": lambda: on_risk(sgd, 20_000, 50, size=64, steps=10),
}


def serve():
    """Answer each job's name with the mean seconds of a call over one turn."""
    prepared = functools.lru_cache(maxsize=1)(lambda name: JOBS[name]())
    for line in sys.stdin:
        call = prepared(line.strip())
        call()
        start, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < TURN_SECONDS:
            for _ in range(calls + 1):
                call()
            calls += calls + 1
        print(elapsed / calls, flush=True)


def start(checkout):
    # The package comes from that checkout, and the jobs from this one.
    program = f"import sys; sys.path.insert(0, {str(checkout)!r}); import fastnoise; "
    program += f"sys.path[0] = {str(Path(__file__).parents[1])!r}; from {__spec__.name} import serve; serve()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", program], text=True, bufsize=1, **pipes)


def turn(process, name):
    time.sleep(PAUSE_SECONDS)
    print(name, file=process.stdin)
    return float(process.stdout.readline())


def main(other, *words):
    with start(Path(__file__).parents[1]) as ours, start(Path(other).resolve()) as theirs:
        print("| Job | Time | Over the other build's |\n|---|---|---|")
        for name in (name for name in JOBS if all(word in name for word in words)):
            times = [(turn(ours, name), turn(theirs, name)) for _ in range(TURNS)]
            seconds, ratio = statistics.median(a for a, _ in times), statistics.median(a / b for a, b in times)
            print(f"| {name} | {1e6 * seconds:.2f} µs | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
