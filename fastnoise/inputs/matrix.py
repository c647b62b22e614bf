"""Turns the matrices that users hold into rows that the core can read, in place wherever possible."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from .._core.matrix.rows import DenseRows, Rows, SparseRows
from .._core.runtime.aliases import Array, ArrayLike, Floats
from .._core.runtime.arguments import as_array, as_floats, as_numbers
from .._core.runtime.resources import require_memory
from .axes import UNLABELLED, axes_of
from .foreign import as_native

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# The forms that the core reads.
Matrix: TypeAlias = "Array | csr_array"

_NATIVE_FLOATS = (np.dtype(np.float64), np.dtype(np.float32))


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


def as_rows(matrix: ArrayLike, name: str) -> tuple[Matrix, Rows]:
    """An array or CSR matrix with the same numbers as `matrix`, and the core's view of it, which has its labels."""
    axes, sparse = UNLABELLED, False
    if type(matrix) is not np.ndarray:
        matrix, axes = as_native(matrix, name), axes_of(matrix)
        sparse = is_sparse(matrix)
        if isinstance(matrix, (list, tuple)):
            # NumPy would drop the rows' masks, and cannot read every tensor.
            matrix = [as_array(row, name) if hasattr(row, "__array__") else row for row in matrix]
    if not sparse:
        matrix = as_numbers(matrix, name)
    if matrix.ndim != 2:
        hint = "; for one column, pass `reshape(-1, 1)`" if matrix.ndim == 1 else ""
        raise ValueError(f"{name} must be two-dimensional, not of shape {matrix.shape}{hint}")
    if 0 in matrix.shape:
        raise ValueError(f"{name} is empty: its shape is {matrix.shape}")
    if sparse:
        matrix, rows = _sparse_rows(matrix, name)
    else:
        matrix = readable(matrix, name)
        rows = DenseRows(matrix)
    rows.axes = axes
    return matrix, rows


def _converted(matrix: ArrayLike, name: str) -> csr_array:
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
    converted: csr_array = matrix.tocsr()
    return converted


def _sparse_rows(matrix: ArrayLike, name: str) -> tuple[Matrix, Rows]:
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


def _checked_arrays(matrix: ArrayLike, name: str) -> tuple[tuple[Array, ...], SparseRows]:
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


def as_column(values: ArrayLike, name: str, n: int) -> Floats:
    """One finite number for each of `n` rows."""
    column = as_floats(values, name)
    if column.shape != (n,):
        raise ValueError(f"{name} must have shape ({n},), not {column.shape}")
    return column


def as_sample_weight(values: ArrayLike, n: int) -> Floats:
    weights = as_column(values, "sample_weight", n)
    for row in np.flatnonzero(weights < 0)[:1]:
        raise ValueError(f"sample_weight[{row}] is negative: {weights[row]}")
    return weights
