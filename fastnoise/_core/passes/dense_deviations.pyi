from typing import final

from ..runtime.aliases import Floats
from .deviations import Deviations

@final
class DenseDeviations(Deviations):
    finite: bool
    def matrix(self, out: Floats | None = None) -> Floats: ...
    def scatter(self) -> Floats: ...
