"""Other libraries' matrices as NumPy's or SciPy's, without making sparse ones dense."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from .._core.runtime.aliases import Array, ArrayLike, Indices
from .._core.runtime.arguments import as_numbers
from .._core.runtime.resources import require_memory
from .axes import axes_of, column_names, is_instance, require_order

if TYPE_CHECKING:
    import pandas as pd
    from scipy.sparse import coo_array, csc_array


def _is_sparse_column(dtype: object) -> bool:
    # The gaps may be `pd.NA`, which has no truth value.
    gaps = str(getattr(dtype, "fill_value", ""))
    return is_instance(dtype, "pandas", "SparseDtype") and gaps in ("0", "0.0", "False")


def _numbers(column: pd.Series, name: str) -> Array:
    # A missing value becomes NaN, which the first pass reports with its row.
    return as_numbers(column.astype(np.float64) if column.dtype.kind in "biuf" else column, name)


def _entries(column: pd.Series, name: str) -> tuple[Indices, Array]:
    """The rows and values that a sparse matrix must store."""
    if _is_sparse_column(column.dtype):
        return column.array.sp_index.to_int_index().indices, as_numbers(column.array.sp_values, name)
    values = _numbers(column, name)
    return np.flatnonzero(values), values[values != 0]


def _from_frame(frame: pd.DataFrame, name: str) -> pd.DataFrame | Array | csc_array:
    """A column at a time if their types differ, since NumPy would join them as Python objects."""
    dtypes, axes = set(frame.dtypes), axes_of(frame)
    if frame.empty or (len(dtypes) == 1 and all(isinstance(d, np.dtype) and d.kind == "f" for d in dtypes)):
        return frame
    columns = ((column, f"{name}'s {axes.column(j)}") for j, (_, column) in enumerate(frame.items()))
    if 2 * sum(map(_is_sparse_column, frame.dtypes)) > frame.shape[1]:
        from scipy.sparse import csc_array

        rows, values = zip(*(_entries(*column) for column in columns), strict=True)
        starts = np.cumsum([0, *map(len, rows)])
        return csc_array((np.concatenate(values, dtype=np.float64), np.concatenate(rows), starts), frame.shape)
    require_memory(frame.size, f"converting {name} to float64")
    matrix = np.empty(frame.shape, order="F")
    for j, column in enumerate(columns):
        matrix[:, j] = _numbers(*column)
    return matrix


def _from_coordinates(values: ArrayLike, coordinates: ArrayLike, shape: tuple[int, ...], name: str) -> coo_array:
    from scipy.sparse import coo_array

    if len(shape) != 2 or len(coordinates) != 2:
        raise ValueError(f"{name} must have two dimensions, both sparse; its shape is {shape}")
    return coo_array((as_numbers(values, name), tuple(as_numbers(coordinates, name))), shape)


def as_native(matrix: ArrayLike, name: str) -> ArrayLike:
    """A SciPy matrix if `matrix` is sparse, and otherwise something that NumPy converts well."""
    if is_instance(matrix, "pandas", "DataFrame"):
        return _from_frame(matrix, name)
    if isinstance(matrix, (list, tuple)) and matrix and (names := column_names(matrix[0])):
        for number, row in enumerate(matrix):
            require_order(column_names(row), names, f"row {number} of {name}", "the labels of row 0")
    if is_instance(matrix, "xarray", "DataArray"):
        return as_native(matrix.data, name)
    if is_instance(matrix, "sparse", "SparseArray"):
        if matrix.fill_value != 0:
            raise ValueError(f"{name} fills its gaps with {matrix.fill_value}, not 0; pass `{name}.todense()`")
        entries = matrix.asformat("coo")
        return _from_coordinates(entries.data, entries.coords, matrix.shape, name)
    if is_instance(matrix, "torch", "Tensor") and "sparse" in str(matrix.layout):
        entries = matrix.detach().to_sparse_coo().coalesce()
        return _from_coordinates(entries.values(), entries.indices(), tuple(matrix.shape), name)
    return matrix
