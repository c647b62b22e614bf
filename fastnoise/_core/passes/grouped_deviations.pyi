from typing import final

from ..runtime.aliases import Array, Floats
from .deviations import Deviations
from .model import Model

@final
class GroupedDeviations(Deviations): ...

def spreads_of_groups(
    model: Model, w: Floats | None, anchor: Floats | None, codes: Array, groups: int
) -> list[tuple[Floats, Floats, float]] | None: ...
