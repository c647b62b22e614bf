"""The moments of random groups of rows, for a jackknife. They do not depend on how the rows are cut into chunks."""

from typing import NamedTuple

import numpy as np

from .._core.random.grouping import group_rows
from .._core.runtime.aliases import ArrayLike, Floats, Indices
from .._core.runtime.resources import require_memory
from .._core.simd.small_sums import is_finite, squared_norm
from ..gradients.chunk_stream import is_chunked, use_chunks
from ..gradients.lazy import Gradients, as_gradients
from ..gradients.statistics import Population, measure
from ..gradients.weighted_rows import WeightedRows
from ..inputs.blocks import BLOCK_NUMBERS, blocks

GROUPS = 32
# A chunk costs a pass for every group, so even fairly large ones are worth joining.
JOINED_NUMBERS = 1 << 19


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
        self.rng, self.seen, self.center = np.random.default_rng(0), 0, np.zeros(size)

    @np.errstate(over="ignore", invalid="ignore")
    def add(self, g: Gradients) -> None:
        if g.shape[1] != len(self.center):
            raise ValueError(f"the gradients have {g.shape[1]} entries, but earlier ones had {len(self.center)}")
        if not self.seen:
            self.center = measure(g, range(min(g.shape[0], GROUPS))).mean
        for place, rows in blocks(None, g.shape[0], BLOCK_NUMBERS):
            # Random groups, since the rows may be sorted; but first one row for each.
            homes, first = (self.rng.random(len(rows)) * GROUPS).astype(np.int8), range(self.seen, GROUPS)[: len(rows)]
            homes[: len(first)] = first
            members, bounds = group_rows(homes, GROUPS)
            members += place.start
            penalty_coef = float(g.penalty_grad is not None)
            deviations = WeightedRows(g, members, 1.0, 1.0, penalty_coef, g.penalty_grad, self.center).deviations()
            for group in np.flatnonzero(np.diff(bounds)).tolist():
                total, squares = deviations.part(bounds[group], bounds[group + 1]).sums()
                self.totals[group] += total
                self.squares[group] += squares
            g.require_finite(self.squares, None)
            self.counts += np.diff(bounds)
            self.seen += len(rows)

    def groups(self) -> Groups:
        counts, means, squares = self.counts[: self.seen], self.totals[: self.seen], self.squares[: self.seen]
        drift = means.sum(0) / self.seen
        scatter = float(squares.sum()) - self.seen * squared_norm(drift)
        if not is_finite(scatter):
            raise ValueError("the variance of the gradients overflows float64; rescale them")
        means /= counts[:, None]
        scatters = squares - counts * np.einsum("kj,kj->k", means, means)
        means -= drift
        return Groups(self.seen, self.center + drift, max(scatter, 0.0), counts, means, scatters)


def random_groups(chunks: ArrayLike) -> Groups:
    """The groups of an array of gradients, or of an iterable of such arrays."""
    sums: _Sums | None = None

    def add(g: Gradients) -> None:
        nonlocal sums
        if isinstance(g, Population):
            raise TypeError("these gradients are a whole population; `moments(g).noise_scale` is exact for them")
        sums = sums or _Sums(g.shape[1])
        sums.add(g)

    if is_chunked(chunks):
        use_chunks(chunks, add, JOINED_NUMBERS)
    else:
        add(as_gradients(chunks))
    if sums is None:
        raise ValueError("chunks has 0 rows")
    with np.errstate(over="ignore", invalid="ignore"):
        return sums.groups()
