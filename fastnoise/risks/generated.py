"""A finite sample of a Gaussian stream, whose rows are never stored."""

from __future__ import annotations

from typing import Protocol

from .._core.matrix.rows import Rows
from .._core.passes.walk import copy_of_rows
from .._core.runtime.aliases import ArrayLike, Floats
from .._core.runtime.arguments import as_integer
from .linear import LinearRisk


class RowGenerator(Protocol):
    """A stream that can be sampled."""

    objective: tuple[str, float, float]  # the loss, l2 and l1

    def generated_rows(self, key: int, first: int, n: int) -> Rows: ...


class GeneratedRisk(LinearRisk):
    """The `LinearRisk` that `sample(n)` gives. Each row is generated from its number whenever it is read."""

    def __init__(self, stream: RowGenerator, key: int, first: int, n: int) -> None:
        self._stream, self.key, self._first = stream, key, first
        self._assemble(None, stream.generated_rows(key, first, n), None, None, *stream.objective)

    def __reduce__(self) -> tuple[object, ...]:
        return GeneratedRisk, (self._stream, self.key, self._first, self.n)

    def toarrays(self, indices: ArrayLike = None) -> tuple[Floats, Floats]:
        """X and y of the rows `indices`, or of all rows. Labels are -1 and 1."""
        return copy_of_rows(self.model, indices)

    def row_range(self, start: int, stop: int) -> GeneratedRisk:
        """The same risk on a range of its rows."""
        start = as_integer(start, "start", 0, self.n - 1)
        count = as_integer(stop, "stop", start + 1, self.n) - start
        return GeneratedRisk(self._stream, self.key, self._first + start, count)

    # Stored pickles of distributed risks name it so.
    _rows = row_range
