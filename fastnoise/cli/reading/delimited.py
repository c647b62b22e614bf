"""CSV and its relatives.

DuckDB reads the rows, but is told their layout: its own guesses can skip rows as titles or as comments.
"""

import argparse
import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..output import plural, quoted
from .dataset import Dataset, Header
from .tables import DECIMAL_COMMA, MISSING, Cells, UnreadableTable, database, table_dataset
from .text import Block, TextFile, after, lines_of

# Commas come late, since they are also decimal marks. A space stands for any run of blanks.
DELIMITERS = ("\t", ";", "|", ",", " ")
HEAD_LINES = 100
LAYOUT = {"auto_detect": False, "header": False, "quotechar": '"', "escapechar": '"', "hive_partitioning": False}


class Record(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]


class DelimitedFile:
    def __init__(self, file: TextFile, delimiter: str) -> None:
        self.file, self.by_blanks = file, delimiter == " "
        self.delimiter = "\t" if self.by_blanks else delimiter
        # The search is quick only if it starts with a fixed character, and so not with ^.
        self._filler = re.compile(rf'\n(?:[^\S\n]|["{re.escape(self.delimiter)}])+(?=\n)')
        self.bare_lines = 0

    def _emptied(self, line: re.Match[str]) -> str:
        """Nothing for a line of blanks, or of separators between empty cells."""
        if line[0].isspace():
            return "\n"
        if self.delimiter not in line[0]:
            return line[0]
        self.bare_lines += 1
        return "\n"

    def blocks(self) -> Iterator[Block]:
        """The text with one delimiter between cells, and with empty lines in place of those that hold no cells."""
        self.bare_lines = 0
        for first, text in self.file.blocks():
            text = self._filler.sub(self._emptied, "\n" + text)[1:]
            yield first, "\n".join(map("\t".join, map(str.split, text.split("\n")))) if self.by_blanks else text

    def records(self, strict: bool = False) -> Iterator[Record]:
        """The slow way through the file, for its head and to find the place of a fault."""
        numbers: list[int] = []

        def texts() -> Iterator[str]:
            for number, text in lines_of(self.blocks()):
                numbers.append(number)
                yield text

        try:
            for cells in csv.reader(texts(), delimiter=self.delimiter, skipinitialspace=True, strict=strict):
                yield Record(numbers[0], numbers[-1], [cell.strip() for cell in cells])
                numbers.clear()
        except csv.Error:
            raise ValueError(f"line {numbers[0]} has a quote that does not close its cell, or a huge cell") from None

    def head(self) -> list[Record]:
        return list(itertools.islice(self.records(), HEAD_LINES))


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return bool(DECIMAL_COMMA.fullmatch(cell)) or cell.lower() in ("true", "false")
    return True


def _usual_width(records: Iterable[Record]) -> int:
    widths = collections.Counter(len(record.cells) for record in records)
    return max(widths, key=lambda width: (widths[width], width))


def _split(file: TextFile, delimiter: str | None) -> DelimitedFile:
    """The file with the first delimiter that divides most of its first lines."""
    if next(file.lines(), None) is None:
        raise ValueError("there are no rows")
    if delimiter is not None:
        return DelimitedFile(file, delimiter)
    texts = [text.strip("\n") for _, text in itertools.islice(file.lines(), HEAD_LINES)]
    for candidate in DELIMITERS:
        if 2 * sum(candidate in text for text in texts) > len(texts):
            return DelimitedFile(file, candidate)
    raise ValueError("no separator divides the lines into columns; name it with --delimiter, or the --format")


def _refuse_ragged(records: Iterable[Record], width: int) -> None:
    for first, last, cells in records:
        if len(cells) != width:
            cause = f"a quote runs on to line {last}" if last > first else "correct it, or name another --delimiter"
            raise ValueError(
                f"line {first} ({quoted(' '.join(cells))}) has {plural(len(cells), 'cell')}, but the table has "
                f"{plural(width, 'column')}; {cause}"
            )


