from typing import final

from typing_extensions import disjoint_base

from ..passes.model import Model
from ..runtime.aliases import Floats

@disjoint_base
class RuleKernel:
    def __init__(self, model: Model) -> None: ...

class PlainKernel(RuleKernel): ...

@final
class AdditiveKernel(PlainKernel):
    def __init__(self, model: Model, exact: Model) -> None: ...

@final
class QuadraticKernel(PlainKernel):
    def __init__(self, model: Model, hessian: Floats, gradient_at_zero: Floats) -> None: ...
