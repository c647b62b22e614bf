from typing import final

from .rows import Rows
from .types import Floats

@final
class GaussianRows(Rows):
    def __init__(
        self, key: int, first: int, n: int, factor: Floats, w_true: Floats, noise_std: float | None = None
    ) -> None: ...
