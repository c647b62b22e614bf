"""The digests of a swept function's inputs, and how they differ from those in its file.

Inputs that the function itself changes are its own, such as logs and caches. The file marks them, and they are never
compared.
"""

import contextlib
import functools
import os
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from typing import Any

import numpy as np

from .file_reads import ABSENT, FILE, MIXED, OWN, SUSPECT, Digests, file_digests, file_name, is_suspect, version
from .fingerprints import digest
from .function_inputs import SOURCE, read_inputs
from .stored_values import sorted_json
from .suspects import spells
from .sweep_file import Label, SweepFile
from .tasks import Failure, Task, run_tasks

Point = dict[str, Any]
Grid = list[tuple[Point, Label]]
NUMBERS = (int, float, np.generic, np.ndarray)
UNSEEN = "what no digest shows"
# A suspect that changed while the sweep ran. Unlike OWN, it gives way if a point is seen to read the file.
OUTPUT = SUSPECT + OWN
# The most of a sweep's time that may go to looking for such files.
WATCHING_SHARE = 0.02


def _paths(inputs: Digests, suspects: bool) -> list[str]:
    files = (
        name for name, found in inputs.items() if found not in (None, OWN, OUTPUT) and is_suspect(found) == suspects
    )
    return [name.removeprefix(FILE) for name in files if name.startswith(FILE)]


def _present_digests(stored: Digests, folder: str) -> Digests:
    return file_digests(_paths(stored, False), folder) | file_digests(_paths(stored, True), folder, are_suspects=True)


def _spelled(points: Iterable[Point]) -> set[str]:
    """The values that may be part of a name."""
    return {
        str(value) for point in points for value in point.values() if isinstance(value, (str, int, float, np.number))
    }


def _grid_values(grid: Grid) -> dict[str, object]:
    """The values of a grid that may lead to code or to a file, which their labels do not cover."""
    pairs = ((label["point"][name], value) for point, label in grid for name, value in point.items())
    found = {sorted_json(d): v for d, v in pairs if isinstance(v, str) or not isinstance(v, NUMBERS)}
    return {f"grid value {digest(description)[:12]}": value for description, value in found.items()}


class Inputs:
    """`digests` are today's, of `function` from the module `home`. Those named in `varying` are not compared."""

    def __init__(
        self, file: SweepFile, function: object, home: str, grid: Grid, executor: Executor | None, varying: set[str]
    ) -> None:
        self._file, self._executor, self._varying = file, executor, varying
        self._spelled = _spelled(point for point, _ in grid)
        self._read_inputs = functools.partial(read_inputs, function, home, _grid_values(grid), self._spelled)
        self.folder = file.settings.get("folder", os.getcwd())
        named, self._suspects = self._read_inputs()
        self._versions, self._next_look = self._suspects.versions(), 0.0
        gone: Digests = {FILE + path: ABSENT for path in _paths(file.inputs, False) + _paths(file.inputs, True)}
        guessed = file_digests(self._versions, are_suspects=True)
        self.digests = gone | guessed | named | self._earlier_files() | {file_name(file.path): OWN}

    def changes(self) -> tuple[list[str], list[str]]:
        """The inputs that differ from the file's, and apart from them the suspects that do."""
        stored, now = {name: value for name, value in self._file.inputs.items() if value is not None}, self.digests
        exempt = tuple(f"{own}{mark}" for own in self._varying for mark in ".[")
        changed = [name for name in now | stored if stored.get(name) != now.get(name) and name not in self._varying]
        changed = [
            n for n in changed if {OWN, OUTPUT}.isdisjoint([stored.get(n), now.get(n)]) and not n.startswith(exempt)
        ]
        # Grid values come and go, with all that only they lead to. A part of what both sides have counts.
        both = {name for name in stored.keys() & now.keys() if not name.startswith(FILE)}
        parts = {name for name in changed if any(name[:end] in both for end, mark in enumerate(name) if mark in ".['")}
        suspects = {n for n in changed if n.startswith(FILE) and (n not in stored or is_suspect(now.get(n)))}
        inputs = [n for n in changed if n == UNSEEN or n in parts or (n in stored and n in now and n not in suspects)]
        # A file that arrives with new points, and is named after them, is theirs.
        new = self._spelled - _spelled(record.label["point"] for record in self._file.finished.values())
        arrived = (name for name in suspects if stored.get(name, ABSENT) == ABSENT)
        theirs = {name for name in arrived if any(spells(name.removeprefix(FILE), value) for value in new)}
        return inputs, sorted(suspects - theirs) if stored else []

    def _earlier_files(self) -> Digests:
        """The files behind the finished points, as they are now where the points run."""
        stored = self._file.inputs
        reading = functools.partial(_present_digests, stored, self.folder)
        is_needed = _paths(stored, False) or _paths(stored, True)
        (found,) = run_tasks([Task({}, reading)], self._executor if is_needed else None, None)
        return reading() if isinstance(found, Failure) else found

    def outputs(self, known: Digests) -> Digests:
        """The suspects that have changed since the last look, but for those of which a point has told more."""
        before, self._versions = self._versions, self._suspects.versions()
        names = (file_name(path) for path in before | self._versions if before.get(path) != self._versions.get(path))
        guessed = (name for name in names if is_suspect(known.get(name, SUSPECT)))
        return {name: OUTPUT for name in guessed if known.get(name) not in (ABSENT, SUSPECT + MIXED)}

    def watch(self) -> None:
        """Mark outputs as the points end, since the process may be killed."""
        if (start := time.monotonic()) >= self._next_look:
            self._file.update(self._file.news(self.outputs(self._file.inputs)))
            self._next_look = start + (time.monotonic() - start) / WATCHING_SHARE

    def learn_state(self) -> None:
        """Mark what the function has changed. Of files only new ones count, since others may replace the data."""
        for name, now in self._read_inputs()[0].items():
            before = self.digests.get(name, self._file.inputs.get(name) if name.startswith(FILE) else None)
            if now != before and not (before and (before.startswith(SOURCE) or name.startswith(FILE))):
                self.digests[name] = OWN

    @contextlib.contextmanager
    def learning(self) -> Iterator[None]:
        """Mark as the function's own whatever changes meanwhile, since compiled libraries write unseen."""
        versions = {path: version(path) for path in _paths(self.digests, False)}
        yield
        self.digests |= {FILE + path: OWN for path in versions if version(path) != versions[path]}
        self.digests |= self.outputs(self.digests)
        if self.changes()[0]:
            self.learn_state()
