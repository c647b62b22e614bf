"""Results that need only a few numbers. d is the distance to the minimiser, and G the full gradient."""

import math

from ..risks.constants import Constants
from ..sampling.bound_law import CENTRED_FOURTH, batch_fourth_factor


def root_variance_bound(constants: Constants, distance: float, variance_at_minimum: float) -> float:
    """The most that the root of the gradients' variance can be at this distance from the minimiser."""
    return constants.delta_ms * distance + constants.delta2_ms + math.sqrt(variance_at_minimum)


def control_variate_bound(constants: Constants, distance: float, factor: float) -> float:
    """The most that SVRG's E‖noise‖² can be at this distance from its anchor, for a sampler's `variance_factor`."""
    return factor * (constants.delta_ms * distance + constants.delta2_ms) ** 2


def batch_fourth_bound(fourth: float, batch_size: int) -> float:
    """The most that a batch mean's E‖noise‖⁴ can be, if that of one draw is at most `fourth`."""
    return batch_fourth_factor(batch_size) * fourth


def fourth_moment_bound(
    delta: float, at_minimum: float, *, delta2: float = 0.0, gain: float = CENTRED_FOURTH
) -> tuple[float, float]:
    """(a, b) with E‖noise‖⁴ <= a d⁴ + b, given that moment `at_minimum`.

    `gain` is the most that the moment can be for gradients no longer than 1. The default is for one uniform row.
    """
    factor = gain * (64 if delta2 else 8)
    return factor * delta**4, factor * delta2**4 + 8 * at_minimum


def second_from_fourth(a: float, b: float) -> tuple[float, float]:
    """The (beta2, sigma2) that E‖noise‖⁴ <= a d⁴ + b implies."""
    return math.sqrt(a), math.sqrt(b)


def risk_sandwich(constants: Constants, distance: float, gradient_norm: float) -> tuple[float, float]:
    """The least and the most that a smooth risk can exceed its minimum by."""
    nu, delta = constants.nu, constants.delta_risk
    low = max(gradient_norm**2 / (2 * delta), nu * distance**2 / 2)
    return low, min(delta * distance**2 / 2, gradient_norm**2 / (2 * nu) if nu > 0 else math.inf)


def polyak_constant(constants: Constants, beta2: float, sigma2: float) -> float:
    """The a with E‖noise‖² <= a (1 + ‖G‖²), if the risk is strongly convex; else infinite."""
    return max(sigma2, beta2 / constants.nu**2) if constants.nu > 0 else math.inf


def bound_from_polyak(constants: Constants, a: float) -> tuple[float, float]:
    """The (beta2, sigma2) that E‖noise‖² <= a (1 + ‖G‖²) implies, for a smooth risk."""
    return a * constants.delta_risk**2, a


def least_gradient_norm(constants: Constants, distance: float) -> float:
    """The least that ‖G‖ can be at this distance from the minimiser."""
    return constants.nu * distance


def msd_recursion(constants: Constants, beta2: float, sigma2: float, step: float) -> tuple[float, float]:
    """(rate, drive) such that one step with unbiased noise has E d_next² <= rate d² + drive."""
    growth = (2 if constants.delta2_ms else 1) * constants.delta_risk**2 + beta2
    return 1 - 2 * step * constants.nu + step**2 * growth, step**2 * (sigma2 + 2 * constants.delta2_ms**2)


def msd_bound(constants: Constants, beta2: float, sigma2: float, step: float, steps: int, distance2: float) -> float:
    """The most that E d² can be after `steps` steps from d² = `distance2`; infinite if the step is too long."""
    rate, drive = msd_recursion(constants, beta2, sigma2, step)
    return rate**steps * distance2 + drive / (1 - rate) if rate < 1 else math.inf


def interpolation_decrease(
    smoothness: float, factor: float, step: float, mean_square: float, gradient_square: float
) -> float:
    """The least that one step lowers the expected risk, given the mean of the rows' ‖gradient‖², and ‖G‖²."""
    estimate_square = factor * mean_square + (1 - factor) * gradient_square
    return step * gradient_square - step**2 * smoothness / 2 * estimate_square


def interpolation_rate(smoothness: float, pl_constant: float, factor: float, step: float) -> float:
    """The factor by which a step of at most 2 / smoothness shrinks the expected risk of an interpolating model."""
    return 1 - 2 * pl_constant * step + smoothness * (factor * smoothness + (1 - factor) * pl_constant) * step**2


def best_interpolation_step(smoothness: float, pl_constant: float, factor: float) -> float:
    """The step with the least `interpolation_rate`, which is then 1 - pl_constant * step."""
    return pl_constant / (smoothness * (factor * smoothness + (1 - factor) * pl_constant))
