"""The row and column labels of pandas, xarray, Polars and Arrow data.

Everything is paired by position. Labels that disagree are refused and not aligned: the caller may have meant either,
and a result in one order would meet their data in the other.
"""

import importlib
import sys
from collections.abc import Hashable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from .._core.runtime.aliases import Array, ArrayLike

if TYPE_CHECKING:
    import pandas as pd

RowLabels: TypeAlias = "pd.Index | range | Array | None"


def is_instance(value: object, module: str, *kinds: str) -> bool:
    """`isinstance` for the classes of an optional library, which is loaded if anyone holds one."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, kind, ()) for kind in kinds))


def is_dask(values: object) -> bool:
    """xarray has Dask's methods also on data in memory, so Dask itself is asked."""
    dask = sys.modules.get("dask") if hasattr(values, "__dask_graph__") else None
    return dask is not None and bool(dask.is_dask_collection(values))


def dask_integration() -> ModuleType:
    """What takes over a call on a Dask collection. It is built on the callers, so it is found by name, as a plug-in."""
    return importlib.import_module("fastnoise.integrations.dask")


def disk_shuffles(values: ArrayLike) -> set[Hashable]:
    """The shuffles on disk behind a Dask collection. Each has a task that makes its store, under a key of its own."""
    keys = values.__dask_graph__() if is_dask(values) else ()
    return {key for key in keys if isinstance(key, tuple) and key[0].startswith("zpartd-")}


def require_one_order(first: ArrayLike, second: ArrayLike, names: str) -> None:
    """Refuse to pair rows unless the same shuffles lie behind both sides."""
    if disk_shuffles(first) != disk_shuffles(second):
        raise ValueError(
            f"{names} cannot be paired: a Dask shuffle, merge or sort puts the rows in another order each time. Pass "
            "columns of one Dask DataFrame, `persist()` it first, or compute all together: `X, y = dask.compute(X, y)`"
        )


def labels_along(values: ArrayLike, axis: int) -> RowLabels:
    if is_instance(values, "pandas", "Series", "DataFrame"):
        return values.axes[axis]
    if is_instance(values, "xarray", "DataArray") and values.ndim:
        return values.indexes.get(values.dims[axis])
    return None


def row_labels(values: ArrayLike) -> RowLabels:
    """Of values that are about to be paired with rows in memory."""
    if values is None or type(values) is np.ndarray:
        return None
    if not is_dask(values):
        return labels_along(values, 0)
    require_one_order(values, None, "rows in Dask and in memory")
    return values.index.compute() if hasattr(values, "to_dask_array") else labels_along(values, 0)


def storable(labels: RowLabels) -> RowLabels:
    """Row labels for a pickle, which needs pandas only if NumPy cannot hold them as they are."""
    if labels is None or isinstance(labels, (range, np.ndarray)):
        return labels
    if is_instance(labels, "pandas", "RangeIndex"):
        return range(labels.start, labels.stop, labels.step)
    return labels.to_numpy() if isinstance(labels.dtype, np.dtype) and labels.nlevels == 1 else labels


def column_names(values: ArrayLike) -> list[Hashable] | None:
    """The labels of the last axis."""
    if type(values) is np.ndarray:
        return None
    if is_instance(values, "pyarrow", "Table", "RecordBatch"):
        return list(values.column_names)
    if is_instance(values, "polars", "DataFrame") or is_instance(values, "dask.dataframe", "DataFrame"):
        return list(values.columns)
    labels = labels_along(values, -1)
    return None if labels is None else list(labels)


def same_rows(**labels: RowLabels) -> RowLabels:
    """The row labels of the named arguments, once those that have any are known to agree."""
    known = [(name, index) for name, index in labels.items() if index is not None]
    for name, labelled in known[1:]:
        import pandas as pd

        # `pd.Index` would expand a MultiIndex into tuples.
        index, expected = (side if isinstance(side, pd.Index) else pd.Index(side) for side in (labelled, known[0][1]))
        first = known[0][0]
        # Lengths that differ have a plainer message.
        if len(index) != len(expected) or index.equals(expected):
            continue
        # Equal labels may have other types, so each is given a code.
        codes, _ = index.astype(object).append(expected.astype(object)).factorize()
        for row in np.flatnonzero(codes[: len(index)] != codes[len(index) :])[:1]:
            found, wanted = (side[row : row + 1].tolist()[0] for side in (index, expected))
            raise ValueError(
                f"{name} and {first} label their rows differently: row {row} is {found!r} in {name}, but {wanted!r} in "
                f"{first}. Put them in one order, as with `.loc`, or pair them by position with `.to_numpy()`"
            )
    return known[0][1] if known else None


def require_order(given: Sequence[Hashable] | None, expected: Sequence[Hashable] | None, name: str, owner: str) -> None:
    """Refuse labels that do not start with the expected ones. An intercept's may follow."""
    if given is None or expected is None or len(given) < len(expected):
        return
    # 0, 1, 2... is what pandas makes up for unlabelled data, unless these are the expected labels in another order.
    if list(given) == list(range(len(given))) and set(expected) != set(range(len(expected))):
        return
    for place, (found, wanted) in enumerate(zip(given, expected, strict=False)):
        if found != wanted and (found == found or wanted == wanted):
            raise ValueError(
                f"{name} has {found!r} in place {place}, where {owner} have {wanted!r}. Put it in the order "
                f"{list(expected)!r:.200}, or pair them by position with `.to_numpy()`"
            )


class Axes(NamedTuple):
    """The labels of a matrix, and for softmax those of the rows of w."""

    rows: RowLabels = None
    columns: list[Hashable] | None = None
    classes: list[Hashable] | None = None

    def column(self, number: int) -> str:
        """How a message names a column."""
        name = number if self.columns is None else self.columns[number]
        return f"column {number}" if name == number else f"column {number} ({name!r})"

    def check_point(self, w: ArrayLike, name: str) -> None:
        """Refuse a point, or a sequence of points, whose labels put its entries in another order."""
        if self.columns is None and self.classes is None:
            return
        if isinstance(w, (list, tuple)):
            for part in w if w and not np.isscalar(w[0]) else ():
                self.check_point(part, name)
            return
        require_order(column_names(w), self.columns, name, "the columns of X")
        if self.classes and getattr(w, "ndim", 0) > 1 and (labels := labels_along(w, -2)) is not None:
            require_order(list(labels), self.classes, name, "the classes")


UNLABELLED = Axes()


def axes_of(matrix: ArrayLike) -> Axes:
    return Axes(row_labels(matrix), column_names(matrix))
