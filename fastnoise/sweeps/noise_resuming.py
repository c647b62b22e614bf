"""Decides whether the points in a noise sweep's file still hold."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from .._core.runtime.aliases import Floats
from ..inputs.matrix import is_sparse
from ..losses.base import Loss
from ..risks.base import Risk
from ..risks.linear import LinearRisk
from .fingerprints import fingerprint, is_ours
from .reruns import distance
from .stored_values import Json, decode, encode
from .sweep_file import SweepFile
from .swept_schemes import SchemeOptions, Summary
from .tasks import Failure, Outcome

# A file keeps `w` itself up to this many numbers.
MOST_STORED = 1 << 16
# As shares of a point's largest entry: a nearer `w` is the same but for rounding, and a farther one is another.
SAME_POINT, OTHER_POINT = 1e-9, 1e-3


class Case(NamedTuple):
    """One size of data."""

    risk: Risk
    points: Floats
    options: SchemeOptions


# Reads a case's data again, and gives each summary in the file with its fresh outcome.
Rereader = Callable[[Case], Iterable[tuple[Summary, Outcome]]]


def _are_alike(pairs: Iterable[tuple[Summary, Outcome]]) -> bool:
    """Whether fresh readings give the stored summaries, to rounding."""

    def numbers(summary: Summary, keys: Iterable[str]) -> list[Any]:
        # At a minimiser the mean is nothing but rounding, so it counts beside the spread.
        if "squared_mean" not in summary:
            return [summary[key] for key in keys]
        second = summary["variance"] + summary["squared_mean"]
        mean = np.ravel(summary["data_mean"]) + 2 * math.sqrt(second) if "data_mean" in keys else None
        return [summary["variance"], second, mean]

    for stored, fresh in pairs:
        if isinstance(fresh, Failure):
            return False
        old, new = stored.get("points", [stored]), fresh.get("points", [fresh])
        if len(old) != len(new) or any(
            distance(numbers(a, a), numbers(b, a)) > 1 for a, b in zip(old, new, strict=True)
        ):
            return False
    return True


def _runs_users_code(risk: Risk) -> bool:
    """Such a risk may depend on anything and keep a log or a cache, so only its results can tell."""
    loss = risk.known_loss
    return not is_ours(type(risk)) or (loss is not None and (type(loss) is Loss or not is_ours(type(loss))))


def _checked(file: SweepFile, case: Case, sized: bool, reread: Rereader) -> tuple[Case, dict[str, Json]]:
    """Refuse a file with other data or points for this size. Returns the case as the file has it, and its settings."""
    data, w, strata, values = (
        f"{name} at n = {case.risk.n}" if sized else name
        for name in ("risk and its data", "w", "strata", "values of w")
    )
    if values in file.settings and (kept := decode(file.settings[values])).shape == case.points.shape:
        old, new = kept.reshape(len(kept), -1), case.points.reshape(len(kept), -1)
        gaps, scales = np.abs(old - new).max(1), np.abs(old).max(1)
        if (gaps <= SAME_POINT * scales).all():
            # Even rounding can move a row across a kink of the loss.
            case = case._replace(points=kept)
        elif (gaps > OTHER_POINT * np.maximum(scales, SAME_POINT)).any():
            file.refuse(f"they differ in {w}")
    is_users = _runs_users_code(case.risk)
    parts = {data: "the user's" if is_users else case.risk, w: case.points, strata: case.options.strata}
    settings: dict[str, Json] = {name: fingerprint(value) for name, value in parts.items() if value is not None}
    doubts = [name for name, value in settings.items() if file.settings.get(name, value) != value]
    # The first release, whose files lack the values of w, digested sparse rows in the order of their storage.
    may_differ = values not in file.settings and isinstance(case.risk, LinearRisk) and is_sparse(case.risk.X)
    if strata in doubts or (data in doubts and not (may_differ or is_users)):
        file.refuse(f"they differ in {data if data in doubts else strata}")
    if is_users:
        doubts.append(data)
    if doubts and not _are_alike(reread(case)):
        file.refuse(f"they differ in {doubts[0]}")
    return case, settings | {values: encode(case.points if case.points.size <= MOST_STORED else np.empty(0))}


def begin_file(
    file: SweepFile,
    cases: dict[int, Case],
    case_at: Callable[[int], Case] | None,
    options: dict[str, Json],
    reread: Rereader,
) -> None:
    """Refuse a file from another sweep. Each size has its own settings in it, so that sizes can be added.

    `case_at` makes the case of any size, if the sweep has sizes. `cases` take the file's `w` where it is the same.
    """
    settings = {"function": "fastnoise.noise_sweep", "use of sizes": case_at is not None, **options}
    file.require(settings)
    finished = {record.label["point"]["n"] for record in file.finished.values()}
    if case_at and finished and finished.isdisjoint(cases):
        # Only a size that both have can show that the experiment is the same.
        try:
            shared = case_at(min(finished))
        except Exception:
            # The program can no longer make that size. Its points are checked if it is ever asked for again.
            pass
        else:
            _checked(file, shared, True, reread)
    for n in sorted(cases):
        cases[n], own = _checked(file, cases[n], case_at is not None, reread)
        settings |= own
    file.begin(settings)
