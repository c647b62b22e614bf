"""What all results share: they are immutable, and print their fields."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ._core.simd.small_sums import freeze_arrays


def describe(value: object) -> str:
    """A short text for a number or an array."""
    if isinstance(value, np.ndarray):
        if value.ndim > 1:
            return f"<array {' x '.join(map(str, value.shape))}>"
        return np.array2string(value, precision=6, threshold=6, edgeitems=2, separator=", ", max_line_width=999)
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns: text to the left, numbers to the right, and a dash for None."""
    rows = list(rows)
    texts = [list(header)]
    texts += [
        ["-" if cell is None else cell if isinstance(cell, str) else describe(cell) for cell in row] for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    is_text = [any(isinstance(row[j], str) for row in rows) for j in range(len(header))]
    return "\n".join(
        "  ".join(
            text.ljust(width) if left else text.rjust(width)
            for text, width, left in zip(line, widths, is_text, strict=True)
        ).rstrip()
        for line in texts
    )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The base of frozen dataclasses whose arrays are read-only. Private and missing fields do not print."""

    def __post_init__(self) -> None:
        freeze_arrays(self.__dict__)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.__post_init__()

    def __repr__(self) -> str:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        shown = [f"{name}={describe(v)}" for name, v in values.items() if name[0] != "_" and v is not None]
        return f"{type(self).__name__}({', '.join(shown)})"
