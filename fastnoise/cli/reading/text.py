"""Text files as numbered lines, whatever their compression, encoding and line ends."""

import bz2
import gzip
import itertools
import lzma
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
Line = tuple[int, str]


class TextFile:
    def __init__(self, path: Path, encoding: str | None = None, skip: int | None = None) -> None:
        self.path, self.encoding, self.skip = path, encoding or "utf-8", skip or 0

    def lines(self) -> Iterator[Line]:
        """The lines that are not blank, each with its number in the file."""
        with OPENERS.get(self.path.suffix.lower(), open)(self.path, "rt", encoding=self.encoding) as file:
            try:
                for number, text in itertools.islice(enumerate(file, 1), self.skip, None):
                    if "\0" in text:
                        raise UnicodeError
                    if (text := text.removeprefix("\ufeff")).strip():
                        yield number, text
            except UnicodeError:
                raise ValueError(
                    f"this is not {self.encoding} text; name its encoding, as in --encoding cp1252 or --encoding "
                    "utf-16, or if it is compressed, end its name in .gz, .bz2 or .xz"
                ) from None


def quoted(text: str) -> str:
    """The start of a cell or a line, for a message."""
    text = text.strip()
    return repr(text if len(text) <= 40 else text[:37] + "...")
