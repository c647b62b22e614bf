from typing_extensions import disjoint_base

from ..runtime.aliases import ArrayLike, Floats, Indices
from .model import Model

@disjoint_base
class ChosenRows:
    model: Model
    first: int
    count: int
    index_array: Indices | None

@disjoint_base
class Pass(ChosenRows): ...

def gradient(
    model: Model, w: ArrayLike, indices: ArrayLike, correction: ArrayLike, out: Floats | None
) -> Floats | None: ...
def loss_sum(model: Model, w: Floats) -> float: ...
def loss_terms(model: Model, w: Floats, rows: ArrayLike, order: int) -> Floats: ...
def copy_of_rows(model: Model, rows: ArrayLike) -> tuple[Floats, Floats]: ...
