from typing import final

from ..runtime.aliases import Array, ArrayLike, Floats

def check_weights(weights: Array, name: str) -> None: ...

@final
class WeightTree:
    weights: Floats
    n: int
    total: float
    scale: float
    def __init__(self, weights: ArrayLike, name: str = ..., copy: bool = ...) -> None: ...
