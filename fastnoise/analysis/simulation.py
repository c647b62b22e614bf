"""The noise, measured on real batches."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._core.aliases import ArrayLike, Floats
from .._core.arguments import as_integer
from .._core.resources import require_memory
from .._core.results import Result
from .._core.small_sums import is_finite, power_sums
from ..gradients.lazy import Gradients
from ..gradients.statistics import Moments, moments
from ..sampling.sampler import Sampler
from .batch_noise import BatchNoise, checked_repeats
from .exact import checked_gradients


@dataclass(frozen=True, eq=False, repr=False)
class Simulation(Result):
    """The fields of `Noise`, measured on `batches` batches, each with its standard error, entry by entry.

    The errors are those of the sample. They are too low if rows too rare to be drawn dominate the noise, and
    infinite for one batch.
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
            centre = total / cloud.height if centre is None else centre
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


def simulate(
    g: Gradients | ArrayLike, sampler: Sampler, *, batches: int, covariance: bool = False, fourth: bool = False
) -> Simulation:
    """Measure the noise on the sampler's next `batches` batches. The sampler stays put.

    For `Reshuffling`, every batch is drawn afresh from the rows that the epoch has not used yet, as `noise`
    assumes. A batch's noise is a difference of two means, so it is rounded at the size of the gradients.
    """
    gradients = checked_gradients(g, sampler)
    batches = as_integer(batches, "batches", 1)
    checked_repeats(sampler, batches)
    if covariance:
        size = gradients.shape[1]
        require_memory(8.0 * size * size, f"a measured {size} x {size} covariance and its errors")
    return run_batches(gradients, moments(gradients), sampler, batches, covariance, fourth)
