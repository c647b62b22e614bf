from collections.abc import Callable
from typing import Self, TypeVar, final

from typing_extensions import disjoint_base

from ..runtime.aliases import Floats, Indices
from .weight_tree import WeightTree

_T = TypeVar("_T")

@disjoint_base
class Scheme:
    n: int
    capacity: int
    limit: int
    ragged: bool
    def __init__(self, n: int, capacity: int) -> None: ...
    def shared(self) -> Self: ...
    def mean_size(self) -> float: ...
    def corrections(self, rows: Indices, size: int) -> Floats: ...

class RandomAccessScheme(Scheme):
    def span(self, key: int, start: int, count: int) -> Indices: ...

@final
class Independent(RandomAccessScheme):
    def __init__(self, n: int, batch_size: int) -> None: ...

@disjoint_base
class Weighted(RandomAccessScheme):
    tree: WeightTree
    def __init__(self, tree: WeightTree, batch_size: int) -> None: ...
    def read(self, function: Callable[[WeightTree], _T]) -> _T: ...

@final
class Epochs(RandomAccessScheme):
    batches_per_epoch: int
    once: bool
    def __init__(self, n: int, batch_size: int, drop_last: bool, once: bool) -> None: ...

@disjoint_base
class Subsets(Scheme):
    def __init__(self, n: int, batch_size: int) -> None: ...

@final
class Unused(Subsets):
    def __init__(self, n: int, batch_size: int, order_key: int, epoch: int, used: int, stop: int) -> None: ...

@disjoint_base
class Grouped(Scheme): ...

@final
class Strata(Grouped):
    def __init__(self, members: Indices, bounds: Indices, factors: Floats, counts: Indices) -> None: ...

@final
class Bernoulli(Grouped):
    def __init__(
        self,
        n: int,
        mean: float,
        members: Indices | None,
        bounds: Indices,
        factors: Floats,
        survival: Floats | None,
        lowest: Indices,
        table_bounds: Indices,
        cumulative: Floats,
    ) -> None: ...

def binomial_table(n: int, mean: float) -> tuple[int, Floats]: ...
