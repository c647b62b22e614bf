from typing import Self

from typing_extensions import disjoint_base

from ..runtime.aliases import ArrayLike, Floats, Indices
from .model import Model
from .walk import Pass

def heavy_columns(model: Model, entries: float, shift: Floats, penalty_grad: Floats) -> Indices: ...

@disjoint_base
class Deviations(Pass):
    def __init__(
        self,
        model: Model,
        points: Floats | None,
        anchor: Floats | None = None,
        rows: ArrayLike = None,
        data_coef: float | Floats = 1.0,
        penalty_coef: float | Floats = 0.0,
        weight: float | Floats = 1.0,
        penalty_grad: Floats | None = None,
        groups: int = 1,
    ) -> None: ...
    def about(self, shift: Floats | None) -> Self: ...
    def sums(self) -> tuple[Floats, float]: ...
    def squares(self) -> Floats: ...
    def mean_and_variance(self) -> list[tuple[Floats, Floats, float]]: ...
    def pooled_variance(self, bounds: Indices, factors: Floats) -> float: ...
    def add_sums_by_group(self, bounds: Indices, sums: Floats, squares: Floats) -> None: ...
