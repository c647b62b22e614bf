from typing import final

from ..runtime.aliases import Floats
from .deviations import Deviations

def matrix_of(deviations: Deviations, out: Floats | None = None) -> tuple[Floats, bool]: ...
def scatter_of(deviations: Deviations) -> Floats: ...

@final
class DenseDeviations(Deviations):
    finite: bool
    def matrix(self, out: Floats | None = None) -> Floats: ...
