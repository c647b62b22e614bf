"""From a table that DuckDB reads to features and a target, or to the cell that stands in the way."""

import argparse
import contextlib
import itertools
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._core.runtime.aliases import Array, Floats
from ..._core.runtime.parallel import thread_count
from ..._core.runtime.resources import require_memory
from ..output import plural, quoted
from .dataset import Dataset, Header

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?")
DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
NUMERIC_TYPES = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|BOOLEAN|DECIMAL\(.*\)")
TILE_ROWS = 2048


@contextlib.contextmanager
def database() -> Iterator[tuple[Any, Path]]:
    """A connection that fetches nothing, and a path for it to read.

    DuckDB takes some names for URLs, patterns or partitions, so it is never given the user's.
    """
    import duckdb

    with tempfile.TemporaryDirectory(prefix="fastnoise-") as folder:
        config: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
        with duckdb.connect(config=config | {"threads": thread_count(), "temp_directory": folder}) as connection:
            connection.execute("SET enable_progress_bar = false")
            # These queries are plain scans, and optimising them takes time quadratic in the columns.
            connection.execute("PRAGMA disable_optimizer")
            try:
                yield connection, Path(folder, "table")
            except (duckdb.Error, RuntimeError) as error:
                if str(error) == "Query interrupted":
                    raise KeyboardInterrupt from None
                # Its path and its line numbers are not those of the user's file.
                cause = re.sub(rf"{re.escape(folder)}/table| on Line: \d+", "", str(error).partition("\n")[0])
                raise UnreadableTable(f"the table cannot be read ({cause:.200})") from None


class UnreadableTable(ValueError):
    """DuckDB gave up."""


class Cells:
    """A table's cells. `place` turns the number of a row into words that help to find it."""

    def __init__(
        self, relation: "DuckDBPyRelation", header: Header, place: Callable[[int], str], decimal_comma: bool = False
    ) -> None:
        self.relation, self.header, self.place, self.decimal_comma = relation, header, place, decimal_comma

    def _text(self, column: int) -> str:
        return f"CAST(#{column + 1} AS VARCHAR)"

    def _number(self, column: int, kind: str) -> str:
        if NUMERIC_TYPES.fullmatch(kind):
            return f"CAST(#{column + 1} AS DOUBLE)"
        # Swapping the marks makes a point unreadable: beside decimal commas it may be grouping thousands.
        text = f"translate({self._text(column)}, ',.', '.,')" if self.decimal_comma else self._text(column)
        truth = f"CASE lower(trim({text})) WHEN 'true' THEN 1 WHEN 'false' THEN 0 END"
        return f"coalesce(TRY_CAST({text} AS DOUBLE), {truth})"

    def numbers(self) -> list[Floats]:
        """Every column, with NaN where a cell is not a number."""
        kinds = enumerate(map(str, self.relation.types))
        terms = (f"coalesce({self._number(j, kind)}, 'NaN'::DOUBLE) AS c{j}" for j, kind in kinds)
        return list(self.relation.project(", ".join(terms)).fetchnumpy().values())

    def texts(self, column: int) -> Array:
        texts: Array = self.relation.project(f"coalesce(trim({self._text(column)}), '') AS c").fetchnumpy()["c"]
        return texts

    def complaint(self, column: int, row: int, text: str) -> str:
        return f"{self.place(row)}, {self.header.label(column)}: {quoted(text) if text else 'the cell'}"


def _is_missing(texts: Array) -> Array:
    return np.fromiter((text.lower() in MISSING for text in texts), bool, len(texts))


def _refuse_unreadable(cells: Cells, column: int, rows: Array, texts: Array, numbers: Floats, is_target: bool) -> None:
    text = texts[rows[0]]
    start, drop = cells.complaint(column, rows[0], text), f"--drop {cells.header.key(column)}"
    if DECIMAL_COMMA.fullmatch(text) and not cells.decimal_comma:
        raise ValueError(f"{start} has a comma; if that is the decimal mark, pass --decimal-comma")
    if cells.decimal_comma and re.fullmatch(r"[-+\d.,eE]*\.[-+\d.,eE]*", text):
        raise ValueError(f"{start} has a point, but --decimal-comma was given")
    if np.isnan(numbers).all():
        raise ValueError(f"{start} is text, like the rest of the column; leave it out with {drop}, or make it --target")
    mend = "choose another --target" if is_target else f"leave the column out with {drop}"
    raise ValueError(f"{start} is not a finite number; correct it, or {mend}")