def _refuse_titles(head: list[Record], width: int) -> None:
    """Refuse a table that has more above its first row of numbers than one full row of names."""
    rows = (k for k, (_, _, cells) in enumerate(head) if len(cells) == width and any(map(_is_number, cells)))
    above = head[: next(rows, 0)]
    if len(above) > 1 and all(len(record.cells) == width and all(record.cells[1:-1]) for record in above[-2:]):
        raise ValueError(
            f"lines {above[-2].first_line} and {above[-1].first_line} both hold text above the numbers, such as names "
            f"and units; pass --skip-lines {above[-1].first_line - 1} to take the names from the second"
        )
    # A spreadsheet pads a title with empty cells.
    ends_in_names = above and len(above[-1].cells) == width and any(above[-1].cells[1:])
    titles = above[:-1] if ends_in_names else above
    if titles:
        raise ValueError(
            f"line {titles[0].first_line} ({quoted(' '.join(titles[0].cells))}) is not a row of the table below it; "
            f"if it is a title, pass --skip-lines {head[len(titles)].first_line - 1}"
        )


def _has_header(head: list[Record]) -> bool:
    first, rest = head[0].cells, [record.cells for record in head[1:]]
    numbers = [cell for cell in first if _is_number(cell)]
    words = [j for j, cell in enumerate(first) if not _is_number(cell) and cell.lower() not in MISSING]
    above_numbers = [first[j] for j in words if any(_is_number(cells[j]) for cells in rest)]
    # A row of data can have no number too, if it holds a spreadsheet's errors or only its label.
    is_damaged = any(re.fullmatch(r"#[A-Z/0]+[!?]", cell) for cell in first)
    if words and not numbers and not is_damaged and (above_numbers or len(words) == len(first)):
        return True
    # Columns may be named 0, 1, 2, ... or by years.
    counting = len(numbers) > 2 and all(cell.isdecimal() for cell in numbers)
    counting = counting and all(int(b) - int(a) == 1 for a, b in itertools.pairwise(numbers))
    if counting or above_numbers:
        raise ValueError(
            f"line {head[0].first_line} ({quoted(' '.join(first))}) could be the names of the columns or a row of "
            "data; pass --header or --no-header"
        )
    return False


def _names(head: list[Record], has_header: bool | None) -> Record | None:
    """The row that names the columns, if the head is that of a table and has one."""
    if not head:
        raise ValueError("there are no rows")
    width = _usual_width(head)
    _refuse_titles(head, width)
    _refuse_ragged(head, width)
    if not (_has_header(head) if has_header is None else has_header):
        return None
    if len(head) == 1:
        raise ValueError("there are names of columns, but no rows of data")
    return head[0]


def read(path: Path, options: argparse.Namespace) -> Dataset:
    file = _split(TextFile(path, options.encoding, options.skip_lines), options.delimiter)
    names = _names(head := file.head(), options.header)
    header = Header(names.cells if names else [""] * len(head[0].cells))

    def place(row: int) -> str:
        return f"line {next(itertools.islice(file.records(), row + bool(names), None)).first_line}"

    try:
        with database() as (connection, body):
            with body.open("w", encoding="utf-8") as copy:
                copy.writelines(text for _, text in after(names.last_line if names else 0, file.blocks()))
            columns = {f"c{j}": "VARCHAR" for j in range(len(header.names))}
            relation = connection.read_csv(str(body), sep=file.delimiter, columns=columns, **LAYOUT)
            notes = [] if names else ["the first row is data, not names"]
            if file.bare_lines:
                notes.append(f"passed over {plural(file.bare_lines, 'line')} of bare separators")
            return table_dataset(Cells(relation, header, place, bool(options.decimal_comma)), options, notes)
    except UnreadableTable:
        _refuse_ragged(file.records(strict=True), len(header.names))
        raise
