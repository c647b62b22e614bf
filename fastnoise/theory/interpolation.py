"""The best constant step for a model that fits every row exactly."""

import math
from dataclasses import dataclass

import numpy as np

from .._core.runtime.arguments import as_real
from .._core.runtime.resources import TooLargeError
from ..gradients.statistics import moments
from ..results import Result
from ..risks.constants import row_constants
from ..risks.linear import LinearRisk
from ..sampling.sampler import Sampler
from ..solvers.background import product
from ..solvers.curvature import loss_curvatures
from ..solvers.design import Design
from ..solvers.spectra import positive_spectrum, quadratic_spectrum
from .bounds import ROUNDING
from .formulas import best_interpolation_step
from .premises import require_convex, require_smooth, require_unbiased
from .steady import MOST_WEIGHTS

# A minimum below this share of the risk at 0 is rounding, in float32 targets too.
VANISHING = 1e-12


@dataclass(frozen=True, eq=False, repr=False)
class Interpolation(Result):
    """With this `step`, each step multiplies the expected risk by at most `rate`.

    Every row's loss has a gradient with the Lipschitz constant `smoothness`, and everywhere
    ‖gradient‖² >= 2 * pl_constant * risk.
    """

    step: float
    rate: float
    smoothness: float
    pl_constant: float

    def steps_for(self, reduction: float) -> int:
        """The steps after which the expected risk is at most `reduction` times its first value."""
        progress = self.pl_constant * self.step
        shrinkage = -math.log1p(-progress) if progress < 1 else math.inf
        needed = -math.log(as_real(reduction, "reduction", True))
        return max(math.ceil(needed / shrinkage), 1) if needed > 0 else 0


def _least_curvature(risk: LinearRisk, design: Design) -> float:
    """The least eigenvalue of a quadratic risk's Hessian that is not zero, from the smaller Gram matrix."""
    if not risk.loss_function.is_quadratic:
        raise ValueError(f'pl_constant is needed, since the "{design.loss.name}" loss has none that is known')
    if min(risk.n, design.n_coef) > MOST_WEIGHTS:
        raise TooLargeError(f"pl_constant is needed if X has more than {MOST_WEIGHTS} rows and as many columns")
    if risk.n >= design.n_coef or risk.l2:
        found = quadratic_spectrum(risk, risk.hessian_matrix(np.zeros(risk.w_shape)))
    else:
        roots = np.sqrt(loss_curvatures(design, np.zeros(design.n_params), range(risk.n))[0] / risk.n)
        X = design.copy(range(design.n))
        kernel = product(X, X.T) if isinstance(X, np.ndarray) else (X @ X.T).toarray()
        found = positive_spectrum(kernel * roots * roots[:, None])
    if not len(found.values):
        raise ValueError("X is all zero, so no step changes the risk")
    return float(found.values[-1])


def interpolation_step(risk: LinearRisk, sampler: Sampler, *, pl_constant: float | None = None) -> Interpolation:
    """The constant step with the best guaranteed rate, for a smooth risk whose minimum is 0.

    The noise then vanishes at the minimiser, and the risk falls geometrically. `sampler` draws uniformly, with or
    without replacement. `pl_constant` is computed for the quadratic loss, and must be given for others.
    """
    if not isinstance(risk, LinearRisk):
        raise TypeError(f"risk must be a LinearRisk, whose rows have bounded length, not {type(risk).__name__}")
    require_smooth(risk, "interpolation_step")
    require_convex(risk, "interpolation_step")
    require_unbiased(risk, sampler)
    if (factor := sampler.law().variance_factor) is None:
        raise ValueError(f"sampler must be WithReplacement or WithoutReplacement, not {type(sampler).__name__}")
    design = Design(risk)
    smoothness, best = row_constants(design, design.squared_lengths)[0], risk.minimize()
    minimum, negligible = risk.value(best), VANISHING * risk.value(np.zeros(risk.w_shape))
    if abs(minimum) > negligible:
        raise ValueError(f"the model does not interpolate: its least risk is {minimum:.6g}, not 0; use recommend")
    # Losses that can be negative may cancel.
    if moments(risk.gradients(best)).variance > 2 * smoothness * negligible:
        raise ValueError("the model does not interpolate: its rows' gradients do not vanish together; use recommend")
    least = _least_curvature(risk, design) if pl_constant is None else as_real(pl_constant, "pl_constant", True)
    if pl_constant is not None and least > (most := risk.constants().delta_risk) * (1 + ROUNDING):
        raise ValueError(f"pl_constant is {least}, but cannot exceed the largest curvature, {most}")
    step = best_interpolation_step(smoothness, least, factor)
    return Interpolation(step, max(1 - least * step, 0.0), smoothness, least)
