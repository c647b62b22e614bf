"""Decides whether the points in a sweep's file still hold, and keeps in the file what the next resume will need."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from .early_digests import early_description, early_differences
from .fingerprints import digest
from .function_inputs import Digests, Inputs, differences, outside, written_between
from .reruns import Entries, differing, entries, is_telling, varies_by_itself
from .stored_values import Json, decode, encode, sorted_json
from .sweep_file import Label, Record, SweepFile, point_key
from .tasks import Failure, Outcome, Task, run_tasks

if TYPE_CHECKING:
    from concurrent.futures import Executor

Point = dict[str, Any]
# From a point and the label that seeds it to the call that computes it.
Caller = Callable[[Point, Label], Callable[[], dict[str, Any]]]
ADVICE = ", or pass function_changed=True if its finished points still hold"


def _has_objects(description: Json) -> bool:
    return isinstance(description, (dict, list)) and '{"$object": ' in sorted_json(description)


def _grid_inputs(points: list[Point], labels: list[Label]) -> dict[str, object]:
    """The values of a grid that may lead to code or to a file, which their labels do not cover."""
    found: dict[int, tuple[str, object]] = {}
    namesakes: Counter[str] = Counter()
    for point, label in zip(points, labels, strict=True):
        for name, value in point.items():
            is_new = id(value) not in found and not isinstance(value, np.ndarray)
            if is_new and (isinstance(value, str) or _has_objects(label["point"][name])):
                title = f"grid value {digest(label['point'][name])[:12]} of {name}"
                namesakes[title] += 1
                found[id(value)] = f"{title} ({namesakes[title]})", value
    return dict(found.values())


def _watched(call: Callable[[], dict[str, Any]], inputs: Inputs) -> dict[str, Any]:
    """Run a point, and see what it writes. Only the process that runs it can."""
    before = inputs.digests()
    return {"result": call(), "written": written_between(before, inputs.digests())}


def _without_digests(description: Json) -> Json:
    if isinstance(description, dict):
        return {key: item[0] if key == "$object" else _without_digests(item) for key, item in description.items()}
    return [_without_digests(item) for item in description] if isinstance(description, list) else description


def _as_stored(outcome: Outcome) -> Outcome:
    try:
        return outcome if isinstance(outcome, Failure) else dict(decode(encode(outcome)))
    except (TypeError, ValueError, RecursionError) as error:
        return Failure.of(error)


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
        self._file, self._caller, self._executor, self._varying = file, caller, executor, varying
        self._grid = {point_key(label): (point, label) for point, label in zip(points, labels, strict=True)}
        self._inputs = Inputs(function, _grid_inputs(points, labels), file.path)
        self._digests = self._inputs.digests()
        self._state: set[str] = set()
        self._unchecked: set[str] = set()

    @contextlib.contextmanager
    def running(self, seed: int | None, function_changed: bool) -> Iterator[None]:
        """Refuses the file, or else readies it for the points that are missing."""
        file, function = self._file, self._inputs.function
        while isinstance(function, functools.partial):
            function = function.func
        name = getattr(function, "__qualname__", type(function).__qualname__)
        if file.finished:
            file.require({"seed": seed})
            if not function_changed or "use of sizes" in file.settings:
                file.require({"function": name}, "" if function_changed else ADVICE)
        adopted = self._adopt_early_points()
        settings: dict[str, Json] = {"seed": seed, "function": name}
        stored: Digests = {}
        if file.finished and not function_changed:
            stored, self._state = file.settings.get("inputs", {}), set(file.settings.get("state", ()))
            if (group := self._check(stored)) != file.settings.get("group", 0):
                settings["group"] = group
        kept = outside(self._digests, self._state)
        settings |= {"inputs": stored | {name: self._digests[name] for name in kept}, "state": sorted(self._state)}
        file.begin(settings, vouched=function_changed)
        for record in adopted:
            file.add(record)
        reused = len(self._grid.keys() & file.finished.keys())
        unchecked = f"; not compared, as it varies by itself: {', '.join(sorted(self._unchecked))}"
        file.announce(reused, len(self._grid), unchecked if self._unchecked else "")
        try:
            yield
            if function_changed:
                self._keep_a_reference()
        finally:
            if written := outside(written_between(self._digests, self._inputs.digests()), self._state):
                file.update({"state": sorted({*self._state, *written})})

    def _point_of(self, record: Record) -> Point | None:
        """The arguments of a finished point, if the grid or the file has them."""
        if known := self._grid.get(point_key(record.label)):
            return known[0]
        return None if _has_objects(record.label["point"]) else decode(record.label["point"])

    def _call(self, record: Record) -> Callable[[], dict[str, Any]]:
        return self._caller(self._point_of(record) or {}, record.was or record.label)

    def _run(self, calls: list[Callable[[], dict[str, Any]]]) -> list[Outcome]:
        return run_tasks([Task({}, call) for call in calls], self._executor, None)

    def _entries(self, result: dict[str, Any]) -> Entries:
        return entries(result, self._varying)

    def _witness(self, records: list[Record]) -> Record | None:
        """The point to run again: the quickest of those that are likely to show a change."""

        def rank(record: Record) -> tuple[bool, bool, float]:
            return record.is_vouched, point_key(record.label) not in self._grid, record.seconds

        ranked = sorted((record for record in records if self._point_of(record) is not None), key=rank)
        peers = (record for record in ranked if rank(record)[:2] == rank(ranked[0])[:2])
        return next(
            (record for record in peers if is_telling(self._entries(record.expected))), next(iter(ranked), None)
        )

    def _check(self, stored: Digests) -> int:
        """Refuse a changed experiment. Returns the group for new points.

        Points are in one group if reruns have tied them to each other, so that one of them can speak for all.
        """
        file, records = self._file, list(self._file.finished.values())
        changed = outside(differences(stored, self._digests), self._state)
        # Code is never state, and a changed function should be refused before it is run.
        for name in (name for name in changed if isinstance(stored[name], dict)):
            file.refuse(f"they differ in the code of {name}", ADVICE)
        doubts = {} if "inputs" in file.settings else early_differences(self._inputs.function, file.settings)
        for name in (name for name, is_proof in doubts.items() if is_proof):
            file.refuse(f"they differ in {name}", ADVICE)

        reused = [file.finished[key] for key in self._grid if key in file.finished]
        groups = sorted({record.group for record in reused}) or [file.settings.get("group", 0)]
        reruns = []
        for witness in filter(None, (self._witness([r for r in records if r.group == group]) for group in groups)):
            if changed:
                outcome, changed = self._run_watched(witness, changed)
            elif self._entries(witness.expected):
                (outcome,) = self._run([self._call(witness)])
            else:
                outcome = witness.expected
            # A point that left the grid may be one that the program can no longer run.
            if reused or not isinstance(outcome, Failure):
                reruns.append((witness, outcome))
        # Reruns can clear a changed object or file, if they cover every result in the file.
        is_covered = len(reused) == len(records) and not any(
            name in r.result for r in records for name in self._varying
        )
        for name in outside(changed, self._inputs.unsure if is_covered else ()):
            file.refuse(f"they differ in {name}", ADVICE)
        for witness, outcome in reruns:
            self._compare(witness, outcome, changed)
        if changed or doubts:
            done = {id(witness) for witness, _ in reruns}
            others = [record for record in reused if id(record) not in done and self._entries(record.expected)]
            self._compare_all(others, changed, [*changed, *doubts][0])
        return reruns[-1][0].group if reruns else 1 + max(record.group for record in records)

    def _compare_all(self, records: list[Record], changed: list[str], doubt: str) -> None:
        if records:
            notice = (
                f"{doubt} may have changed, so all points are run again to compare; function_changed=True skips that"
            )
            print(f"fastnoise: {notice}", file=sys.stderr)
        # Rounds that double find a change early, and still fill an executor.
        for power in range(len(records).bit_length()):
            some = records[2**power - 1 : 2 ** (power + 1) - 1]
            for record, outcome in zip(some, self._run(list(map(self._call, some))), strict=True):
                self._compare(record, outcome, changed)

    def _run_watched(self, witness: Record, changed: list[str]) -> tuple[Outcome, list[str]]:
        """The outcome, and those of the `changed` inputs that the function does not write itself."""
        own = set(map(id, (self._point_of(witness) or {}).values()))
        values = {name: value for name, value in self._inputs.values.items() if id(value) in own}
        inputs = Inputs(self._inputs.function, values, self._file.path)
        (outcome,) = self._run([functools.partial(_watched, self._call(witness), inputs)])
        if isinstance(outcome, Failure):
            return outcome, changed
        self._state.update(outcome["written"])
        return outcome["result"], outside(changed, self._state)

    def _refuse_point(self, record: Record, finding: str, advice: str = "") -> NoReturn:
        self._file.refuse(f"run again, the point {record.label['point']!r:.200} {finding}", ADVICE + advice)

    def _fresh(self, record: Record, outcome: Outcome) -> Entries:
        if isinstance(outcome := _as_stored(outcome), Failure):
            self._refuse_point(record, f"raises {outcome.summary}")
        return self._entries(outcome)

    def _compare(self, record: Record, outcome: Outcome, changed: list[str]) -> None:
        """Refuse unless the outcome is the stored result. If no input `changed`, it may also vary by itself."""
        stored, first = self._entries(record.expected), self._fresh(record, outcome)
        names = [name for name in differing(stored, first) if name not in self._unchecked]
        if not names:
            return
        if changed:
            self._file.refuse(f"they differ in {changed[0]}", ADVICE)
        second = self._fresh(record, *self._run([self._call(record)]))
        for name in names:
            if not varies_by_itself(name, stored, first, second):
                now, then = (f"{result[name]!r:.60}" if name in result else "nothing" for result in (first, stored))
                remedy = f". If it may differ from run to run, pass varying={self._columns([name], record)}"
                self._refuse_point(record, f"gives {now} and not {then} as {name!r}", remedy)
        self._unchecked.update(names)
        if stored.keys() <= self._unchecked:
            raise ValueError(
                f"path {self._file.path!r} cannot be checked: every result differs from run to run. Seed the"
                " function with rng= and choose another path, or, if the experiment is unchanged, pass"
                f" varying={self._columns(self._unchecked, record)}"
            )

    def _columns(self, names: Collection[str], record: Record) -> list[str]:
        """What `varying` must be to cover these entries too."""
        columns = {name if name in record.expected else name.partition("[")[0] for name in names}
        return sorted({*self._varying, *columns})

    def _keep_a_reference(self) -> None:
        """Points that were vouched for need not repeat, so the next resume needs one that today's function gave."""
        records = list(self._file.finished.values())
        witness = self._witness(records)
        if witness and all(record.is_vouched for record in records) and self._entries(witness.result):
            outcome = _as_stored(*self._run([self._call(witness)]))
            if not isinstance(outcome, Failure):
                self._file.update({"reference": {**witness.label, "result": encode(outcome)}})

    def _adopt_early_points(self) -> list[Record]:
        """Give their present labels to the first release's points that hold functions, tensors or frames."""
        finished = self._file.finished
        orphans = {
            key: record
            for key, record in finished.items()
            if record.seconds == math.inf and not record.was and key not in self._grid
        }
        waiting = [known for key, known in self._grid.items() if key not in finished] if orphans else []
        values = {id(value): value for point, _ in waiting for value in point.values()}
        early = {place: early_description(value) for place, value in values.items()}
        adopted = []
        unsure: defaultdict[tuple[str, ...], list[Label]] = defaultdict(list)
        for point, label in waiting:
            key = point_key(label | {"point": {name: early[id(value)][0] for name, value in point.items()}})
            if key in orphans:
                adopted.append(orphans.pop(key).relabelled(label))
            elif doubtful := tuple(name for name, value in point.items() if early[id(value)][1]):
                unsure[doubtful].append(label)
        # Another Python wrote other digests. Points that are otherwise alike are paired in order, and put to the test.
        guesses = []
        for doubtful, labels in unsure.items():
            alike: defaultdict[str, deque[str]] = defaultdict(deque)
            for key, record in orphans.items():
                alike[_outline(doubtful, record.label)].append(key)
            for label in labels:
                if keys := alike[_outline(doubtful, label)]:
                    guesses.append(orphans.pop(keys.popleft()).relabelled(label))
        for guess, outcome in zip(guesses, map(_as_stored, self._run(list(map(self._call, guesses)))), strict=True):
            if not isinstance(outcome, Failure) and not differing(self._entries(guess.result), self._entries(outcome)):
                adopted.append(guess)
        for record in adopted:
            self._file.remember(record)
        return adopted


def _outline(doubtful: Collection[str], label: Label) -> str:
    point = {name: _without_digests(value) if name in doubtful else value for name, value in label["point"].items()}
    return point_key(label | {"point": point})
