"""Pickles a memmap as a reference to its file, with a checksum."""

from __future__ import annotations

import mmap
import os
import zlib
from typing import Any

import numpy as np

from .._core.runtime.aliases import Array
from .blocks import BLOCK_NUMBERS

# A worker gets the same risk with every task, and reads its file only for the first.
_checked_by_worker: set[tuple[object, ...]] = set()


def _checksum(array: Array) -> int:
    """Of every entry, in the order of storage."""
    total = 0
    flags: Any = [["readonly", "contig"]]
    for block in np.nditer(array, ["external_loop", "buffered"], flags, buffersize=BLOCK_NUMBERS):
        total = zlib.crc32(np.asarray(block).view(np.uint8).data, total)
    return total


def _grid(array: Array) -> Array:
    """A few entries, which tell one data set from another without reading all of it."""
    return array[tuple(slice(None, None, size // 32 + 1) for size in array.shape)].copy()


class _MappedArray:
    """Pickles as the place in a file where an array lies, and unpickles as that array."""

    def __init__(self, array: Array, mapped: np.memmap[Any, Any]) -> None:
        start = mapped.offset + array.ctypes.data - mapped.ctypes.data
        place = str(mapped.filename), start, array.shape, array.strides, array.dtype.str
        self.arguments = (*place, _checksum(_grid(array)), _checksum(array))

    def __reduce__(self) -> tuple[object, ...]:
        return _open_mapped, self.arguments


def _open_mapped(
    path: str,
    start: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: str,
    grid_checksum: int,
    checksum: int | None = None,
) -> Array:
    """Stored pickles name this function, and the oldest have only the checksum of the grid."""
    import multiprocessing

    whole, status = np.memmap(path, np.uint8, "r"), os.stat(path)
    try:
        array: Array = np.ndarray(shape, dtype, whole, start, strides)
    except (TypeError, ValueError):
        raise ValueError(f"{path} is too short for the array of shape {shape} that it held") from None
    version = path, start, shape, strides, checksum, status.st_ino, status.st_ctime_ns
    is_known = checksum is None or version in _checked_by_worker
    if _checksum(_grid(array)) != grid_checksum or not (is_known or _checksum(array) == checksum):
        raise ValueError(
            f"{path} no longer holds the array that was pickled as a reference to it; restore the file, or build the "
            "risk again"
        )
    if multiprocessing.parent_process():
        _checked_by_worker.add(version)
    return array


def mapped_file(array: object) -> np.memmap[Any, Any] | None:
    """The memmap that `array` is a view of, if other processes can open it."""
    base = array
    while isinstance(base, np.ndarray) and not isinstance(base.base, mmap.mmap):
        base = base.base
    return base if isinstance(base, np.memmap) and base.mode != "c" and os.path.isfile(str(base.filename)) else None


def by_reference(array: object) -> object:
    """What to pickle in place of `array`: a reference if it lies in a shared file, else itself."""
    mapped = mapped_file(array)
    return array if mapped is None else _MappedArray(np.asarray(array), mapped)
