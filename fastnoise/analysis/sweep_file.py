"""The JSON Lines file in which a sweep records each point as it ends."""

import fcntl
import json
import os
import weakref
from collections.abc import Mapping
from typing import Any, BinaryIO, Self

from .stored_values import decode, sorted_json

FORMAT = 1
_HEADER = "fastnoise_sweep"
_open_files: weakref.WeakSet[BinaryIO] = weakref.WeakSet()


def _close_inherited() -> None:
    # A forked worker shares the lock, and would keep it if it outlived a killed sweep.
    for file in list(_open_files):
        file.close()


os.register_at_fork(after_in_child=_close_inherited)


def point_key(label: Mapping[str, Any]) -> str:
    """The same text for the same point, in whatever order its values are given."""
    return sorted_json([label["point"], label.get("repeat", 0)])


class SweepFile:
    """Locks, checks and reads the file at `path`, and then appends to it. A refused file is left as it was.

    `settings` must agree with those of the same names in the file; the `changeable` ones replace them. A file
    without a finished point binds nobody, and starts afresh.
    """

    def __init__(
        self, path: str | os.PathLike[str], settings: dict[str, Any], changeable: set[str], advice: str = ""
    ) -> None:
        if not isinstance(path, (str, os.PathLike)):
            raise TypeError(f"path must be a file's name, not {path!r:.60}")
        self.path = os.fspath(path)
        self.finished: dict[str, dict[str, Any]] = {}
        self._settings: dict[str, Any] = {}
        self._file = open(self.path, "a+b")  # noqa: SIM115
        _open_files.add(self._file)
        try:
            self._lock()
            intact = self._read()
            is_news = not settings.items() <= self._settings.items()
            if self.finished:
                self._compare({name: value for name, value in settings.items() if name not in changeable}, advice)
            elif is_news:
                intact = 0
            self._file.truncate(intact)
            if not intact:
                self.append({_HEADER: FORMAT, "settings": settings})
            elif is_news:
                self.append({"settings": settings})
        except BaseException:
            self._file.close()
            raise

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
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
                    raise ValueError(f"line {number} of path {self.path!r} is damaged; mend or delete it") from None
                break
            if version != FORMAT:
                raise ValueError(f"path {self.path!r} has format {version}; this fastnoise reads format {FORMAT}")
        return intact

    def _take(self, record: dict[str, Any]) -> None:
        if "settings" in record:
            self._settings |= record["settings"]
        elif "failure" not in record:
            self.finished[point_key(record)] = dict(decode(record["result"]))

    def _compare(self, settings: dict[str, Any], advice: str) -> None:
        for name, value in settings.items():
            if self._settings.get(name, value) != value:
                remedy = f"Choose another path{'' if name == 'seed' else advice}"
                raise ValueError(f"path {self.path!r} belongs to another sweep: they differ in {name}. {remedy}")

    def append(self, record: dict[str, Any]) -> None:
        self._file.write(json.dumps(record, allow_nan=False).encode() + b"\n")
        self._file.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()
