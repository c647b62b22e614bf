"""Reads an iterable of chunks of gradients once, and joins the small ones."""

from collections.abc import Callable, Iterable

import numpy as np

from .._core.runtime.aliases import Array, ArrayLike
from .._core.runtime.arguments import as_numbers
from .._core.simd.small_sums import is_finite, squared_norm
from ..inputs.axes import column_names, require_order
from ..inputs.matrix import is_sparse
from .lazy import Gradients, as_gradients

# Using a chunk has fixed costs, so those that fill at most a quarter of a buffer are copied into it.
BUFFER_NUMBERS = 1 << 16


def is_chunked(g: ArrayLike) -> bool:
    if hasattr(g, "__array__") or is_sparse(g) or isinstance(g, (str, bytes, dict)) or not isinstance(g, Iterable):
        return False
    if isinstance(g, (list, tuple)):
        return bool(g) and (len(getattr(g[0], "shape", ())) or np.ndim(g[0])) >= 2
    return True


class _Joiner:
    def __init__(self, use: Callable[[Gradients], None], capacity: int) -> None:
        self.use, self.capacity, self.buffer, self.filled = use, capacity, np.empty((0, 0)), 0

    def add(self, chunk: ArrayLike) -> None:
        if type(chunk) is np.ndarray or hasattr(chunk, "requires_grad"):
            chunk = as_numbers(chunk, "g") if chunk.shape[:1] != (0,) else chunk
            if self._join(chunk):
                return
        if tuple(getattr(chunk, "shape", ()))[:1] != (0,):
            self.flush()
            g = as_gradients(chunk)
            self.use(g)
            if not self.buffer.size and 4 * g.shape[1] <= self.capacity:
                self.buffer = np.empty((self.capacity // g.shape[1], g.shape[1]))

    def _join(self, chunk: Array) -> bool:
        """The first chunk sets the width. One with a fault is left out, so that the message can name its row."""
        height = chunk.shape[0] if chunk.shape[1:] == self.buffer.shape[1:] else 0
        if not 0 < 4 * height <= len(self.buffer) or chunk.itemsize > 8:
            return False
        if self.filled + height > len(self.buffer):
            self.flush()
        place = self.buffer[self.filled : self.filled + height]
        place[...] = chunk
        if not is_finite(squared_norm(place)):
            return False
        self.filled += height
        return True

    def flush(self) -> None:
        if self.filled:
            self.use(as_gradients(self.buffer[: self.filled]))
        self.filled = 0


def use_chunks(chunks: Iterable[ArrayLike], use: Callable[[Gradients], None], capacity: int = BUFFER_NUMBERS) -> None:
    """Pass all rows to `use`, in order. It must not keep them. An error gains the number of its chunk."""
    joiner, names = _Joiner(use, capacity), None
    for number, chunk in enumerate(chunks):
        try:
            if type(chunk) is not np.ndarray:
                given = chunk.axes.columns if type(chunk) is Gradients else column_names(chunk)
                require_order(given, names := names or given, "g", "the earlier chunks")
            joiner.add(chunk)
        except (TypeError, ValueError) as error:
            error.args = (f"in chunk {number}: {error}",)
            raise
    joiner.flush()
