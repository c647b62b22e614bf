"""The files that a sweep's points use, as Python's audit events show them, and their digests."""

import ast
import contextlib
import fnmatch
import functools
import glob
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .fingerprints import digest, hashed, is_installed
from .source_code import syntax

# By a name that suits a message. None stands for an input that has gone.
Digests = dict[str, str | None]
# Starts the name of a file, or of a pattern that stands for the names that match it.
FILE = "file "
# In place of a digest: the points may come from several values of that input; the function itself changes it.
MIXED, OWN = "mixed", "own"
# Starts the digest of a listing, or of a file that no point was seen to read. A change in it proves nothing.
SUSPECT = "suspect "
ABSENT = SUSPECT + "absent"
# A larger suspect is known by its size and time, since a folder may hold far more than the points read.
LARGEST_READ_SUSPECT = 1 << 20
NO_DATA = re.compile(r"^/(proc|sys|etc|usr/share)/|/__pycache__/|/\.(cache/)?matplotlib/")
LISTINGS = {"os.listdir", "os.scandir", "pathlib.Path.glob", "pathlib.Path.rglob"}
EVENTS = {"open", "exec", "os.rename", "glob.glob/2", *LISTINGS}
# For each running point, the paths that it has used, with their versions at the time.
_running: dict[int, dict[str, str]] = {}
# By run. What a failed point has read may reach later ones through a cache.
_unreported: dict[str, dict[str, str]] = {}


class Observed(dict[str, Any]):
    """A point's result, with the digests of the files behind it."""

    files: Digests


def file_name(path: str) -> str:
    """Relative within the working directory, so that a project may move."""
    return FILE + os.path.abspath(path).removeprefix(os.getcwd() + os.sep)


def version(path: str) -> str:
    """Changes whenever the file is written. Empty if there is none."""
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)
        return str((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return ""


@functools.lru_cache(maxsize=1 << 17)
def _file_digest(path: str, version: str) -> str:
    with open(path, "rb") as file:
        if path.endswith(".py"):
            return digest(syntax(ast.parse(file.read())))
        return hashed(iter(functools.partial(file.read, 1 << 20), b""))


def is_suspect(found: str | None) -> bool:
    return found is not None and found.startswith(SUSPECT)


def file_digests(paths: Iterable[str], folder: str = "", *, are_suspects: bool = False) -> Digests:
    """Of those that exist, here or else in `folder`."""
    found: Digests = {}
    for path in paths:
        for place in (os.path.join(folder, path), path) if folder else [path]:
            with contextlib.suppress(OSError, SyntaxError, ValueError):
                if not os.path.isfile(place):
                    if glob.has_magic(path) and (matches := glob.glob(place, recursive=True)):
                        found[file_name(path)] = SUSPECT + digest(sorted(map(os.path.basename, matches)))
                elif are_suspects and (status := os.stat(place)).st_size > LARGEST_READ_SUSPECT:
                    found[file_name(path)] = SUSPECT + digest([status.st_size, status.st_mtime_ns])
                else:
                    found[file_name(path)] = SUSPECT * are_suspects + _file_digest(place, version(place))
    return found


def merged(old: str | None, new: str | None) -> str | None:
    """A file's digest for all points, from that for the earlier ones and from what one more has seen."""
    if old in (None, new) or new == OWN:
        return new
    if is_suspect(new) or old in (ABSENT, SUSPECT + MIXED):
        return SUSPECT + MIXED
    return new if is_suspect(old) else MIXED


def _showing(patterns: list[str], paths: list[str]) -> Iterator[str]:
    """The patterns that match one of the paths."""
    by_folder = defaultdict(list)
    for path in paths:
        by_folder[os.path.dirname(path)].append(path)
    for pattern in patterns:
        folder = os.path.dirname(pattern)
        candidates = paths if glob.has_magic(folder) else by_folder[folder]
        if candidates and fnmatch.filter(candidates, pattern.replace("**/", "*")):
            yield pattern


def _notice(event: str, arguments: tuple[Any, ...]) -> None:
    if not _running or event not in EVENTS:
        return
    # An error here would fail the user's own call. Descriptors, for one, are no paths.
    with contextlib.suppress(Exception):
        first, caller = arguments[1 if event == "os.rename" else 0], sys._getframe(1).f_globals["__name__"]  # noqa: SLF001  (documented by Python)
        path = first.co_filename if event == "exec" else os.fsdecode(first or ".")
        if event in LISTINGS:
            path = os.path.join(glob.escape(path), "**" if "rglob" in event else "", *arguments[1:] or "*")
        path = os.path.abspath(os.path.join(arguments[2] or "", path) if event == "glob.glob/2" else path)
        # Imports search folders, tracebacks quote the script, and a glob counts by its pattern alone.
        bystanders = ("glob", "pathlib") if event == "os.scandir" else ("importlib", "_frozen", "pkgutil", "tokenize")
        if not (NO_DATA.search(path) or is_installed(path) or (event != "exec" and caller.startswith(bystanders))):
            is_written = event == "os.rename" or (event == "open" and arguments[2] & os.O_CREAT)
            for used in list(_running.values()):
                used[path] = OWN if is_written else used.get(path) or version(path)


# A hook cannot be removed, so a process gets it only when it first runs a point for a file.
_listen = functools.cache(lambda: sys.addaudithook(_notice))


def observed(run: str, call: Callable[..., dict[str, Any]], *arguments: object) -> Observed:
    """The result of the call. Files count whichever thread uses them, since a point may start threads of its own."""
    _listen()
    used = _unreported.pop(run, {})
    _running[id(used)] = used
    try:
        result = Observed(call(*arguments))
    except Exception:
        _unreported.setdefault(run, {}).update(used)
        raise
    finally:
        used = dict(_running.pop(id(used)))
    # One that was missing when it was asked for has been made since.
    written = [path for path, seen in used.items() if seen in (OWN, "") and os.path.isfile(path)]
    read = [path for path, seen in used.items() if seen not in (OWN, "")]
    missing = [path for path, seen in used.items() if not seen and not os.path.exists(path)]
    listings = list(filter(glob.has_magic, missing))
    result.files = dict.fromkeys(map(file_name, missing), ABSENT) | file_digests(read + listings)
    result.files |= dict.fromkeys(map(file_name, [*written, *_showing(listings, written)]), OWN)
    result.files |= {file_name(path): MIXED for path in read if os.path.isfile(path) and version(path) != used[path]}
    return result
