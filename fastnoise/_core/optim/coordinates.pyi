from typing import final

from typing_extensions import disjoint_base

from ..passes.model import Model
from ..runtime.aliases import Floats, Indices

@disjoint_base
class Coordinates:
    @property
    def x(self) -> Floats: ...

@final
class ActiveSet(Coordinates):
    def __init__(
        self,
        matrix: Floats,
        gradient: Floats,
        x: Floats,
        limits: Floats | float,
        low: Floats | float,
        high: Floats | float,
        slack: Floats | float,
        flat: float,
    ) -> None: ...
    def minimum(self) -> Floats | None: ...

@final
class RowDescent(Coordinates):
    offset: float
    def __init__(
        self,
        model: Model,
        x: Floats,
        limits: Floats | float,
        low: Floats | float,
        high: Floats | float,
        curvatures: Floats,
        slack: Floats | float,
        linear: Floats,
        links: Floats | float,
        ridge: float,
        coupling: float,
    ) -> None: ...
    @property
    def image(self) -> Floats: ...
    def descend(
        self, rows: Indices, goal: float, visits: float, near: float = 1.0, balances: bool = False
    ) -> float: ...
