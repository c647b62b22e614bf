"""The sampling parameters that give the least noise at one point."""

import numpy as np

from .._core.arguments import as_real
from .._core.types import ArrayLike, Floats
from ..gradients.lazy import Gradients, as_gradients


def optimal_weights(g: Gradients | ArrayLike, *, mix: float) -> Floats:
    """The probabilities for `Importance` with least variance, mixed with a share `mix` of uniform ones.

    They follow the gradients' norms. With `mix=0` a row whose gradient vanishes is never drawn, which is
    unbiased at this point only; any positive `mix` is safe everywhere.
    """
    if as_real(mix, "mix") > 1:
        raise ValueError(f"mix must be at most 1, not {mix}")
    norms = as_gradients(g).norms()
    total = norms.sum()
    if not total:
        return np.full(len(norms), 1 / len(norms))
    norms *= (1 - mix) / total
    norms += mix / len(norms)
    return norms
