"""A command's data never changes, so what is found for one scheme serves all the others."""

from __future__ import annotations

from functools import cache, partial
from typing import TYPE_CHECKING, Any

from .._core.runtime.aliases import Floats
from ..gradients.lazy import Gradients
from ..gradients.statistics import measure
from ..risks.linear import LinearRisk

if TYPE_CHECKING:
    from ..risks.constants import Constants


class RememberingRisk(LinearRisk):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._minimize, self._constants = cache(super().minimize), cache(super().constants)

    def minimize(self, **options: Any) -> Floats:
        return self._minimize(**options).copy()

    def constants(self) -> Constants:
        return self._constants()


class RememberingGradients(Gradients):
    def __init__(self, g: Gradients) -> None:
        super().__init__(g.source, g.point, g.penalty_grad)
        self._moments = cache(partial(measure, g, None))
