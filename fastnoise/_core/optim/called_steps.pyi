from collections.abc import Callable

from ..runtime.aliases import Floats

def descend(
    gradient: Callable[[Floats], Floats], hessian: Floats | None, w: Floats, noises: Floats | None, sizes: Floats
) -> Floats: ...
