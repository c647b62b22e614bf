"""The base of the built-in samplers, whose batches a compiled scheme draws."""

from typing import ClassVar

from .._core.random.cursor import Cursor
from .._core.random.schemes import Scheme
from .._core.runtime.aliases import Seed
from ..gradients.lazy import Gradients
from .law import Law, Outcomes
from .noise_law import Noise
from .sampler import Sampler


class CompiledSampler(Sampler):
    """A subclass names its `law_class`, and gives the constructor its scheme."""

    law_class: ClassVar[type[Law]]

    # A small draw then runs no Python code.
    draw, batch = Cursor.draw, Cursor.batch

    def __init__(self, scheme: Scheme, batch_size: float, rng: Seed) -> None:
        Cursor.__init__(self, scheme, batch_size, rng)

    def law(self) -> Law:
        # The scheme's formulas say nothing about what a user's subclass does.
        if not self._is_built_in and any(map(self._overrides, ("batch", "correction", "outcomes", "exact_noise"))):
            return super().law()
        return self.law_class(self)

    def exact_noise(self, g: Gradients) -> Noise:
        # An override that calls this asks for the scheme's formula.
        return (self.law_class(self) if self._overrides("exact_noise") else self.law()).noise(g, False, False)

    def outcomes(self) -> Outcomes:
        if self._overrides("batch") and not self._overrides("outcomes"):
            return super().outcomes()
        return self._listed(self.law_class(self))
