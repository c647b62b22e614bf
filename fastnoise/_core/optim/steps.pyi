from typing import final

from ..passes.model import Model
from ..random.schemes import Scheme
from ..runtime.aliases import Floats

@final
class Descent:
    step_nanoseconds: float
    def __init__(self, model: Model, scheme: Scheme, keys: list[int], w0: Floats, average: bool) -> None: ...
    @property
    def w(self) -> Floats: ...
    @property
    def iterate_sums(self) -> Floats: ...
    def advance(self, first: int, sizes: Floats, record_every: int) -> Floats: ...
