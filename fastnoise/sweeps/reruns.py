"""Whether a point that is run again gives its stored result."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from .._core.runtime.aliases import Array

# How far two computations of one number may differ: by a share of it, and by a share of the largest beside it.
DOUBLE, SINGLE = (1e-6, 1e-12), (1e-4, 1e-6)
# In units of rounding: two fresh runs this far apart show that a result varies by itself.
PLAINLY_VARYING = 30.0
# Closer ones show it only if the stored result is within this many times their distance.
WIDEST_SPREAD = 1000.0
# A result's entries, with those of nested dicts, by names such as "times['fit']".
Entries = dict[str, object]


def entries(result: Mapping[Any, object], varying: Collection[str], within: str = "") -> Entries:
    """What is to be compared of a result, or of the dict that is its entry `within`."""
    found: Entries = {}
    for key, value in result.items():
        if key not in varying:
            name = f"{within}[{key!r}]" if within else key
            found |= entries(value, (), name) if isinstance(value, dict) and value else {name: value}
    return found


def _floats(value: object) -> Array | None:
    if isinstance(value, (list, tuple)) and value and all(type(item) is float for item in value):
        value = np.array(value)
    if isinstance(value, (float, complex)) or (isinstance(value, np.ndarray) and value.dtype.kind in "fc"):
        return np.asarray(value, np.result_type(value, np.float64))
    return None


def _rounding(numbers: Array) -> tuple[float, float]:
    """A result of float32 is stored as a Python float, and known by its digits. Small whole numbers show nothing."""
    parts = np.concatenate([numbers.real.ravel(), numbers.imag.ravel()])
    parts = parts[np.isfinite(parts)]
    is_whole = (parts == np.trunc(parts)) & (np.abs(parts) < 2**24)
    with np.errstate(over="ignore", under="ignore"):
        return SINGLE if (parts.astype(np.float32) == parts).all() and not is_whole.all() else DOUBLE


def distance(first: object, second: object) -> float:
    """How far apart two stored values are, in units of what rounding explains. NaN equals NaN."""
    a, b = _floats(first), _floats(second)
    if a is not None and b is not None:
        if a.shape != b.shape:
            return math.inf
        both = np.stack([a.ravel(), b.ravel()])
        finite = np.isfinite(both).all(0)
        if not np.array_equal(both[0, ~finite], both[1, ~finite], equal_nan=True):
            return math.inf
        (relative, floor), both = _rounding(both), both[:, finite]
        if np.array_equal(*both):
            return 0.0
        both = both / np.abs(both).max()
        return float(np.max(np.abs(both[0] - both[1]) / (relative * np.abs(both).max(0) + floor)))
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        first, second = list(first.values()), [second[key] for key in first]
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        return max(map(distance, first, second), default=0.0) if len(first) == len(second) else math.inf
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return (
            0.0 if type(first) is type(second) and np.array_equal(np.asarray(first), np.asarray(second)) else math.inf
        )
    return 0.0 if not isinstance(first, dict) and first == second else math.inf


def _is_negligible(value: object) -> bool:
    """Whether it may be nothing but rounding, as a gradient at a minimiser is."""
    numbers = _floats(value)
    return numbers is not None and bool((np.abs(numbers) <= _rounding(numbers)[1]).all())


def is_telling(value: object) -> bool:
    """Whether a changed experiment is likely to show in it. Zeros and NaN often stay what they are."""
    numbers = _floats(value)
    if numbers is None:
        return isinstance(value, np.ndarray) or bool(value)
    return bool(np.isfinite(numbers).any()) and not _is_negligible(value)


def differing(stored: Entries, fresh: Entries) -> list[str]:
    return [
        name
        for name in stored | fresh
        if name not in stored or name not in fresh or distance(stored[name], fresh[name]) > 1
    ]


def varies_by_itself(name: str, stored: Entries, first: Entries, second: Entries) -> bool:
    """Whether two fresh runs explain why the first of them differs from the stored result in this entry."""
    if not (name in stored and name in first and name in second):
        return (name in first) != (name in second)
    gap, apart = distance(stored[name], first[name]), distance(first[name], second[name])
    is_rounding = gap < math.inf and _is_negligible(stored[name]) and _is_negligible(first[name])
    return is_rounding or apart > PLAINLY_VARYING or gap <= WIDEST_SPREAD * apart
