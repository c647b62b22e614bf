"""How each call's speed grows with its threads."""

import contextlib
import statistics
import time

import fastnoise as fn

from .race import NOTES
from .test_busy import CALLS, CORES, moments, on_generated_rows, on_risk

LARGE_CALLS = {
    "`gradient`, 1e6 x 100": lambda: on_risk(10**6, 100, lambda risk, w, _: risk.gradient(w)),
    "`moments`, CSR, 2e6 x 60,000": lambda: on_risk(2_000_000, 60_000, moments, "CSR"),
    "`moments`, 20,000 x 5000": lambda: on_risk(20_000, 5000, moments),
    "`simulate`, 100,000 batches": lambda: on_risk(
        200_000, 50, lambda r, w, s: fn.simulate(r.gradients(w), s, batches=100_000)
    ),
    "`sgd`, 64 runs": lambda: on_risk(20_000, 20, lambda r, w, s: fn.sgd(r, w, s, 0.1, steps=2000, runs=64)),
    "`permutation(5e7)`": lambda: lambda: fn.permutation(50_000_000, rng=0),
    "1e6 of 1e9 without replacement": lambda: fn.WithoutReplacement(10**9, 10**6, rng=0).draw,
    "`moments`, 3e7 generated rows": lambda: on_generated_rows(3 * 10**7),
}
COUNTS = [2**power for power in range(CORES.bit_length())]


def median_seconds(call, threads):
    times, stop = [], time.perf_counter() + 0.25
    with fn.threads(threads) if threads else contextlib.nullcontext():
        while len(times) < 3 or time.perf_counter() < stop:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def test_scaling():
    lines = [f"| Call | 1 thread | {' | '.join(map(str, COUNTS[1:]))} | default |", f"|{'---|' * (len(COUNTS) + 2)}"]
    for name, make in (CALLS | LARGE_CALLS).items():
        call = make()
        alone, *others = (median_seconds(call, threads) for threads in (*COUNTS, None))
        lines.append(f"| {name} | {1e3 * alone:.3g} ms | {' | '.join(f'{alone / other:.1f}' for other in others)} |")
    NOTES.append("\n".join(lines))