def _checked(cells: Cells, column: int, numbers: Floats, is_target: bool, drop_missing: bool) -> tuple[Array, Array]:
    """A column's values, which for a target may be text, and the rows that have none."""
    rows = np.flatnonzero(~np.isfinite(numbers))
    if not len(rows):
        return numbers, rows
    texts = cells.texts(column)
    is_missing = _is_missing(texts[rows])
    missing, unreadable = rows[is_missing], rows[~is_missing]
    are_labels = is_target and len(rows) == len(numbers) and not any(map(DECIMAL_COMMA.fullmatch, texts))
    if len(unreadable) and not are_labels:
        _refuse_unreadable(cells, column, unreadable, texts, numbers, is_target)
    drop = f"--drop {cells.header.key(column)}"
    if len(missing) == len(numbers):
        raise ValueError(f"{cells.header.label(column)} has no values; leave it out with {drop}")
    if len(missing) and not drop_missing:
        others = f", nor have {len(missing) - 1:,} others in the column" if len(missing) > 1 else ""
        raise ValueError(
            f"{cells.complaint(column, missing[0], texts[missing[0]])} has no value{others}; leave such rows out with "
            "--drop-missing" + ("" if is_target else f", or the column with {drop}")
        )
    return texts.astype(str) if are_labels else numbers, missing


def _trailing(cells: Cells, columns: list[Floats]) -> list[int]:
    """A separator at the end of every line leaves a column with no name and no cells."""

    def is_empty(j: int) -> bool:
        return not cells.header.names[j] and bool(np.isnan(columns[j]).all()) and not any(cells.texts(j))

    return sorted(itertools.takewhile(is_empty, reversed(range(len(columns)))))


def _refuse_indexes(header: Header, columns: Sequence[int]) -> None:
    for j in columns if any(header.names) else ():
        if re.fullmatch(r"|Unnamed: 0|__index_level_\d+__", header.names[j]):
            raise ValueError(
                f"{header.label(j)} has no name of its own, like an index of the rows; leave it out with --drop "
                f"{j + 1}, or name it"
            )


def _as_rows(columns: list[Array]) -> Floats:
    """A matrix whose rows lie together, as batches are gathered by row. It is turned a tile at a time, in cache."""
    n = len(columns[0])
    require_memory(2.0 * n * len(columns), f"a table of {n} x {len(columns)} numbers")
    X = np.empty((n, len(columns)))
    for start in range(0, n, TILE_ROWS):
        np.stack([column[start : start + TILE_ROWS] for column in columns], 1, out=X[start : start + TILE_ROWS])
    return X


def table_dataset(cells: Cells, options: argparse.Namespace, notes: Sequence[str] = ()) -> Dataset:
    header, columns = cells.header, cells.numbers()
    if not len(columns[0]):
        raise ValueError("there are no rows of data")
    trailing = _trailing(cells, columns)
    features, target, dropped = header.split(options, trailing)
    notes = [*notes, *dropped, *(f"passed over {header.label(j)}, which is empty" for j in trailing)]
    _refuse_indexes(header, features if options.target else [*features, target])
    complete = np.ones(len(columns[0]), bool)
    for j in sorted((*features, target)):
        columns[j], missing = _checked(cells, j, columns[j], j == target, bool(options.drop_missing))
        complete[missing] = False
    if not complete.any():
        raise ValueError("every row has a missing value; leave out the columns concerned with --drop")
    if not complete.all():
        notes.append(f"left out {plural(int((~complete).sum()), 'row')} with a missing value, as --drop-missing asks")
        columns = [column[complete] for column in columns]
    X = _as_rows([columns[j] for j in features])
    names = [header.names[j] for j in features] if any(header.names) else None
    return Dataset(X, columns[target], header.target_label(target, options), names, notes)
