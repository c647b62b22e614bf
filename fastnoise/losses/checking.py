"""Compares a loss's derivatives with difference quotients.

No one step suits every loss: rounding spoils the short ones, and bends and kinks the long ones. So a derivative is
wrong only where the quotients settle on a slope, and no step at all gives the one that was claimed.
"""

import numpy as np

from .._core.passes.losses import LossKernel
from .._core.runtime.aliases import Floats
from .functions import PIECES

CHECKED_TARGETS = 32
# The share by which a derivative may differ from a quotient.
TOLERANCE = 1e-3
# As shares of a target's size. An odd ratio keeps rounded quotients from agreeing by chance.
STEPS = 0.271 ** np.arange(40)[:, None]


def _probes(kernel: LossKernel, targets: Floats) -> tuple[Floats, Floats]:
    """Margins and their targets: near 0, and around each target where the loss is least, as it is without a link."""
    distinct = np.unique(np.append(targets[:: len(targets) // 4096 + 1], [targets.min(), targets.max()]))
    y = distinct[np.linspace(0, len(distinct) - 1, CHECKED_TARGETS).astype(int)]
    # Steps of the golden ratio spread evenly, and miss the round numbers where kinks lie.
    spread = 6 * (np.arange(1, len(y) + 1) * 0.6180339887498949 % 1) - 3
    inner, near, outer = (kernel.terms(0, factor * np.where(y, y, 1), y) for factor in (0.5, 1.001, 2))
    around = (near <= inner) & (near <= outer)
    beside = y + spread * np.maximum(1, 1e-6 * np.abs(y))
    margins = np.concatenate([spread, beside[around], (y * spread)[around]])
    return margins, np.concatenate([y, y[around], y[around]])


@np.errstate(all="ignore")
def check_derivative(kernel: LossKernel, order: int, targets: Floats) -> None:
    margin, y = _probes(kernel, targets)
    claimed, here = kernel.terms(order, margin, y), kernel.terms(order - 1, margin, y)
    steps = STEPS * np.maximum(np.abs(y), 1)
    ends = margin + np.array([steps, -steps])
    there = kernel.terms(order - 1, ends.ravel(), np.resize(y, ends.size)).reshape(ends.shape)
    one_sided = (there - here) / (ends - margin)
    quotients = one_sided.mean(0)
    is_confirmed = (np.abs(quotients - claimed) <= TOLERANCE * np.abs(claimed)).any(0)
    # Both sides at two steps in a row must agree.
    has_settled = np.ptp([*one_sided[:, 1:], *one_sided[:, :-1]], axis=0) <= TOLERANCE / 10 * np.abs(quotients[1:])
    # A flat stretch may be rounding, unless the claim is large among the others and would show even in float32.
    sizes = np.where(np.isfinite(claimed), np.abs(claimed), 0)
    would_show = (sizes > sizes.max() / 100) & (sizes * steps[1:] > 1e-5 * np.abs(here))
    has_settled &= np.isfinite(quotients[1:]) & ((quotients[1:] != 0) | would_show)
    for i in np.flatnonzero(has_settled.any(0) & ~is_confirmed & np.isfinite(claimed))[:1]:
        raise ValueError(
            f"the loss's {PIECES[order]} is {claimed[i]:.6g} at margin {margin[i]:.6g} and y = {y[i]:.6g}, but its "
            f"{PIECES[order - 1]} has the slope {quotients[1:][has_settled[:, i], i][0]:.6g} there. If you mean that, "
            "give the Loss check_derivatives=False"
        )
