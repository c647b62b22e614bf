from collections.abc import Sequence
from typing import Any, overload

from ..runtime.aliases import Array, ArrayLike, Indices, Seed

@overload
def choice(n: int, size: None = None, *, replace: bool = True, p: ArrayLike = None, rng: Seed = None) -> int: ...
@overload
def choice(
    n: int | ArrayLike,
    size: int | Sequence[int] | None = None,
    *,
    replace: bool = True,
    p: ArrayLike = None,
    rng: Seed = None,
) -> Any: ...
def permutation(n: int | ArrayLike, *, rng: Seed = None) -> Array: ...
def look_up(key: int, epoch: int, n: int, positions: ArrayLike) -> Indices: ...
def epoch_order(key: int, epoch: int, n: int, start: int, count: int) -> Indices: ...
