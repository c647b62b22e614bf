from typing import final

from ..passes.model import Model
from ..runtime.aliases import Floats, Indices

@final
class RowDescent:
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
    def x(self) -> Floats: ...
    @property
    def image(self) -> Floats: ...
    def descend(
        self, rows: Indices, goal: float, visits: float, near: float = 1.0, balances: bool = False
    ) -> float: ...
