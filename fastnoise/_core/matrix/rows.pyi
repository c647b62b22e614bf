from typing import Any, final

from typing_extensions import disjoint_base

from ..runtime.aliases import Array

@disjoint_base
class Rows:
    n: int
    n_features: int
    entries_per_row: float
    sparse: bool
    by_column: bool
    axes: Any

@disjoint_base
class DenseRows(Rows):
    def __init__(self, array: Array) -> None: ...

@final
class SparseRows(Rows):
    arrays: tuple[Array, Array, Array]
    has_duplicates: bool
    def __init__(self, data: Array, indices: Array, indptr: Array, n_features: int, name: str) -> None: ...
