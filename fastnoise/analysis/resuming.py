"""Decides whether the points in a sweep's file still hold.

Digests of the function's inputs say how much to check, and running points again decides:

    the source was edited       refuse
    no input has changed        run the quickest point again, which sees what has no digest
    a value or a file differs   run every point again, since it may be no setting but a start time or a flag

Inputs that change while the function runs are its own state, such as logs and caches. The file lists them, and they are
never compared.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from .early_digests import early_description, early_differences
from .fingerprints import digest
from .function_inputs import FILE, SOURCE, Digests, differences, input_digests, write_times
from .reruns import Entries, differing, entries, is_telling, varies_by_itself
from .stored_values import decode, encode, sorted_json
from .sweep_file import Label, Record, SweepFile, point_key
from .tasks import Failure, Outcome, Task, run_tasks

if TYPE_CHECKING:
    from concurrent.futures import Executor

Point = dict[str, Any]
# From a point and the label that seeds it to the call that computes it.
Caller = Callable[[Point, Label], Callable[[], dict[str, Any]]]
ADVICE = ", or pass function_changed=True if its finished points still hold"
# In place of a digest, when the file's points may come from several values of that input.
MIXED = "mixed"
UNSTEADY_DIGEST = re.compile(r'("\$object": \["(?!ndarray|LinearRisk)[^"]*"), "\w+"')
UNSEEN = "what no digest shows"


def _has_objects(description: Any) -> bool:
    return isinstance(description, (dict, list)) and '{"$object": ' in sorted_json(description)


def _grid_values(points: list[Point], labels: list[Label]) -> dict[str, object]:
    """The values of a grid that may lead to code or to a file, which their labels do not cover."""
    found: dict[str, object] = {}
    for point, label in zip(points, labels, strict=True):
        for name, value in point.items():
            if not isinstance(value, (int, float, np.generic, np.ndarray)) or isinstance(value, str):
                found.setdefault(sorted_json(label["point"][name]), value)
    return {f"grid value {digest(description)[:12]}": value for description, value in found.items()}


class Resumption:
    """One run of `sweep` on a file. Nothing is written until every check has passed."""

    def __init__(
        self,
        file: SweepFile,
        function: object,
        caller: Caller,
        points: list[Point],
        labels: list[Label],
        executor: Executor | None,
        varying: Collection[str],
    ) -> None:
        self._file, self._function, self._caller, self._executor = file, function, caller, executor
        self._grid = {point_key(label): (point, label) for point, label in zip(points, labels, strict=True)}
        self._read_inputs = functools.partial(input_digests, function, _grid_values(points, labels), file.path)
        self._inputs = self._read_inputs()
        self._state: set[str] = set(file.settings.get("state", ()))
        # The results that the caller said to vary, and the entries that were found to.
        self._varying, self._unchecked = varying, set[str]()

    @contextlib.contextmanager
    def running(self, seed: int | None, function_changed: bool) -> Iterator[None]:
        """Refuses the file, or else readies it for the points that are missing."""
        file, function = self._file, self._function
        while isinstance(function, functools.partial):
            function = function.func
        name = getattr(function, "__qualname__", type(function).__qualname__)
        file.require({"seed": seed})
        if not function_changed or "use of sizes" in file.settings:
            file.require({"function": name}, "" if function_changed else ADVICE)
        adopted = self._adopt_early_points()
        inputs = self._checked_inputs() if file.finished and not function_changed else self._inputs
        stale = {"reference": None} if function_changed else {}
        file.begin({"seed": seed, "function": name, "inputs": inputs, **stale}, vouched=function_changed)
        for record in adopted:
            file.add(record)
        remark = f"; not compared, as it varies by itself: {', '.join(sorted(self._unchecked))}"
        file.announce(len(self._grid.keys() & file.finished.keys()), len(self._grid), remark if self._unchecked else "")
        try:
            yield
            if function_changed:
                self._keep_a_reference()
        finally:
            self._learn_state()
            file.update({"state": sorted(self._state)} if self._state != set(file.settings.get("state", ())) else {})

    def _learn_state(self) -> None:
        """Of files, only new ones count, since others may replace the data during a long run."""
        now = self._read_inputs()
        for name in differences(self._inputs, now):
            is_code = self._inputs.get(name, "").startswith(SOURCE)
            if name in now and not is_code and not (name.startswith(FILE) and name in self._inputs):
                self._state.add(name)

    def _keep_a_reference(self) -> None:
        """Points that were vouched for need not repeat, so the next resume needs one that today's function gave."""
        records = list(self._file.finished.values())
        if all(record.is_vouched for record in records) and (witness := self._witness(records)):
            (outcome,) = self._rerun([witness])
            with contextlib.suppress(TypeError):
                if not isinstance(outcome, Failure):
                    self._file.update({"reference": [point_key(witness.label), encode(outcome)]})

    def _references(self) -> list[Record]:
        key, result = self._file.settings.get("reference") or (None, None)
        return [replace(self._file.finished[key], result=decode(result))] if key in self._file.finished else []

    def _changes(self, stored: Digests) -> list[str]:
        """Files come and go, and so do the grid's values with all that only they lead to."""
        return [
            name
            for name in differences(stored, self._inputs)
            if name not in self._state
            and not any(re.match(rf"{re.escape(own)}($|[.\[])", name) for own in self._varying)
            and ((name in stored and name in self._inputs) or name == UNSEEN or _is_entry(name, stored, self._inputs))
        ]

    def _checked_inputs(self) -> Digests:
        """Refuse a changed experiment. Returns the digests that the file's points have from now on."""
        file, stored = self._file, self._file.settings.get("inputs", {})
        for name in self._changes(stored):
            if stored.get(name, "").startswith(SOURCE) and self._inputs.get(name, "").startswith(SOURCE):
                file.refuse(f"they differ in the code of {name}", ADVICE)
        early = [] if "inputs" in file.settings else early_differences(self._function, file.settings)
        reused = [file.finished[key] for key in self._grid if key in file.finished]
        own = ([r for r in records if not r.is_vouched] for records in (reused, file.finished.values()))
        witness = next(filter(None, map(self._witness, [*own, self._references()])), None)
        times = write_times(self._inputs)
        (outcome,) = self._rerun([witness]) if witness else [None]
        self._state.update(differences(times, write_times(self._inputs)))
        # A point that left the grid may be one that the program can no longer run.
        if isinstance(outcome, Failure) and witness and point_key(witness.label) not in self._grid:
            witness = None
        if self._changes(stored):
            self._learn_state()
        changed = self._changes(stored)
        doubts = [name for name in changed + early if name != UNSEEN]
        if doubts and not self._can_clear(reused or ([witness] if witness else [])):
            self._refuse_input(doubts[0])
        if witness and outcome is not None:
            self._compare(witness, outcome, doubts)
        if changed or early:
            others = [record for record in reused if record is not witness and not record.is_vouched]
            self._compare_all(others, doubts, (changed + early)[0])
        inputs = {name: value for name, value in stored.items() if name not in changed} | self._inputs
        if len(reused) < len(file.finished):
            # The points outside the grid are checked when they are next asked for.
            inputs |= dict.fromkeys([*changed, *([UNSEEN] if early or not (witness or reused) else [])], MIXED)
        return inputs

    def _can_clear(self, records: list[Record]) -> bool:
        """Whether running these points again can show that a changed input does not matter."""
        is_whole = all(not record.is_vouched and record.result.keys().isdisjoint(self._varying) for record in records)
        return is_whole and any(record.result for record in records)

    def _point_of(self, record: Record) -> Point | None:
        """The arguments of a finished point, if the grid or the file has them."""
        if known := self._grid.get(point_key(record.label)):
            return known[0]
        return None if _has_objects(record.label["point"]) else decode(record.label["point"])

    def _rerun(self, records: list[Record]) -> list[Outcome]:
        tasks = [Task({}, self._caller(self._point_of(record) or {}, record.was or record.label)) for record in records]
        return run_tasks(tasks, self._executor, None)

    def _witness(self, records: list[Record]) -> Record | None:
        """The point to run again: the quickest of those that are likely to show a change."""
        usable = sorted(records, key=lambda record: record.seconds)
        ranked = [r for r in usable if entries(r.result, self._varying) and self._point_of(r) is not None]
        return next((r for r in ranked if is_telling(entries(r.result, self._varying))), next(iter(ranked), None))

    def _compare_all(self, records: list[Record], changed: list[str], doubt: str) -> None:
        if records:
            notice = f"{doubt} may have changed, so all points are run again to compare"
            print(f"fastnoise: {notice}; function_changed=True skips that", file=sys.stderr)
        # Rounds that double find a change early, and still fill an executor.
        for power in range(len(records).bit_length()):
            some = records[2**power - 1 : 2 ** (power + 1) - 1]
            for record, outcome in zip(some, self._rerun(some), strict=True):
                self._compare(record, outcome, changed)

    def _refuse_input(self, name: str) -> NoReturn:
        remedy = (
            f". If it does not bear on the results, add {name!r} to varying=" if "inputs" in self._file.settings else ""
        )
        self._file.refuse(f"they differ in {name}", ADVICE + remedy)

    def _refuse_point(self, record: Record, finding: str, advice: str = "") -> NoReturn:
        self._file.refuse(f"run again, the point {record.label['point']!r:.200} {finding}", ADVICE + advice)

    def _fresh(self, record: Record, outcome: Outcome) -> Entries:
        if isinstance(outcome, Failure):
            self._refuse_point(record, f"raises {outcome.summary}")
        try:
            return entries(decode(encode(outcome)), self._varying)
        except TypeError as error:
            self._refuse_point(record, f"gives what it did not before: {error}")

    def _compare(self, record: Record, outcome: Outcome, changed: list[str]) -> None:
        """Refuse unless the outcome is the stored result. If no input `changed`, it may also vary by itself."""
        stored, first = entries(record.result, self._varying), self._fresh(record, outcome)
        names = [name for name in differing(stored, first) if name not in self._unchecked]
        if not names:
            return
        if changed:
            self._refuse_input(changed[0])
        second = self._fresh(record, *self._rerun([record]))
        columns = {name: name if name in record.result else name.partition("[")[0] for name in [*stored, *first]}
        for name in names:
            if not varies_by_itself(name, stored, first, second):
                now, then = (f"{result[name]!r:.60}" if name in result else "nothing" for result in (first, stored))
                remedy = f". If it may differ from run to run, pass varying={sorted({*self._varying, columns[name]})}"
                self._refuse_point(record, f"gives {now} and not {then} as {name!r}", remedy)
        self._unchecked.update(names)
        if stored.keys() <= self._unchecked:
            raise ValueError(
                f"path {self._file.path!r} cannot be checked: every result differs from run to run. Seed the"
                " function with rng= and choose another path, or, if the experiment is unchanged, pass"
                f" varying={sorted({*self._varying, *columns.values()})}"
            )

    def _adopt_early_points(self) -> list[Record]:
        """Give their present labels to the first release's points that hold functions, tensors or frames."""
        finished = self._file.finished
        orphans = {key: record for key, record in finished.items() if record.is_early and key not in self._grid}
        waiting = [known for key, known in self._grid.items() if key not in finished] if orphans else []
        values = {id(value): value for point, _ in waiting for value in point.values()}
        early = {place: early_description(value) for place, value in values.items()}
        adopted, unmatched = [], []
        for point, label in waiting:
            key = point_key(label | {"point": {name: early[id(value)] for name, value in point.items()}})
            if key in orphans:
                adopted.append(orphans.pop(key).relabelled(label))
            else:
                unmatched.append(label)
        # Another Python wrote other digests. Points that are otherwise alike are paired, and put to the test.
        alike: defaultdict[str, list[Record]] = defaultdict(list)
        for key, record in reversed(orphans.items()):
            alike[UNSTEADY_DIGEST.sub(r"\1", key)].append(record)
        candidates = ((label, alike[UNSTEADY_DIGEST.sub(r"\1", point_key(label))]) for label in unmatched)
        guesses = [records.pop().relabelled(label) for label, records in candidates if records]
        for guess, outcome in zip(guesses, self._rerun(guesses), strict=True):
            with contextlib.suppress(ValueError):
                if not differing(entries(guess.result, self._varying), self._fresh(guess, outcome)):
                    adopted.append(guess)
        for record in adopted:
            self._file.remember(record)
        return adopted


def _is_entry(name: str, stored: Digests, now: Digests) -> bool:
    """Whether a name that only one side has is a part of something that both have."""
    return any(name[:end] in stored and name[:end] in now for end, mark in enumerate(name) if mark in ".['")
