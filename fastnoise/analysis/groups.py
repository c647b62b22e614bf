"""The moments of random groups of rows, for a jackknife. They do not depend on how the rows are cut into chunks."""

import itertools
from typing import NamedTuple

import numpy as np

from .._core.aliases import ArrayLike, Floats, Indices
from .._core.grouping import group_rows
from .._core.resources import require_memory
from .._core.small_sums import is_finite, squared_norm
from ..gradients.cloud import Cloud
from ..gradients.lazy import BLOCK_NUMBERS, Gradients, as_gradients, blocks
from ..gradients.statistics import _is_chunked, measure

GROUPS = 32
# Smaller chunks are joined, since each costs a call for every group.
JOINED_NUMBERS = 1 << 17


class Groups(NamedTuple):
    """A scatter is a sum of squared distances from the rows' own mean."""

    n: int
    mean: Floats
    scatter: float
    counts: Indices
    gaps: Floats  # each group's mean less that of all rows
    scatters: Floats


class _Sums:
    """Each group's sums of u and of ‖u‖², where u is a gradient less the mean of the first few."""

    def __init__(self, size: int) -> None:
        require_memory((GROUPS + 8.0) * size, f"the means of {GROUPS} groups of gradients")
        self.counts, self.totals, self.squares = np.zeros(GROUPS, np.int64), np.zeros((GROUPS, size)), np.zeros(GROUPS)
        self.rng, self.seen, self.shift = np.random.default_rng(0), 0, np.zeros(size)
        self.waiting: list[Floats] = []
        self.waiting_numbers = 0

    def add(self, g: Gradients) -> None:
        rows, size = g.shape
        if size != len(self.shift):
            raise ValueError(f"the gradients have {size} entries, but earlier ones had {len(self.shift)}")
        # A chunk with a fault does not wait, so that the message can name its row.
        if rows * size < JOINED_NUMBERS and is_finite(squared_norm(matrix := g.toarray())):
            self.waiting.append(matrix)
            self.waiting_numbers += matrix.size
            if self.waiting_numbers > 4 * JOINED_NUMBERS:
                self._flush()
        else:
            self._flush()
            self._deal(g)

    def _flush(self) -> None:
        if self.waiting:
            self._deal(as_gradients(np.concatenate(self.waiting)))
        self.waiting, self.waiting_numbers = [], 0

    def _deal(self, g: Gradients) -> None:
        if not self.seen:
            self.shift = measure(g, range(min(g.shape[0], GROUPS))).mean
        for place, rows in blocks(None, g.shape[0], BLOCK_NUMBERS):
            # Random groups, since the rows may be sorted; but first one row for each.
            homes, first = (self.rng.random(len(rows)) * GROUPS).astype(np.int8), range(self.seen, GROUPS)[: len(rows)]
            homes[: len(first)] = first
            members, bounds = group_rows(homes, GROUPS)
            members += place.start
            for home, (start, stop) in enumerate(itertools.pairwise(bounds.tolist())):
                if stop > start:
                    self._count(g, members[start:stop], home)
            self.counts += np.diff(bounds)
            self.seen += len(rows)

    def _count(self, g: Gradients, rows: Indices, home: int) -> None:
        try:
            total, squares = Cloud(g, rows, share=1.0, offset=g._penalty, shift=self.shift).sums()
        except ValueError:
            # An earlier row may be bad too.
            g._blame(None)
        self.totals[home] += total
        self.squares[home] += squares

    def groups(self) -> Groups:
        self._flush()
        counts, means, squares = self.counts[: self.seen], self.totals[: self.seen], self.squares[: self.seen]
        drift = means.sum(0) / self.seen
        scatter = float(squares.sum()) - self.seen * squared_norm(drift)
        if not is_finite(scatter):
            raise ValueError("the variance of the gradients overflows float64; rescale them")
        means /= counts[:, None]
        scatters = squares - counts * np.einsum("kj,kj->k", means, means)
        means -= drift
        return Groups(self.seen, self.shift + drift, max(scatter, 0.0), counts, means, scatters)


def random_groups(chunks: ArrayLike) -> Groups:
    """The groups of an array of gradients, or of an iterable of such arrays."""
    sums = None
    for number, chunk in enumerate(chunks if _is_chunked(chunks) else [chunks]):
        if tuple(getattr(chunk, "shape", ()))[:1] == (0,):
            continue
        try:
            g = as_gradients(chunk)
            if hasattr(g, "_moments"):
                raise TypeError("these gradients are a whole population; `moments(g).noise_scale` is exact for them")
            sums = sums or _Sums(g.shape[1])
            sums.add(g)
        except (TypeError, ValueError) as error:
            raise type(error)(f"in chunk {number}: {error}") from None
    if sums is None:
        raise ValueError("chunks has 0 rows")
    with np.errstate(over="ignore", invalid="ignore"):
        return sums.groups()
