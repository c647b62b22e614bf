"""LIBSVM text, through scikit-learn's loader."""

import argparse
import io
import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..output import quoted
from .dataset import Dataset
from .text import Block, Line, TextFile

ROW = re.compile(r"\s*[-+.\d][^\s;]*\s+(qid:\S+\s+)?\d+:[^\s:;]+(\s+\d+:|\s*(#|$))")
BLOCK_LINES = 1000


def looks_like_libsvm(file: TextFile) -> bool:
    # Many rows may have no features at all. A date and a time of day look like a label and a feature.
    texts = (text for _, text in itertools.islice(_rows(file), BLOCK_LINES))
    return any(ROW.match(text) and not re.match(r"\s*\d+[-/]\d+[-/]", text) for text in texts)


def _rows(file: TextFile) -> Iterator[Line]:
    return (line for line in file.lines() if not line[1].lstrip().startswith("#"))


def _load(blocks: Iterable[Block], scratch: IO[bytes]) -> tuple[Any, Any] | str:
    """The rows and labels, or what is wrong with them."""
    from sklearn.datasets import load_svmlight_file

    scratch.writelines(text.encode() for _, text in blocks)
    scratch.seek(0)
    try:
        # Asking for the query numbers too would take time quadratic in the rows.
        X, y = load_svmlight_file(scratch)
    except (ValueError, OverflowError) as error:
        return str(error).replace(": b'", ": '").rstrip(".")[:120]
    return (X, y) if np.isfinite(X.data).all() and np.isfinite(y).all() else "a value is NaN or infinite"


def _first_fault(file: TextFile) -> str:
    """The loader names no place, so it is given blocks and then single lines."""
    rows = _rows(file)
    while block := list(itertools.islice(rows, BLOCK_LINES)):
        for number, text in block if isinstance(_load(block, io.BytesIO()), str) else ():
            if isinstance(fault := _load([(number, text)], io.BytesIO()), str):
                hint = f"; if it is a title, pass --skip-lines {number}" if number == next(_rows(file))[0] else ""
                return f"line {number} ({quoted(text)}) is not 'label index:value ...': {fault}{hint}"
    return "this is not LIBSVM text"


def read(path: Path, options: argparse.Namespace) -> Dataset:
    file = TextFile(path, options.encoding, options.skip_lines)
    with tempfile.TemporaryFile() as scratch:
        loaded = _load(file.blocks(), scratch)
    if isinstance(loaded, str):
        raise ValueError(_first_fault(file))
    X, y = loaded
    if not len(y):
        raise ValueError("there are no rows")
    if options.features is not None:
        if options.features < X.shape[1]:
            raise ValueError(f"there are {X.shape[1]} features, more than --features {options.features}")
        X.resize(len(y), options.features)
    notes = ["qid is not used"] if "qid:" in next(_rows(file))[1] else []
    return Dataset(X, y, "the label that starts each line", notes=notes)
