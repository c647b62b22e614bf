from typing_extensions import disjoint_base

from ..runtime.aliases import ArrayLike, Floats, Indices
from .model import Model
from .walk import ChosenRows, Pass

@disjoint_base
class Deviations(ChosenRows):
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
    ) -> None: ...
    def part(self, start: int, stop: int) -> Deviations: ...
    def about(self, center: Floats) -> Deviations: ...
    def sums(self) -> tuple[Floats, float]: ...
    def squares(self) -> Floats: ...
    def mean_and_variance(self) -> list[tuple[Floats, Floats, float]]: ...
    def pooled_variance(self, bounds: Indices, factors: Floats) -> float: ...

@disjoint_base
class DeviationPass(Pass): ...
