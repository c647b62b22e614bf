"""How a step of SGD turns its gradient into a move."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, runtime_checkable

from .._core.optim.rules import PlainKernel, RuleKernel
from .._core.passes.model import Model
from .._core.runtime.aliases import Floats

State = TypeVar("State")


@runtime_checkable
class UpdateRule(Protocol[State]):
    """The `method` of `sgd`: a subclass of this, or any other object with these two methods.

    All runs share the rule, so whatever a run must remember belongs in its state. `w` has the risk's shape. `init`
    gets a copy of its own, and in `update` it is read-only.
    """

    __slots__ = ()

    @abstractmethod
    def init(self, w: Floats) -> State:
        """The state of a run that starts at `w`."""

    @abstractmethod
    def update(self, gradient: Floats, state: State, w: Floats, step: float) -> tuple[Floats, State]:
        """The change that is added to `w`, and the next state, from a batch's `gradient` and this step's size."""


class PlainStep(UpdateRule[None]):
    """The default rule: the change is `-step * gradient`."""

    __slots__ = ()

    def init(self, w: Floats) -> None:
        """It remembers nothing."""

    def update(self, gradient: Floats, state: None, w: Floats, step: float) -> tuple[Floats, None]:
        """Against the gradient."""
        return -step * gradient, state


# The kernel of each rule that runs in the core. Only that very class gets it, so a subclass's overrides are honoured.
KERNELS: dict[type, Callable[[Any, Model], RuleKernel]] = {PlainStep: lambda rule, model: PlainKernel(model)}
