"""Epochs that each walk a new permutation, which is never stored."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from operator import add
from typing import Any, Self, cast, overload

import numpy as np

from .._core.random.one_off import epoch_order, look_up
from .._core.random.schemes import Epochs, Unused
from .._core.runtime.aliases import ArrayLike, Indices, Seed
from .._core.runtime.arguments import as_integer, as_key, as_numbers
from .._core.runtime.resources import require_memory
from ..gradients.lazy import Gradients
from ..gradients.statistics import Moments, centred_rows, from_spread, measure, moments, spreads_by_group
from ..gradients.weighted_rows import WeightedRows
from .bound_law import CENTRED_FOURTH, Premises, Row, Weighting
from .noise_law import Noise, with_bias
from .sampler import RESAMPLE_STREAM, STATE_FORMAT, Sampler, as_batches
from .without_replacement import as_subset_sizes, few_subsets, subset_factor, subset_noise, subset_third_factor

BLOCK_ROWS = 1 << 22


def _longest_and_total(cloud: WeightedRows) -> tuple[float, float]:
    """The largest of the cloud's squared norms, and their sum."""
    longest = total = 0.0
    for _, piece in cloud.pieces(BLOCK_ROWS):
        squares = piece.squares()
        longest, total = max(longest, float(squares.max())), total + float(squares.sum())
    return longest, total


def _stretch(g: Gradients, key: int, epoch: int, positions: range, covariance: bool) -> Moments:
    """The moments of the rows at these positions of an epoch's order."""
    blocks = (positions[start : start + BLOCK_ROWS] for start in range(0, len(positions), BLOCK_ROWS))
    return reduce(add, (measure(g, epoch_order(key, epoch, g.shape[0], b.start, len(b)), covariance) for b in blocks))


def _parts_in_one_walk(g: Gradients, key: int, epoch: int, used: int) -> tuple[Moments, Moments] | None:
    """The moments of the used and of the unused rows, where a mark for each row is affordable and that way serves."""
    n = g.shape[0]
    if n > BLOCK_ROWS:
        return None
    # Only the smaller part is listed, and gets the mark 1.
    marks, early = np.zeros(n, np.int8), 2 * used < n
    marks[epoch_order(key, epoch, n, 0, used) if early else epoch_order(key, epoch, n, used, n - used)] = 1
    spreads = spreads_by_group(g, marks, 2)
    if spreads is None:
        return None
    return from_spread(g, None, used, *spreads[early]), from_spread(g, None, n - used, *spreads[not early])


