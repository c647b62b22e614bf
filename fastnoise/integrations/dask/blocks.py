"""Cuts Dask arrays into blocks of whole rows, and folds a job's results over blocks in a fixed order."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import dask
import dask.array as da
from dask.delayed import Delayed

from ..._core.runtime.aliases import ArrayLike
from ..._core.runtime.config import threads

Outcome = TypeVar("Outcome")
MERGED_AT_ONCE = 16
# Where the package's messages name a row.
_ROW_NUMBER = re.compile(r"(?<=\brow )\d+|(?<=^y\[)\d+|(?<=^sample_weight\[)\d+|(?<=^offset\[)\d+")


class Part(NamedTuple):
    """The rows from `start` to `stop`. On a worker, `build(*blocks)` gives the object that holds them."""

    start: int
    stop: int
    build: Callable[..., object]
    blocks: tuple[object, ...] = ()


def is_frame(values: object) -> bool:
    """Whether it is a Dask DataFrame, Series or Index."""
    return hasattr(values, "to_dask_array")


def with_known_shape(array: ArrayLike) -> da.Array:
    """A Dask array or DataFrame as an array of known chunk sizes, which can take a reading to find."""
    array = array.to_dask_array() if is_frame(array) else da.asarray(array)
    # `compute_chunk_sizes` works in place.
    return array.copy().compute_chunk_sizes() if any(size != size for size in array.shape) else array


def in_whole_rows(matrix: ArrayLike, name: str) -> da.Array:
    """The matrix, in chunks that span all columns and are not empty."""
    matrix = with_known_shape(matrix)
    if matrix.ndim != 2:
        raise ValueError(f"{name} must be two-dimensional, not of shape {matrix.shape}")
    if 0 in matrix.shape:
        raise ValueError(f"{name} is empty: its shape is {matrix.shape}")
    if matrix.dtype.kind not in "fiubO":
        raise TypeError(f"{name} must hold real numbers, not {matrix.dtype}")
    if matrix.numblocks[1] > 1:
        # Joining tall columns as they are could put the whole matrix on one worker.
        # Dask cannot choose a size for objects.
        height = "auto" if matrix.dtype != object else max(1, math.prod(matrix.chunksize) // matrix.shape[1])
        return matrix.rechunk({0: height, 1: -1})
    return matrix.rechunk({0: tuple(height for height in matrix.chunks[0] if height)})


def row_ranges(matrix: da.Array) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate(map(int, matrix.chunks[0]), initial=0)))


def blocks_of(array: da.Array, optimize: bool = True) -> list[Delayed]:
    blocks: list[Delayed] = array.to_delayed(optimize_graph=optimize).ravel().tolist()
    return blocks


def _unchanged(block: object) -> object:
    return block


def parts_of(matrix: da.Array, *columns: Sequence[object], build: Callable[..., object] = _unchanged) -> list[Part]:
    """A part for each chunk of the matrix, with that chunk's block from each of the `columns`."""
    chunks = zip(row_ranges(matrix), *columns, strict=True)
    return [Part(start, stop, build, tuple(blocks)) for (start, stop), *blocks in chunks]


def _run(
    job: Callable[[Any], Outcome], start: int, build: Callable[..., object], *blocks: object
) -> Outcome | Exception:
    """A fault in the data is returned and not raised, so that the first is reported whichever task ends first."""
    try:
        # Dask runs a task on each of a worker's threads.
        with threads(1):
            return job(build(*blocks))
    except (TypeError, ValueError) as error:
        if _ROW_NUMBER.search(message := str(error)):
            error.args = (_ROW_NUMBER.sub(lambda row: str(start + int(row[0])), message),)
        return error


def _merge(combine: Callable[[Outcome, Outcome], Outcome], *results: Outcome) -> Outcome | Exception:
    faults = [result for result in results if isinstance(result, Exception)]
    return faults[0] if faults else functools.reduce(combine, results)


def fold(
    parts: Sequence[Part], job: Callable[[Any], Outcome], combine: Callable[[Outcome, Outcome], Outcome]
) -> Outcome:
    """Run `job` on every part and combine the results, in an order that depends only on the number of parts.

    The job travels with every task, so it must not hold the parts.
    """
    run, merge = dask.delayed(_run), dask.delayed(_merge)
    level = [run(job, part.start, part.build, *part.blocks) for part in parts]
    while len(level) > 1:
        level = [merge(combine, *level[i : i + MERGED_AT_ONCE]) for i in range(0, len(level), MERGED_AT_ONCE)]
    result: Outcome | Exception = level[0].compute()
    if isinstance(result, Exception):
        raise result
    return result
