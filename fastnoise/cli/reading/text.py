"""Text files as numbered lines, whatever their compression, encoding and line ends."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
BLOCK_CHARACTERS = 1 << 16
# A line's number in the file, and its text with its end.
Line = tuple[int, str]
# The number of the first of several whole lines, and their text. Whole files go by blocks, as lines are slow.
Block = tuple[int, str]


def after(last: int, blocks: Iterable[Block]) -> Iterator[Block]:
    """The blocks without the lines up to number `last`."""
    for first, text in blocks:
        yield max(first, last + 1), text.split("\n", max(last + 1 - first, 0))[-1]


def lines_of(blocks: Iterable[Block]) -> Iterator[Line]:
    """The lines that are not blank."""
    for first, text in blocks:
        yield from ((number, line + "\n") for number, line in enumerate(text.split("\n"), first) if line.strip())


class TextFile:
    def __init__(self, path: Path, encoding: str | None = None, skip: int | None = None) -> None:
        self.path, self.encoding, self.skip = path, encoding or "utf-8", skip or 0

    def _decoded(self) -> Iterator[Block]:
        with OPENERS.get(self.path.suffix.lower(), open)(self.path, "rt", encoding=self.encoding) as file:
            number = 1
            while text := file.read(BLOCK_CHARACTERS) + file.readline():
                if "\0" in text:
                    raise UnicodeError
                yield number, text.replace("\ufeff", "") + "\n" * (text[-1] != "\n")
                number += text.count("\n")

    def blocks(self) -> Iterator[Block]:
        try:
            yield from after(self.skip, self._decoded())
        except UnicodeError:
            raise ValueError(
                f"this is not {self.encoding} text; name its encoding, as in --encoding cp1252 or --encoding "
                "utf-16, or if it is compressed, end its name in .gz, .bz2 or .xz"
            ) from None
        except (EOFError, lzma.LZMAError, zlib.error) as error:
            raise ValueError(error) from None

    def lines(self) -> Iterator[Line]:
        return lines_of(self.blocks())
