"""The noise, measured on real batches."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._core.aliases import ArrayLike, Floats
from .._core.arguments import as_integer
from .._core.resources import require_memory
from .._core.results import Result
from .._core.small_sums import is_finite, power_sums
from ..gradients.cloud import Cloud
from ..gradients.lazy import Gradients
from ..gradients.statistics import Moments, moments
from ..sampling.sampler import Sampler
from .batch_noise import BatchNoise, checked_repeats, largest_term
from .exact import checked_gradients

# A second moment this many of its own standard errors below the exact one has missed rare rows.
SHORTFALL = 3
# Corrections this many times the usual one belong to rows that are rarely drawn.
LOPSIDED = 100
# Weights and strata seldom cut the noise of uniform batches to less than this share.
USUAL_GAIN = 1 / 3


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


def _is_doubtful(found: Simulation, most: float, g: Gradients, known: Moments, sampler: Sampler) -> bool:
    """Whether the second moment may well be above `most`. The exact one would cost another pass over all rows."""
    if most < known.variance * getattr(sampler, "variance_factor", USUAL_GAIN / sampler.batch_size):
        return True
    corrections = 0.0 if sampler._balanced else sampler._largest_corrections()
    if isinstance(corrections, float) or not len(rare := np.flatnonzero(corrections > LOPSIDED / sampler.batch_size)):
        return False
    _, share = Cloud(g, rare, corrections[rare] / known.n, share=1.0, offset=g._penalty).sums()
    return share > found.second_moment_error


def _with_rare_rows(found: Simulation, g: Gradients, known: Moments, sampler: Sampler) -> Simulation:
    """A sample's errors know nothing of the rows that it missed, but the exact noise shows how much those hold."""
    most = found.second_moment + SHORTFALL * found.second_moment_error
    if not _is_doubtful(found, most, g, known, sampler):
        return found
    exact = sampler._noise(g, False, False).second_moment
    if most >= exact:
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
    return _with_rare_rows(found, gradients, known, sampler)
