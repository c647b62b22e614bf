"""The JSON Lines file in which a sweep records each point as it ends."""

import dataclasses
import fcntl
import json
import math
import os
import sys
import weakref
from collections.abc import Mapping
from typing import Any, BinaryIO, NoReturn, Self

from .file_reads import MIXED, OWN, Digests, Observed
from .stored_values import Json, decode, encode, sorted_json

# The fields that identify a point: "point", and "repeat" for a replicate.
Label = dict[str, Json]
FORMAT = 1
_HEADER = "fastnoise_sweep"
_open_files: weakref.WeakSet[BinaryIO] = weakref.WeakSet()
# A forked worker shares the lock, and would keep it if it outlived a killed sweep.
os.register_at_fork(after_in_child=lambda: [file.close() for file in list(_open_files)])


def point_key(label: Mapping[str, Any]) -> str:
    """The same text for the same point, in whatever order its values are given."""
    return sorted_json([label["point"], label.get("repeat", 0)])


@dataclasses.dataclass
class Record:
    """A finished point."""

    label: Label
    result: dict[str, Any]
    seconds: float = math.inf  # if the file does not say
    was: Label | None = None  # an earlier label, from which it was seeded
    is_vouched: bool = False  # whether it was kept on the user's word after the function changed

    def relabelled(self, label: Label) -> Self:
        return dataclasses.replace(self, label=label, was=self.label)


class SweepFile:
    """Locks and reads the file at `path`. It stays as it was until `begin`, and is only appended to after that."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, (str, os.PathLike)):
            raise TypeError(f"path must be a file's name, not {path!r:.60}")
        self.path = os.fspath(path)
        self.finished: dict[str, Record] = {}
        self.settings: dict[str, Json] = {}
        self.inputs: Digests = {}
        self._is_resumed = False
        self._file = open(self.path, "a+b")  # noqa: SIM115
        try:
            self._lock()
            _open_files.add(self._file)
            self._intact = self._read()
            self._length = self._file.tell()
            if not self.finished:
                # Without a finished point it binds nobody, and starts afresh.
                self._intact, self.settings, self.inputs = 0, {}, {}
        except BaseException:
            self._file.close()
            raise

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._refuse_second_writer()
        except OSError:
            # Lustre and some NFS mounts have no locks. Another process is then noticed when it writes.
            if any(not f.closed and os.path.sameopenfile(f.fileno(), self._file.fileno()) for f in list(_open_files)):
                self._refuse_second_writer()

    def _refuse_second_writer(self) -> NoReturn:
        raise ValueError(f"path {self.path!r} is being written by another sweep") from None

    def _read(self) -> int:
        """Take in the records, and return the length of the file without a torn last line."""
        self._file.seek(0)
        opening = f'{{"{_HEADER}": '.encode()
        if not opening.startswith(self._file.read(len(opening))):
            raise ValueError(f"path {self.path!r} is not a sweep file; choose another name")
        self._file.seek(0)
        intact = 0
        for number, line in enumerate(self._file, 1):
            try:
                record = json.loads(line) if line.strip() else {"settings": {}}
                version = record.get(_HEADER, FORMAT)
                if version == FORMAT and line.endswith(b"\n"):
                    self._take(record)
                    intact += len(line)
            except (ValueError, TypeError, KeyError, AttributeError):
                if self._file.read(1):
                    raise ValueError(f"line {number} of path {self.path!r} is damaged; fix or delete it") from None
                break
            if version != FORMAT:
                raise ValueError(f"path {self.path!r} has format {version}; this fastnoise reads format {FORMAT}")
        return intact

    def _take(self, line: dict[str, Json]) -> None:
        if "settings" in line:
            self.settings |= line["settings"]
            self.inputs = {} if line.get("function_changed") else self.inputs
            self.inputs |= line["settings"].get("inputs", {})
            for record in self.finished.values() if line.get("function_changed") else ():
                record.is_vouched = True
        elif "failure" not in line:
            label: Label = {name: line[name] for name in ("point", "repeat") if name in line}
            record = Record(label, dict(decode(line["result"])), float(line.get("seconds", math.inf)), line.get("was"))
            if record.was:
                earlier = self.finished.get(point_key(record.was)) or self.finished.get(point_key(label))
                record.is_vouched = earlier is not None and earlier.is_vouched
            self.remember(record)

    def remember(self, record: Record) -> None:
        if record.was:
            self.finished.pop(point_key(record.was), None)
        self.finished[point_key(record.label)] = record

    def refuse(self, reason: str, advice: str = "") -> NoReturn:
        raise ValueError(f"path {self.path!r} belongs to another sweep: {reason}. Choose another path{advice}")

    def require(self, settings: Mapping[str, Json], advice: str = "") -> None:
        """Refuse the file if it has one of these settings with another value."""
        for name, value in settings.items():
            if self.settings.get(name, value) != value:
                self.refuse(f"they differ in {name}", advice)

    def begin(self, settings: dict[str, Json], vouched: bool = False) -> None:
        """Start writing. With `vouched`, the finished points are kept on the user's word."""
        self._is_resumed = bool(self.finished)
        if self._intact < self._length:
            self._require_sole_writer()
            self._length = self._file.truncate(self._intact)
        if not self._intact:
            self._write({_HEADER: FORMAT, "settings": settings})
        elif vouched and self.finished:
            self._write({"settings": settings, "function_changed": True})
        else:
            self.update({name: value for name, value in settings.items() if self.settings.get(name, ...) != value})

    def announce(self, reused: int, total: int | None = None, remark: str = "") -> None:
        """Say how much of the work is taken from the file, if it had any."""
        if self._is_resumed:
            count = f"{reused} of {total}" if total else str(reused)
            noun = "point" if (total or reused) == 1 else "points"
            print(f"fastnoise: reused {count} {noun} from {self.path!r}{remark}", file=sys.stderr)

    def update(self, settings: dict[str, Json]) -> None:
        if settings:
            self._write({"settings": settings})

    def note_inputs(self, inputs: Digests) -> None:
        """Bring the file's digests up to these. An input that is the function's own stays so."""
        if changed := {name: new for name, new in inputs.items() if self.inputs.get(name) not in (new, OWN)}:
            self.update({"inputs": changed})

    def add(self, record: Record) -> dict[str, Any]:
        """Write a finished point, and return its result as a resumed sweep would read it."""
        if isinstance(record.result, Observed):
            files = record.result.files
            others = [name for name, new in files.items() if new != OWN and self.inputs.get(name) not in (None, new)]
            self.note_inputs(files | dict.fromkeys(others, MIXED))
        details: Label = {"seconds": record.seconds} if record.seconds < math.inf else {}
        details |= {"was": record.was} if record.was else {}
        self._write({**record.label, "result": encode(dict(record.result)), **details})
        return self.finished[point_key(record.label)].result

    def add_failure(self, label: Label, summary: str, traceback: str) -> None:
        self._write({**label, "failure": summary, "traceback": traceback})

    def _require_sole_writer(self) -> None:
        if os.fstat(self._file.fileno()).st_size != self._length:
            self._refuse_second_writer()

    def _write(self, line: dict[str, Json]) -> None:
        text = json.dumps(line, allow_nan=False).encode() + b"\n"
        self._require_sole_writer()
        try:
            self._file.write(text)
        finally:
            # Ctrl-C may come at any moment, and must not make this line look like another sweep's.
            self._file.flush()
            self._length = os.fstat(self._file.fileno()).st_size
        self._take(line)

    def close(self) -> None:
        self._file.close()
