"""Data files. A reader returns every row and column, or says what it left out, or stops and names the place."""

import argparse
import contextlib
import importlib
import stat
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..._core.runtime.aliases import Array
from . import mapped
from .dataset import Dataset

# The module whose `read` takes each format. Those of text and tables are imported only when they are needed.
READERS = {"libsvm": "libsvm", "csv": "delimited", "parquet": "parquet", "npy": "mapped"}
FORMATS_OF_OPTION = {
    "target": ("csv", "parquet", "npy"),
    "target_file": ("npy",),
    "drop": ("csv", "parquet", "npy"),
    "drop_missing": ("csv", "parquet"),
    "header": ("csv",),
    "delimiter": ("csv",),
    "decimal_comma": ("csv",),
    "skip_lines": ("csv", "libsvm"),
    "encoding": ("csv", "libsvm"),
    "features": ("libsvm",),
}


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[bytes]:
    """Gives the first bytes of a file, and puts its name in front of every complaint."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            # Looking at the start of a pipe would use up those rows.
            raise ValueError("this is a folder, a pipe or a device; give a regular file")
        with path.open("rb") as file:
            start = file.read(len(mapped.MAGIC))
        if not start:
            raise ValueError("the file is empty")
        yield start
    except (ValueError, OSError) as error:
        raise ValueError(
            f"{getattr(error, 'filename', None) or path}: {getattr(error, 'strerror', 0) or error}"
        ) from None


def _format_of(path: Path, start: bytes, options: argparse.Namespace) -> str:
    if start == mapped.MAGIC:
        return "npy"
    if start.startswith(b"PAR1"):
        return "parquet"
    if start.startswith(b"PK\x03\x04"):
        raise ValueError("this is a zip archive, such as .xlsx or .npz; save the data as CSV, Parquet or .npy")
    from .libsvm import looks_like_libsvm
    from .text import TextFile

    return "libsvm" if looks_like_libsvm(TextFile(path, options.encoding, options.skip_lines)) else "csv"


def read_dataset(path: Path, options: argparse.Namespace) -> tuple[str, Dataset]:
    """The format of the file, and its contents."""
    target = None if options.target_file is None else read_numbers(options.target_file)
    with _reading(path) as start:
        name = options.format or _format_of(path, start, options)
        for option, formats in FORMATS_OF_OPTION.items():
            if getattr(options, option) is not None and name not in formats:
                raise ValueError(f"{flag(option)} is for {' and '.join(formats)} files, but this one is {name}")
        if target is not None:
            return name, mapped.read(path, options, target)
        return name, importlib.import_module(f".{READERS[name]}", __name__).read(path, options)


def read_numbers(path: Path) -> Array:
    """An array from a .npy file, or from text with spaces or commas between the numbers of a row."""
    with _reading(path) as start:
        if start == mapped.MAGIC:
            return mapped.open_array(path)
        from .text import TextFile

        rows = [text.replace(",", " ") for _, text in TextFile(path).lines() if not text.startswith("#")]
        if not rows:
            raise ValueError("there are no numbers")
        return np.loadtxt(rows, ndmin=1)
