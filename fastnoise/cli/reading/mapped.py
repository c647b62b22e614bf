"""NumPy's .npy files, which are mapped and not loaded."""

import argparse
import tokenize
from pathlib import Path

import numpy as np

from ..._core.passes.walk import copy_of_rows
from ..._core.runtime.aliases import Array
from ..._core.runtime.resources import require_memory
from ...gradients.lazy import as_gradients
from ..output import plural
from .dataset import Dataset, Header

MAGIC = b"\x93NUMPY"
# So a copy of the target is at most an eighth of the file.
SPREAD_TO_COPY = 8


def open_array(path: Path) -> Array:
    try:
        array: Array = np.lib.format.open_memmap(path, "r")
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise ValueError(f"this is not a whole .npy array of numbers ({error})") from None
    return array


def _columns(array: Array, columns: list[int], notes: list[str]) -> Array:
    if columns[-1] - columns[0] + 1 == len(columns):
        return array[:, columns[0] : columns[-1] + 1]
    require_memory(len(array) * len(columns) * array.itemsize / 8, "a copy of the feature columns")
    notes.append("the features are not side by side, so they were copied into memory")
    return array[:, columns]


def _target(array: Array, column: int) -> Array:
    """Labels are read several times, and in long rows each reading would cost much of one of the whole file."""
    y = array[:, column]
    if y.strides[0] < SPREAD_TO_COPY * y.itemsize:
        return y
    # This first reading maps the file's pages, which the core does on all threads.
    return copy_of_rows(as_gradients(y[:, None]).model, None)[0][:, 0] if y.dtype == np.float64 else y.copy()


def read(path: Path, options: argparse.Namespace, y: Array | None = None) -> Dataset:
    array = open_array(path)
    if array.ndim != 2 or not array.size or array.dtype.kind not in "biuf":
        raise ValueError(
            f"the array must hold rows and columns of real numbers, not {array.dtype} of shape {array.shape}"
        )
    header = Header([""] * array.shape[1])
    if y is None:
        features, target, notes = header.split(options)
        X = _columns(array, features, notes)
        return Dataset(X, _target(array, target), header.target_label(target, options), None, notes)
    if y.shape not in ((len(array),), (len(array), 1)):
        raise ValueError(f"there are {plural(len(array), 'row')}, but {options.target_file} has shape {y.shape}")
    dropped = header.dropped(options)
    features, notes = [j for j in range(array.shape[1]) if j not in dropped], header.notes_on(dropped)
    if not features:
        raise ValueError("--drop leaves no column")
    return Dataset(_columns(array, features, notes), y.reshape(-1), str(options.target_file), None, notes)
