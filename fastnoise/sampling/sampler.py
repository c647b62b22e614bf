"""What every sampler shares: its state, and the questions that the analysis may ask of it."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from .._core.random.batches import Batches
from .._core.random.cursor import Cursor
from .._core.random.generator import random_words
from .._core.random.schemes import Scheme
from .._core.runtime.aliases import Array, Floats, Indices, Seed
from .._core.runtime.arguments import as_integer, as_key
from .._core.runtime.resources import require_memory
from ..gradients.lazy import BLOCK_NUMBERS, Gradients
from ..gradients.statistics import Moments, moments
from ..inputs.axes import RowLabels, storable
from .noise_law import Noise

STATE_FORMAT = 1
# Streams of a sampler's key that no batch reads.
SPAWN_STREAM, RUN_STREAM, RESAMPLE_STREAM = (2**63 + number for number in (64, 65, 66))


class Sampler(Cursor):
    """Draws batches of row numbers below `n`, and knows their law.

    A batch depends only on the seed, its number and the sampler's parameters. `position` is the number of the
    next one. In a child process, an unseeded sampler's `draw` gives a stream of that process's own.
    """

    # The scheme's name in stored states and in checks.
    name: ClassVar[str]
    # Whether every batch's corrections add up to 1, so that the penalty cancels from the noise.
    is_balanced: ClassVar[bool] = True
    # Whether a batch can hold a row twice.
    replaces: ClassVar[bool] = False
    # The scheme's further identities that `verify` checks.
    identities: ClassVar[tuple[str, ...]] = ()

    # The row labels of the strata or weights that it was built from.
    row_labels: RowLabels = None

    def __init__(self, scheme: Scheme, batch_size: float, rng: Seed) -> None:
        self.key = as_key(rng)
        self.scheme = scheme
        self._batch_size = batch_size
        self._spawned = 0
        # Whether another process can have the same key: it came from the caller, or from a state.
        self.is_seeded = rng is not None
        self.renews = rng is None

    @property
    def n(self) -> int:
        """The number of rows."""
        return self.scheme.n

    @property
    def batch_size(self) -> Any:
        """The rows in a batch; for Poisson sampling, their expected number."""
        return self._batch_size

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.batch_size:.15g} of {self.n} rows, at batch {self.position}>"

    def spawn(self, k: int) -> list[Self]:
        """`k` samplers with these parameters, at position 0, independent of this one and of all others."""
        k = as_integer(k, "k")
        require_memory(64.0 * k, f"{k} samplers")
        first = None
        # If another thread spawned meanwhile, these children are its children too.
        while first != self._spawned:
            first = self._spawned
            children = [self.replica(key, 0) for key in self.derived_keys(SPAWN_STREAM, first, k)]
        self._spawned += k
        for child in children:
            child._spawned = 0
        return children

    def derived_keys(self, stream: int, first: int, count: int) -> list[int]:
        keys: list[int] = random_words(self.key, stream, first, count)[:, 0].tolist()
        return keys

    def replica(self, key: int, position: int) -> Self:
        twin = type(self).__new__(type(self))
        twin.__dict__.update(self.__dict__)
        # A PyTorch BatchSampler lends this method to its own sampler alone.
        twin.__dict__.pop("set_epoch", None)
        twin.scheme, twin.key, twin.renews = self.scheme.shared(), key, self.renews
        twin.seek(position)
        return twin

    def __copy__(self) -> Self:
        twin = self.replica(self.key, self.position)
        twin.batch_key = self.batch_key
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()

    def state_dict(self) -> dict[str, Any]:
        """An independent copy of all that changes as the sampler is used, as plain values and arrays."""
        return {"format": STATE_FORMAT, **self.identity(), **self.counters()}

    def counters(self) -> dict[str, int]:
        """The part of the state that is not the scheme's."""
        return {"key": self.key, "position": self.position, "spawned": self._spawned}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`, seed included. It must come from a sampler built with the same parameters."""
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict from state_dict(), not {type(state).__name__}")
        try:
            if state["format"] != STATE_FORMAT:
                raise ValueError(f"state has format {state['format']}; this fastnoise reads format {STATE_FORMAT}")
            for name, ours in self.identity().items():
                if state[name] != ours:
                    raise ValueError(f"state is another sampler's: its {name} is {state[name]!r}, not {ours!r}")
            key = state["key"]
            if not isinstance(key, (int, np.integer)) or not 0 <= int(key) < 2**64:
                raise ValueError(f"state has the key {key!r}, which is not a 64-bit integer")
            position = as_integer(state["position"], "state's position", 0, self.scheme.limit)
            spawned = as_integer(state["spawned"], "state's spawned")
            scheme = self._scheme_of(state)
        except KeyError as error:
            raise ValueError(f"state is not a sampler's: it lacks {error}") from None
        self.scheme, self.key, self._spawned = scheme, int(key), spawned
        self.is_seeded, self.renews = True, False
        self.seek(position)

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.state_dict()
        if self.renews and _is_starting_a_process():
            state["key"] = as_key(None)
        attributes = {"renews": self.renews, "batch_key": self.batch_key, "row_labels": storable(self.row_labels)}
        return restore, (type(self), self._arguments(), state), (None, attributes)

    def identity(self) -> dict[str, Any]:
        """The parameters that a state must share with this sampler."""
        return {"scheme": self.name, "n": self.n, "batch_size": self.batch_size}

    def _scheme_of(self, state: Mapping[str, Any]) -> Scheme:
        return self.scheme

    def _arguments(self) -> dict[str, Any]:
        """What builds this sampler again."""
        return {"n": self.n, "batch_size": self.batch_size}

    @classmethod
    def _build(cls, arguments: dict[str, Any]) -> Self:
        return cls(**arguments, rng=0)

    @property
    def is_compiled(self) -> bool:
        """Whether `scheme` draws and corrects just what `draw`, `batch` and `correction` do."""
        return all(getattr(type(self), name) is getattr(Cursor, name) for name in ("batch", "draw", "correction"))

    def law(self) -> Any:
        return _Law(self)

    def noise(self, g: Gradients, covariance: bool, fourth: bool) -> Noise:
        """The exact noise of the next batch."""
        return self.noise_from_moments(moments(g, covariance=covariance, fourth=fourth), covariance, fourth)

    def noise_from_moments(self, known: Moments, covariance: bool, fourth: bool) -> Noise:
        raise TypeError(f"Moments do not determine the noise of this {type(self).__name__}: pass the gradients")

    def check_names(self) -> tuple[str, str]:
        """What `verify` calls the checks of the noise's mean and of its second moment."""
        return "unbiased", f"{self.name}-variance"

    def repeats(self) -> Sampler:
        """A sampler whose next batches all have the law of this one's next batch."""
        return self.__copy__()

    def largest_corrections(self) -> float | Floats:
        """The correction of each row, 0 if it cannot be drawn; or one for all."""
        return 1 / self.repeats().scheme.capacity

    def enumerate(self, limit: int) -> Iterable[tuple[Sequence[int], float]] | None:
        """Every possible next batch, up to its order, with its probability; None if there are over `limit`."""
        raise NotImplementedError


class _Law:
    """The law of a sampler's next batch. `variance_factor` is None if it has none."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self.variance_factor: float | None = getattr(sampler, "variance_factor", None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sampler, name)


def _is_starting_a_process() -> bool:
    """Whether this thread is pickling what a process of `spawn` or `forkserver` inherits."""
    context = sys.modules.get("multiprocessing.context")
    return context is not None and context.get_spawning_popen() is not None


def restore(kind: type[Sampler], arguments: dict[str, Any], state: dict[str, Any]) -> Sampler:
    """Unpickle a sampler. Stored pickles name this function, so it must stay where it is."""
    sampler = kind._build(arguments)
    sampler.load_state_dict(state)
    return sampler


def digest(*arrays: Array) -> str:
    """Stands in a state for parameters that are long and never change."""
    import hashlib  # OpenSSL is slow to load

    state = hashlib.sha256()
    for array in arrays:
        for start in range(0, len(array), BLOCK_NUMBERS):
            state.update(array[start : start + BLOCK_NUMBERS].data)
    return state.hexdigest()


def read_only(array: Array) -> Array:
    array.setflags(write=False)
    return array


def combinations_within(n: int, k: int, limit: int) -> int | None:
    """n choose k, or None as soon as it is known to exceed `limit`."""
    count = 1
    for i in range(min(k, n - k)):
        count = count * (n - i) // (i + 1)
        if count > limit:
            return None
    return count


def as_batches(drawn: Indices | Batches) -> Batches:
    """What `draw(k)` returned, in the form that suits batches of any size."""
    if isinstance(drawn, Batches):
        return drawn
    return Batches(drawn.ravel(), np.arange(0, drawn.size + 1, drawn.shape[1]))