class Reshuffling(Sampler):
    """Each epoch visits all `n` rows in a new random order, `batch_size` at a time, in memory independent of `n`.

    An epoch's last batch holds what is left, unless `drop_last` skips those rows.
    """

    name = "reshuffling"
    identities = ("epoch-start-unbiased", "epoch-sum-zero")

    def __init__(self, n: int, batch_size: int, *, drop_last: bool = False, rng: Seed = None) -> None:
        if not isinstance(drop_last, (bool, np.bool_)):
            raise TypeError(f"drop_last must be True or False, not {drop_last!r}")
        n, batch_size = as_integer(n, "n", 1), as_integer(batch_size, "batch_size", 1)
        if drop_last:
            as_subset_sizes(n, batch_size)
        super().__init__(Epochs(n, min(batch_size, n), bool(drop_last)), batch_size, rng)

    @property
    def drop_last(self) -> bool:
        """Whether an epoch skips the rows that do not fill a batch."""
        return not self.scheme.ragged

    @property
    def batches_per_epoch(self) -> int:
        """The number of batches in one epoch."""
        return cast(Epochs, self.scheme).batches_per_epoch

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "drop_last": self.drop_last}

    def _arguments(self) -> dict[str, Any]:
        return {**super()._arguments(), "drop_last": self.drop_last}

    def _progress(self) -> tuple[int, int, int]:
        """The epoch, the rows that it has used, and the size of the next batch."""
        epoch, batches = divmod(self.position, self.batches_per_epoch)
        used = batches * self.batch_size
        return epoch, used, min(self.batch_size, self.n - used)

    def _rows(self, start: int, stop: int) -> Indices:
        """A stretch of this epoch's order."""
        return epoch_order(self.key, self.position // self.batches_per_epoch, self.n, start, stop - start)

    def _blocks(self, start: int, stop: int) -> Iterator[Indices]:
        return (self._rows(first, min(first + BLOCK_ROWS, stop)) for first in range(start, stop, BLOCK_ROWS))

    def noise_from_moments(self, known: Moments, covariance: bool, fourth: bool) -> Noise:
        _, used, size = self._progress()
        if used:
            raise TypeError("Moments do not determine the noise in the middle of an epoch: pass the gradients")
        return subset_noise(known, size, covariance, fourth)

    def noise(self, g: Gradients, covariance: bool, fourth: bool) -> Noise:
        # Another thread may draw from this sampler meanwhile, so its state is read once.
        key, (epoch, used, size), n = self.key, self._progress(), self.n
        if not used:
            return subset_noise(moments(g, covariance=covariance, fourth=fourth), size, covariance, fourth)
        left = n - used
        # Fourth moments do not merge without a covariance, so they take the unused rows in one block.
        rows = epoch_order(key, epoch, n, used, left) if fourth else None
        parts = None if covariance or fourth else _parts_in_one_walk(g, key, epoch, used)
        if parts:
            spent, unused = parts
        else:
            spent = _stretch(g, key, epoch, range(used), False)
            unused = (
                measure(g, rows, covariance, True) if fourth else _stretch(g, key, epoch, range(used, n), covariance)
            )
        # Comparing the two parts, and not one with the whole, is accurate at both ends of the epoch.
        bias = spent.gap_to(unused) * (used / n)

        def deviations() -> tuple[WeightedRows, float]:
            cloud = centred_rows(g, rows, unused)._replace(weight=subset_factor(left, size) / left)
            return cloud, subset_third_factor(left, size) / left

        return with_bias(subset_noise(unused, size, covariance, fourth), bias, deviations)

    def noise_bounds(self, premises: Premises) -> tuple[Row, Row | None]:
        # Late in an epoch a batch may be any rows at all, so its size earns nothing.
        longest, total = _longest_and_total(
            WeightedRows(premises.g, penalty_coef=1.0, penalty_grad=premises.g.penalty_grad)
        )
        name, squaring = f"{premises.kind}-reshuffling-bound", 8 if premises.smooth else 16
        beta2, jumps = squaring * premises.delta**2, squaring * premises.delta2**2
        return Row(name, beta2, jumps + 2 * longest), Row(f"{name}-textbook", beta2, jumps + 2 * total)

    def fourth_terms(self, g: Gradients) -> tuple[float, float]:
        return CENTRED_FOURTH, _longest_and_total(centred_rows(g, None, measure(g)))[0] ** 2

    def weighting(self) -> Weighting:
        raise ValueError(
            "sampler is a Reshuffling, whose batches depend on each other, so no formula here gives its steady "
            "state; measure it with sgd"
        )

    def check_names(self) -> tuple[str, str]:
        return "reshuffling-mean", "reshuffling-second-moment"

    def _at_epoch_start(self) -> Self:
        return self.replica(self.key, self.position - self.position % self.batches_per_epoch)

    def _whole_epoch(self) -> Iterator[Indices]:
        """This epoch's rows as they are really drawn, then any that it drops."""
        twin, per_block = self._at_epoch_start(), max(1, BLOCK_ROWS // self.batch_size)
        for done in range(0, self.batches_per_epoch, per_block):
            yield as_batches(twin.draw(min(per_block, self.batches_per_epoch - done))).indices
        yield from self._blocks(self.batches_per_epoch * self.batch_size, self.n)

    def repeats(self) -> Sampler:
        epoch, used, size = self._progress()
        twin = self.replica(self.derived_keys(RESAMPLE_STREAM, self.position, 1)[0], 0)
        twin.scheme = Unused(self.n, size, self.key, epoch, used)
        return twin

    def enumerate(self, limit: int) -> Iterable[tuple[Sequence[int], float]] | None:
        _, used, size = self._progress()
        count = few_subsets(self.n - used, size, limit)
        if count is None:
            return None
        return ((batch, 1 / count) for batch in itertools.combinations(self._rows(used, self.n).tolist(), size))


class LazyPermutation:
    """A random order of the integers below `n`, read by an integer, a slice or an array in O(1) memory.

    It is the first epoch of `Reshuffling` with the same seed: a true shuffle up to n = 256, and above that a
    keyed bijection.
    """

    __slots__ = ("_n", "key")

    def __init__(self, n: int, *, rng: Seed = None) -> None:
        self._n = as_integer(n, "n")
        self.key = as_key(rng)

    @property
    def n(self) -> int:
        """The number of entries."""
        return self._n

    def __len__(self) -> int:
        return self._n

    def __repr__(self) -> str:
        return f"<LazyPermutation of {self._n}>"

    def __iter__(self) -> Iterator[int]:
        for start in range(0, self._n, 4096):
            yield from self[start : start + 4096].tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Indices:
        return self[:].astype(dtype or np.int64, copy=False)

    def __getstate__(self) -> dict[str, int]:
        return {"format": STATE_FORMAT, "n": self._n, "key": self.key}

    def __setstate__(self, state: dict[str, int]) -> None:
        if state["format"] != STATE_FORMAT:
            raise ValueError(f"this order has format {state['format']}; this fastnoise reads format {STATE_FORMAT}")
        self._n, self.key = state["n"], state["key"]

    @overload
    def __getitem__(self, where: int) -> int: ...
    @overload
    def __getitem__(self, where: slice | Indices | Sequence[int]) -> Indices: ...
    def __getitem__(self, where: ArrayLike) -> int | Indices:
        n = self._n
        if isinstance(where, slice):
            span = range(n)[where]
            if len(span) > 1 and span.step == 1:
                return epoch_order(self.key, 0, n, span.start, len(span))
            require_memory(2.0 * len(span), f"{len(span)} entries")
            where = np.arange(len(span)) * (span.step if len(span) > 1 else 0) + (span.start if span else 0)
        elif isinstance(where, (int, np.integer)) and not isinstance(where, bool):
            if not -n <= where < n:
                raise PositionError(f"position {where} is out of range for {n} entries")
            return int(look_up(self.key, 0, n, int(where) % n))
        positions = as_numbers(where, "positions")
        if positions.dtype.kind in "iu" and positions.size:
            for extreme in (int(positions.min()), int(positions.max())):
                if not -n <= extreme < n:
                    raise PositionError(f"position {extreme} is out of range for {n} entries")
                if extreme < 0:
                    positions = positions.astype(np.int64) % n
        return look_up(self.key, 0, n, positions)


class PositionError(IndexError, ValueError):
    """A position outside a `LazyPermutation`: an index error to Python, and bad input like any other."""
