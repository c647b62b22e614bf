from ..runtime.aliases import Array, Floats
from .model import Model

def spreads_of_groups(
    model: Model, w: Floats | None, anchor: Floats | None, codes: Array, groups: int
) -> list[tuple[Floats, Floats, float]]: ...
