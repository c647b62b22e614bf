from ..runtime.aliases import Floats, Indices
from .model import Model

def batch_sums(
    model: Model,
    w: Floats | None,
    anchor: Floats | None,
    indices: Indices,
    offsets: Indices,
    factors: Floats,
    mean: Floats,
    penalty: Floats | None,
    keep: bool,
) -> tuple[Floats, Floats, Floats, Floats | None]: ...
