"""Turns the matrices that users hold into rows that the core can read, in place wherever possible."""

import mmap
import os
import sys
import zlib
from typing import Any

import numpy as np

from .._core.matrix.rows import DenseRows, Rows, SparseRows
from .._core.runtime.aliases import Array, ArrayLike
from .._core.runtime.arguments import as_numbers
from .._core.runtime.resources import require_memory
from .axes import UNLABELLED, axes_of
from .foreign import as_native

_NATIVE_FLOATS = (np.dtype(np.float64), np.dtype(np.float32))
# A worker gets the same risk with every task, and reads its file only for the first.
_checked_by_worker: set[tuple[object, ...]] = set()


def is_sparse(matrix: object) -> bool:
    # Nobody holds a sparse matrix unless SciPy is loaded, and loading it is slow.
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and bool(sparse.issparse(matrix))


def readable(array: Array, name: str) -> Array:
    """The array itself if it is aligned native float32 or float64, or else a float64 copy."""
    if array.dtype in _NATIVE_FLOATS and array.flags.aligned:
        return array
    require_memory(array.size, f"converting {name} from {array.dtype} to float64")
    with np.errstate(over="ignore"):
        return array.astype(np.float64)


def as_rows(matrix: ArrayLike, name: str) -> tuple[Any, Rows]:
    """An array or CSR matrix with the same numbers as `matrix`, and the core's view of it, which has its labels."""
    is_plain = type(matrix) is np.ndarray
    numbers, rows = _unlabelled_rows(matrix if is_plain else as_native(matrix, name), name)
    rows.axes = UNLABELLED if is_plain else axes_of(matrix)
    return numbers, rows


def _unlabelled_rows(matrix: Any, name: str) -> tuple[Any, Rows]:
    sparse = is_sparse(matrix)
    if isinstance(matrix, (list, tuple)) and any(
        isinstance(row, np.ndarray) and hasattr(row, "mask") for row in matrix
    ):
        raise TypeError(f"{name} has masked rows; fill or drop their masked entries first")
    if not sparse:
        matrix = as_numbers(matrix, name)
    if matrix.ndim != 2:
        hint = "; for one column, pass `reshape(-1, 1)`" if matrix.ndim == 1 else ""
        raise ValueError(f"{name} must be two-dimensional, not of shape {matrix.shape}{hint}")
    if 0 in matrix.shape:
        raise ValueError(f"{name} is empty: its shape is {matrix.shape}")
    if sparse:
        return _sparse_rows(matrix, name)
    matrix = readable(matrix, name)
    return matrix, DenseRows(matrix)


def _converted(matrix: Any, name: str) -> Any:
    """A CSR copy of a matrix in another sparse format."""
    as_numbers(np.empty(0, matrix.dtype), name)
    try:
        # SciPy's conversions trust the indices, and would write out of bounds. Making a copy checks some formats.
        matrix = matrix.copy()
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
    except ValueError as error:
        raise ValueError(f"{name} is not a valid sparse matrix: {error}") from None
    if matrix.format in ("coo", "csc", "bsr"):
        # Duplicates are summed in float64, where they neither wrap round nor lose digits.
        matrix.data = matrix.data.astype(np.float64, copy=False)
    return matrix.tocsr()


def _sparse_rows(matrix: Any, name: str) -> tuple[Any, Rows]:
    from scipy.sparse import csr_array

    if matrix.format != "csr":
        matrix = _converted(matrix, name)
    arrays, rows = _checked_arrays(matrix, name)
    result = csr_array(matrix.shape)
    result.data, result.indices, result.indptr = arrays
    if rows.has_duplicates:
        result.data, result.indices, result.indptr = arrays[0].astype(np.float64), arrays[1].copy(), arrays[2].copy()
        result.has_canonical_format = False
        result.sum_duplicates()
        return _sparse_rows(result, name)
    return result, rows


def _checked_arrays(matrix: Any, name: str) -> tuple[tuple[Array, ...], SparseRows]:
    shape = matrix.shape
    if len(matrix.indptr) != shape[0] + 1:
        raise ValueError(f"{name} is not a valid sparse matrix: {len(matrix.indptr)} offsets for {shape[0]} rows")
    index_type = np.int32 if matrix.indices.dtype == matrix.indptr.dtype == np.int32 else np.int64
    data = np.ascontiguousarray(readable(as_numbers(matrix.data, name), name))
    indices, indptr = (np.require(array, index_type, ["C", "A"]) for array in (matrix.indices, matrix.indptr))
    arrays = data, indices, indptr
    borrowed = [
        np.may_share_memory(*pair) for pair in zip(arrays, (matrix.data, matrix.indices, matrix.indptr), strict=True)
    ]
    if not all(borrowed):
        # SciPy sorts and prunes a matrix in place, which would move the shared arrays and not the others.
        data, indices, indptr = (
            array.copy() if shared else array for array, shared in zip(arrays, borrowed, strict=True)
        )
    return (data, indices, indptr), SparseRows(data, indices, indptr, shape[1], name)


def _fingerprint(array: Array) -> int:
    """A checksum of a grid of entries, which tells one data set from another without reading all of it."""
    return zlib.crc32(array[tuple(slice(None, None, size // 32 + 1) for size in array.shape)].tobytes())


def _checksum(array: Array) -> int:
    """Of every entry, in the order of storage."""
    total = 0
    flags: Any = [["readonly", "contig"]]
    for block in np.nditer(array, ["external_loop", "buffered"], flags, buffersize=1 << 18):
        total = zlib.crc32(np.asarray(block).view(np.uint8).data, total)
    return total


class _MappedArray:
    """Pickles as the place in a file where an array lies, and unpickles as that array."""

    def __init__(self, array: Array, mapped: "np.memmap[Any, Any]") -> None:
        start = mapped.offset + array.ctypes.data - mapped.ctypes.data
        place = str(mapped.filename), start, array.shape, array.strides, array.dtype.str
        self.arguments = (*place, _fingerprint(array), _checksum(array))

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_mapped, self.arguments


def _open_mapped(
    path: str,
    start: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: str,
    fingerprint: int,
    checksum: int | None = None,
) -> Array:
    """Stored pickles name this function, and the oldest have only the fingerprint."""
    import multiprocessing

    whole, status = np.memmap(path, np.uint8, "r"), os.stat(path)
    try:
        array: Array = np.ndarray(shape, dtype, whole, start, strides)
    except (TypeError, ValueError):
        raise ValueError(f"{path} is too short for the array of shape {shape} that it held") from None
    version = path, start, shape, strides, checksum, status.st_ino, status.st_ctime_ns
    is_known = checksum is None or version in _checked_by_worker
    if _fingerprint(array) != fingerprint or not (is_known or _checksum(array) == checksum):
        raise ValueError(
            f"{path} no longer holds the array that was pickled as a reference to it; restore the file, or build the "
            "risk again"
        )
    if multiprocessing.parent_process():
        _checked_by_worker.add(version)
    return array


def mapped_file(array: Any) -> "np.memmap[Any, Any] | None":
    """The memmap that `array` is a view of, if other processes can open it."""
    base = array
    while isinstance(base, np.ndarray) and not isinstance(base.base, mmap.mmap):
        base = base.base
    return base if isinstance(base, np.memmap) and base.mode != "c" and os.path.isfile(str(base.filename)) else None


def by_reference(array: Any) -> Any:
    """What to pickle in place of `array`: a reference if it lies in a shared file, else itself."""
    mapped = mapped_file(array)
    return array if mapped is None else _MappedArray(array, mapped)
