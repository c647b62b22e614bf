from typing import final

from typing_extensions import disjoint_base

from ..runtime.aliases import Floats

@disjoint_base
class LossKernel:
    classes: int
    needs_gil: bool
    def terms(self, order: int, margins: Floats, targets: Floats) -> Floats: ...

@final
class Formula(LossKernel):
    def __init__(self, name: str, parameter: float = ..., classes: int = ...) -> None: ...
