"""Ends the run with a table of ratios."""

import math
from collections import defaultdict

import pytest

from .race import NOTES, OURS

RESULTS = defaultdict(dict)


@pytest.fixture
def results():
    return RESULTS


def duration(seconds):
    unit, scale = next(
        (unit, scale) for unit, scale in (("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 0)) if seconds >= scale
    )
    return f"{seconds / (scale or 1e-9):.3g} {unit}"


def comparisons(job, times):
    """(peer, its time, target) for the fastest of the main peers, and for each peer that has its own target."""
    groups = defaultdict(list)
    for name, seconds in times.items():
        label = name.removeprefix("blas_")
        if name != OURS:
            groups[label if label in (job.apart or {}) else None].append((seconds, label))
    for group, entries in groups.items():
        seconds, name = min(entries)
        yield name, seconds, job.target if group is None else job.apart[group]


def write_grid(write, ratios):
    rows, columns = (list(dict.fromkeys(cell[side] for cell in ratios)) for side in (0, 1))
    write(f"\n| Call | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for row in rows:
        cells = [ratios.get((row, column)) for column in columns]
        texts = ["" if ratio is None else f"{ratio:.1f}" if ratio >= 1 else f"**{ratio:.2f}**" for ratio in cells]
        write(f"| {row} | {' | '.join(texts)} |")


def pytest_terminal_summary(terminalreporter):
    write, means, grid = terminalreporter.write_line, defaultdict(list), {}
    terminalreporter.section("ratios of median times: the peer's over fastnoise's")
    write("| Job | fastnoise | Against the fastest peer (its time): ratio, target |\n|---|---|---|")
    for job, times in RESULTS.items():
        if OURS not in times:
            continue
        if job.cell:
            for _, seconds, _ in comparisons(job, times):
                grid[job.cell] = seconds / times[OURS]
            continue
        cells = []
        for peer, seconds, target in comparisons(job, times):
            ratio = seconds / times[OURS]
            verdict = "" if target is None else f", {target:.3g}" + (" **missed**" if ratio < target else "")
            cells.append(f"{peer} ({duration(seconds)}): {ratio:.3g}{verdict}")
            if getattr(job, "series", None) and peer not in (job.apart or {}):
                means[job.series].append(ratio)
        write(f"| {job.name} | {duration(times[OURS])} | {'; '.join(cells)} |")
    if grid:
        write_grid(write, grid)
    for series, ratios in means.items():
        write(f"\n{series}: geometric mean {math.prod(ratios) ** (1 / len(ratios)):.3g}, least {min(ratios):.3g}")
    for note in NOTES:
        write(f"\n{note}")
