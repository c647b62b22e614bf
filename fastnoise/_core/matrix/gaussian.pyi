from typing import final

from ..runtime.aliases import Floats
from .rows import Rows

@final
class GaussianRows(Rows):
    def __init__(
        self, key: int, first: int, n: int, factor: Floats, w_true: Floats, noise_std: float | None = None
    ) -> None: ...
