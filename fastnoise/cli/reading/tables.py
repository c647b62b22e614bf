"""From a table that DuckDB reads to features and a target, or to the cell that stands in the way."""

import argparse
import contextlib
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..._core.aliases import Array, Floats
from ..._core.parallel import thread_count
from ..._core.resources import require_memory
from ..output import plural
from .dataset import Dataset, Header
from .text import quoted

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?")
DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
NUMERIC_TYPES = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|BOOLEAN|DECIMAL\(.*\)")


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

    def __init__(self, relation: Any, header: Header, place: Callable[[int], str], decimal_comma: bool = False) -> None:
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


def table_dataset(cells: Cells, options: argparse.Namespace, notes: Sequence[str] = ()) -> Dataset:
    header, columns = cells.header, cells.numbers()
    if not len(columns[0]):
        raise ValueError("there are no rows of data")
    # A separator at the end of every line leaves a column with no name and no cells.
    last = len(columns) - 1
    trailing = []
    while last >= 0 and not header.names[last] and np.isnan(columns[last]).all() and not any(cells.texts(last)):
        trailing.append(last)
        last -= 1
    features, target, dropped = header.split(options, trailing)
    notes = [*notes, *dropped, *(f"passed over {header.label(j)}, which is empty" for j in trailing[::-1])]
    for j in (*features, target) if any(header.names) else ():
        if re.fullmatch(r"|Unnamed: 0|__index_level_\d+__", header.names[j]) and (j != target or not options.target):
            raise ValueError(
                f"{header.label(j)} has no name of its own, like an index of the rows; leave it out with --drop "
                f"{j + 1}, or name it"
            )
    complete = np.ones(len(columns[0]), bool)
    for j in sorted((*features, target)):
        columns[j], missing = _checked(cells, j, columns[j], j == target, bool(options.drop_missing))
        complete[missing] = False
    n = int(complete.sum())
    if not n:
        raise ValueError("every row has a missing value; leave out the columns concerned with --drop")
    if n < len(complete):
        notes.append(f"left out {plural(len(complete) - n, 'row')} with a missing value, as --drop-missing asks")
    require_memory(2.0 * n * len(features), f"a table of {n} x {len(features)} numbers")
    # Rows lie together, as batches are gathered by row.
    X = np.ascontiguousarray(np.stack([columns[j][complete] for j in features]).T)
    names = [header.names[j] for j in features] if any(header.names) else None
    return Dataset(X, columns[target][complete], header.target_label(target, options), names, notes)


def read_parquet(path: Path, options: argparse.Namespace) -> Dataset:
    with database() as (connection, alias):
        alias.symlink_to(path.resolve())
        relation = connection.read_parquet(str(alias), hive_partitioning=False)
        return table_dataset(Cells(relation, Header(relation.columns), lambda row: f"row {row + 1}"), options)
