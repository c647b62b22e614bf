"""Cuts y and the sample weights as a Dask X is cut, so that each value stays with its row.

Dask optimises every collection by itself. Two columns of one frame then run their common steps twice, and a step that
orders its rows anew each time, as a shuffle on disk does, would part them.
"""

import operator
from typing import Any

import dask.array as da
import numpy as np

from ..gradients.dask_blocks import blocks_of, fold, in_whole_rows, parts_of, row_ranges, with_known_shape
from ..inputs.axes import disk_shuffles, is_dask, row_labels, same_rows
from ..inputs.labels import as_labels


def _is_frame(values: Any) -> bool:
    return hasattr(values, "to_dask_array")


def _as_column(values: Any, name: str, n: int) -> Any:
    column: Any
    if not is_dask(values):
        column = as_labels(values, name)
    elif (column := with_known_shape(values)).shape[1:] == (1,):
        column = column.rechunk({1: -1})[:, 0]
    if column.shape != (n,):
        raise ValueError(f"{name} has shape {column.shape}, but X has {n} rows")
    return column


def _partitions_together(*partitions: Any) -> tuple[Any, ...]:
    return partitions


def _joined(frames: dict[str, Any], heights: tuple[int, ...]) -> dict[str, list[Any]]:
    """The partitions of frames that are cut alike, from one computation. They keep their labels."""
    first, *others = frames.values()
    options = {"meta": (None, object), "align_dataframes": False, "enforce_metadata": False}
    partitions = first.map_partitions(_partitions_together, *others, **options).to_delayed()
    filled = [partition for partition, height in zip(partitions, heights, strict=True) if height]
    return {name: [partition[place] for partition in filled] for place, name in enumerate(frames)}


def _require_one_order(arrays: dict[str, Any]) -> None:
    shuffles = {name: disk_shuffles(array) for name, array in arrays.items()}
    for name, found in shuffles.items():
        if found != shuffles["X"]:
            raise ValueError(
                f"the rows of X and {name} cannot be paired: a Dask shuffle, merge or sort puts them in another order "
                f"each time. Pass columns of one Dask DataFrame, or `persist()` it before taking X and {name} from it"
            )


def _compare_labels(names: list[str], *blocks: Any) -> int:
    import pandas as pd

    same_rows(**dict(zip(names, map(pd.Index, blocks), strict=True)))
    return 0


def _require_same_labels(given: dict[str, Any], matrix: Any) -> None:
    labels = {name: with_known_shape(values.index) for name, values in given.items() if _is_frame(values)}
    for name, values in given.items():
        if name not in labels and not disk_shuffles(values) and (index := row_labels(values)) is not None:
            labels[name] = da.from_array(np.asarray(index), matrix.chunks[:1], name=False)
    if len(labels) > 1:
        blocks = [blocks_of(column.rechunk(matrix.chunks[:1])) for column in labels.values()]
        parts = parts_of(matrix, [list(labels)] * len(blocks[0]), *blocks, build=_compare_labels)
        fold(parts, int, operator.add)


def paired_blocks(X: Any, **columns: Any) -> tuple[Any, dict[str, list[Any]]]:
    """X as an array in chunks of whole rows, and the blocks of X and of each column for those chunks."""
    given, sized = {"X": X, **columns}, with_known_shape(X)
    matrix = in_whole_rows(sized, "X")
    arrays = {name: _as_column(values, name, len(matrix)) for name, values in columns.items()}
    if all(map(_is_frame, given.values())) and all(array.chunks[0] == sized.chunks[0] for array in arrays.values()):
        return matrix, _joined(given, sized.chunks[0])
    _require_one_order({"X": matrix, **arrays})
    _require_same_labels(given, matrix)
    blocks = {"X": blocks_of(matrix, optimize=not any(map(is_dask, arrays.values())))}
    for name, array in arrays.items():
        if is_dask(array):
            blocks[name] = blocks_of(array.rechunk(matrix.chunks[:1]), optimize=False)
        else:
            blocks[name] = [array[start:stop] for start, stop in row_ranges(matrix)]
    return matrix, blocks
