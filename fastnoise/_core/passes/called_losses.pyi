from typing import Protocol, final, type_check_only

from ..runtime.aliases import Floats
from .losses import LossKernel

@type_check_only
class _Function(Protocol):
    entry_point: object
    def on_arrays(self, margin: Floats, y: Floats) -> Floats: ...
    def explain_nan(self, margin: float, y: float, row: int | None) -> None: ...

@final
class CalledLoss(LossKernel):
    def __init__(self, functions: tuple[_Function, ...]) -> None: ...
