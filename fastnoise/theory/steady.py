"""Where SGD with a constant step settles."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .._core.aliases import Floats
from .._core.arguments import as_real
from .._core.resources import TooLargeError
from .._core.results import Result
from ..analysis.exact import noise
from ..risks.spectra import Spectrum
from ..sampling.sampler import Sampler
from .premises import Risk, analysed, hessian_spectrum, is_quadratic, require_smooth
from .quadratic import ErrorRecursion

# The Hessian is decomposed, which beyond this order takes minutes.
MOST_WEIGHTS = 4096
# A smaller share of the noise along flat directions is rounding.
FLAT_NOISE = 1e-6


@dataclass(frozen=True, eq=False, repr=False)
class SteadyState(Result):
    """The limits of E‖w - w*‖² (`msd`) and of the expected risk less its minimum (`excess_risk`).

    Both are infinite from `max_step` on, which is None where it is not known. `method` is "exact", or
    "first_order" for the leading term at small steps.
    """

    msd: float
    excess_risk: float
    max_step: float | None
    method: Literal["exact", "first_order"]


def first_order_variances(spectrum: Spectrum, noise_covariance: Floats, step: float) -> Floats:
    """The limiting variance of the error along each eigenvector of the Hessian, for a small step."""
    return step / 2 * spectrum.diagonal_of(noise_covariance) / spectrum.values


def _from_modes(curvatures: Floats, variances: Floats) -> tuple[float, float]:
    """The MSD and the excess risk."""
    return float(variances.sum()), float(np.sum(curvatures * variances) / 2)


def steady_state(risk: Risk, sampler: Sampler, step: float) -> SteadyState:
    """Where SGD settles under this constant step: exactly for a quadratic risk, and otherwise to first order.

    The risk must be smooth, with at most 4096 weights, and the batches independent, which rules out `Reshuffling`.
    If there are many minimisers, `msd` is to the nearest.
    """
    require_smooth(risk, "steady_state")
    weighting, step = analysed(risk, sampler)._weighting(), as_real(step, "step", True)
    if hasattr(risk, "_exact_steady_state") and (known := risk._exact_steady_state(sampler.batch_size, step)):
        return SteadyState(known[0], known[1], known[2], "exact")
    if (size := math.prod(risk.w_shape)) > MOST_WEIGHTS:
        raise TooLargeError(
            f"risk has {size} weights, but steady_state takes at most {MOST_WEIGHTS}; measure it with sgd"
        )
    best = risk.minimize()
    spectrum, g = hessian_spectrum(risk, best), risk.gradients(best)
    curvatures = spectrum.values
    if not len(curvatures):
        raise ValueError("the risk has no curvature at its minimiser, so SGD has no steady state; add to l2")
    if is_quadratic(risk):
        recursion = ErrorRecursion(risk, weighting, spectrum)
        max_step = recursion.max_step()
        variances = recursion.variances(step, g) if step < max_step else np.full(len(curvatures), np.inf)
        return SteadyState(*_from_modes(curvatures, variances), max_step, "exact")
    covariance = np.asarray(noise(g, sampler, covariance=True).covariance)
    msd, excess_risk = _from_modes(curvatures, first_order_variances(spectrum, covariance, step))
    if len(curvatures) < size and excess_risk < (1 - FLAT_NOISE) * step / 4 * np.trace(covariance):
        raise ValueError("the risk is flat at its minimiser in a direction that has noise; add to l2")
    return SteadyState(msd, excess_risk, None, "first_order")
