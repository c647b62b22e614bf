"""The noise, measured on real batches."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._core.runtime.aliases import ArrayLike, Floats
from .._core.runtime.arguments import as_integer
from .._core.runtime.resources import require_memory
from .._core.simd.small_sums import is_finite, power_sums
from ..gradients.lazy import Gradients
from ..gradients.statistics import Moments, moments
from ..results import Result
from ..sampling.sampler import Sampler
from .batch_noise import BatchNoise, checked_repeats, largest_term
from .exact import checked_gradients

# A second moment this many of its own standard errors below the exact one has missed rare rows.
SHORTFALL = 3
# A row that is expected in this many of the batches has not been missed.
AMPLE_DRAWS = 10


@dataclass(frozen=True, eq=False, repr=False)
class Simulation(Result):
    """The fields of `Noise`, measured on `batches` batches, each with its standard error, entry by entry.

    The errors are those of the sample, and infinite for one batch. Where the batches missed rare rows that matter,
    the errors are widened by what those rows would add.
    """

    batches: int
    mean: Floats
    mean_error: Floats
    second_moment: float
    second_moment_error: float
    covariance: Floats | None = None
    covariance_error: Floats | None = None
    fourth_moment: float | None = None
    fourth_moment_error: float | None = None


class _Average:
    """The mean of numbers or arrays, and its standard error, from their sums and their sums of squares."""

    def __init__(self) -> None:
        self.total: Any = 0.0
        self.squares: Any = 0.0

    def add(self, total: Any, squares: Any) -> None:
        self.total += total
        self.squares += squares

    def result(self, count: int) -> tuple[Any, Any]:
        if not is_finite(self.squares):
            raise ValueError("the measured noise overflows float64; rescale the gradients")
        mean = self.total / count
        if count == 1:
            return mean, mean * 0 + np.inf
        # Rounding can leave the variance of equal values just below zero.
        return mean, (abs(self.squares / count - mean * mean) / (count - 1)) ** 0.5


def _rescaled(estimate: tuple[Any, Any], unit: float) -> tuple[float, float]:
    if not is_finite(unit):
        raise ValueError("the measured noise overflows float64; rescale the gradients")
    value, error = map(float, estimate)
    return value * unit, error * unit if is_finite(error) else error


@np.errstate(over="ignore", invalid="ignore")
def run_batches(
    g: Gradients, known: Moments, sampler: Sampler, batches: int, covariance: bool = False, fourth: bool = False
) -> Simulation:
    vectors, second, fourths, products = _Average(), _Average(), _Average(), _Average()
    centre, unit = None, 0.0
    for total, entry_squares, squares, cloud in BatchNoise(g, known, sampler).drawn(batches, covariance):
        vectors.add(total, entry_squares)
        # The errors take up to eighth powers, which would leave the range of float64.
        unit, of_squares, of_fourths, of_eighths = power_sums(squares, unit)
        second.add(of_squares, of_fourths)
        fourths.add(of_fourths, of_eighths)
        if covariance and cloud is not None:
            # The first block's mean keeps a bias from cancelling.
            centre = total / cloud.n_rows if centre is None else centre
            for _, piece in cloud.pieces(4096):
                block = piece.matrix() - centre
                entries = block * block
                products.add(block.T @ block, entries.T @ entries)
    mean, mean_error = vectors.result(batches)
    fields: dict[str, Any] = {}
    if centre is not None:
        matrix, error = products.result(batches)
        fields |= {"covariance": matrix - np.outer(mean - centre, mean - centre), "covariance_error": error}
    if fourth:
        fields["fourth_moment"], fields["fourth_moment_error"] = _rescaled(fourths.result(batches), unit * unit)
    value, error = _rescaled(second.result(batches), unit)
    fields |= {"second_moment": value, "second_moment_error": error}
    return Simulation._built(batches=batches, mean=mean, mean_error=mean_error, **fields)


def _exact_if_in_doubt(g: Gradients, known: Moments, sampler: Sampler, batches: int) -> float:
    """The exact second moment, which may cost another pass; or 0 if the batches cannot have missed a row."""
    if batches >= AMPLE_DRAWS * known.n * np.max(sampler.law().largest_corrections()):
        return 0.0
    try:
        return sampler.law().noise_from_moments(known, False, False).second_moment
    except TypeError:
        return sampler.law().noise(g, False, False).second_moment


def with_rare_rows(found: Simulation, exact: float, g: Gradients, known: Moments, sampler: Sampler) -> Simulation:
    """A sample's errors know nothing of the rows that it missed, but the exact noise shows how much those hold."""
    if found.second_moment + SHORTFALL * found.second_moment_error >= exact:
        return found
    # The missing share comes in terms of at most `jump`, which are drawn rarely and independently.
    jump, of_mean = largest_term(g, known, sampler), math.sqrt((exact - found.second_moment) / found.batches)
    of_second = math.sqrt(jump) * of_mean
    added = {"mean_error": of_mean, "second_moment_error": of_second, "covariance_error": of_second}
    added["fourth_moment_error"] = jump * of_second
    errors: dict[str, Any] = {name: getattr(found, name) for name in added}
    return replace(found, **{name: error + added[name] for name, error in errors.items() if error is not None})


def simulate(
    g: Gradients | ArrayLike, sampler: Sampler, *, batches: int, covariance: bool = False, fourth: bool = False
) -> Simulation:
    """Measure the noise on the sampler's next `batches` batches. The sampler stays put.

    For `Reshuffling`, every batch is drawn afresh from the rows that the epoch has not used yet, as `noise`
    assumes.
    """
    gradients = checked_gradients(g, sampler)
    batches = as_integer(batches, "batches", 1)
    checked_repeats(sampler, batches)
    if covariance:
        size = gradients.shape[1]
        require_memory(8.0 * size * size, f"a measured {size} x {size} covariance and its errors")
    known = moments(gradients)
    found = run_batches(gradients, known, sampler, batches, covariance, fourth)
    return with_rare_rows(found, _exact_if_in_doubt(gradients, known, sampler, batches), gradients, known, sampler)
