"""Cuts y, the sample weights and the offsets as a Dask X is cut, so that each value stays with its row.

Dask optimises every collection by itself. Two columns of one frame then run their common steps twice, and a step that
orders its rows anew each time, as a shuffle on disk does, would part them.
"""

import operator

import dask.array as da
import numpy as np

from ..._core.runtime.aliases import Array, ArrayLike
from ...inputs.axes import disk_shuffles, is_dask, require_one_order, row_labels, same_rows
from ...inputs.labels import as_labels
from .blocks import blocks_of, fold, in_whole_rows, is_frame, parts_of, row_ranges, with_known_shape


def _as_column(values: ArrayLike, name: str, n: int) -> ArrayLike:
    """A NumPy or Dask array of `n` values."""
    column: ArrayLike
    if not is_dask(values):
        column = as_labels(values, name)
    elif (column := with_known_shape(values)).shape[1:] == (1,):
        column = column.rechunk({1: -1})[:, 0]
    if column.shape != (n,):
        raise ValueError(f"{name} has shape {column.shape}, but X has {n} rows")
    return column


def _partitions_together(*partitions: object) -> tuple[object, ...]:
    return partitions


def _joined(frames: dict[str, ArrayLike], heights: tuple[int, ...]) -> dict[str, list[object]]:
    """The partitions of frames that are cut alike, from one computation. They keep their labels."""
    first, *others = frames.values()
    options = {"meta": (None, object), "align_dataframes": False, "enforce_metadata": False}
    partitions = first.map_partitions(_partitions_together, *others, **options).to_delayed()
    filled = [partition for partition, height in zip(partitions, heights, strict=True) if height]
    return {name: [partition[place] for partition in filled] for place, name in enumerate(frames)}


def _compare_labels(names: list[str], *blocks: Array) -> int:
    same_rows(**dict(zip(names, blocks, strict=True)))
    return 0


def _require_same_labels(given: dict[str, ArrayLike], matrix: da.Array) -> None:
    labels = {name: with_known_shape(values.index) for name, values in given.items() if is_frame(values)}
    for name, values in given.items():
        if name not in labels and not disk_shuffles(values) and (index := row_labels(values)) is not None:
            # Dask takes the `values` of its own labels too, which have no time zone.
            labels[name] = da.from_array(np.asarray(getattr(index, "values", index)), matrix.chunks[:1], name=False)
    if len(labels) > 1:
        blocks = [blocks_of(column.rechunk(matrix.chunks[:1])) for column in labels.values()]
        parts = parts_of(matrix, [list(labels)] * len(blocks[0]), *blocks, build=_compare_labels)
        fold(parts, int, operator.add)


def paired_blocks(X: ArrayLike, **columns: ArrayLike) -> tuple[da.Array, dict[str, list[object]]]:
    """X as an array in chunks of whole rows, and the blocks of X and of each column for those chunks."""
    given, sized = {"X": X, **columns}, with_known_shape(X)
    matrix = in_whole_rows(sized, "X")
    arrays = {name: _as_column(values, name, len(matrix)) for name, values in columns.items()}
    if all(map(is_frame, given.values())) and all(array.chunks[0] == sized.chunks[0] for array in arrays.values()):
        return matrix, _joined(given, sized.chunks[0])
    for name, array in arrays.items():
        require_one_order(matrix, array, f"the rows of X and {name}")
    _require_same_labels(given, matrix)
    blocks: dict[str, list[object]] = {"X": blocks_of(matrix, optimize=not any(map(is_dask, arrays.values())))}
    for name, array in arrays.items():
        if is_dask(array):
            blocks[name] = blocks_of(array.rechunk(matrix.chunks[:1]), optimize=False)
        else:
            blocks[name] = [array[start:stop] for start, stop in row_ranges(matrix)]
    return matrix, blocks
