"""The exact noise of a sampler's next batch."""

from .._core.runtime.aliases import ArrayLike
from .._core.runtime.arguments import as_flag
from ..gradients.lazy import Gradients, as_gradients
from ..gradients.statistics import Moments
from ..gradients.weighted_rows import require_covariance
from ..inputs.axes import RowLabels, same_rows
from ..sampling.noise_law import Noise
from ..sampling.sampler import Sampler
from ..sampling.streaming import STREAM_ROWS, Streaming


def require_sampler(sampler: Sampler, n: int, labels: RowLabels = None) -> None:
    """Refuse anything but a sampler of `n` rows, in the order of these `labels`."""
    if not isinstance(sampler, Sampler):
        raise TypeError(f"sampler must be a fastnoise Sampler, not {type(sampler).__name__}")
    if sampler.n != n:
        raise ValueError(f"sampler draws from {sampler.n} rows, but there are {n}")
    if sampler.row_labels is not None:
        same_rows(X=labels, sampler=sampler.row_labels)
    # Other schemes may walk every row, and a stream has no end.
    if n == STREAM_ROWS and sampler.name != Streaming.name:
        raise ValueError(f"a stream's sampler is Streaming(batch_size), not {type(sampler).__name__}")


def checked_gradients(g: Gradients | ArrayLike, sampler: Sampler, covariance: bool = False) -> Gradients:
    gradients = as_gradients(g)
    require_sampler(sampler, gradients.shape[0], gradients.axes.rows)
    if covariance:
        require_covariance(gradients.shape[1])
    return gradients


def noise(
    g: Gradients | Moments | ArrayLike, sampler: Sampler, *, covariance: bool = False, fourth: bool = False
) -> Noise:
    """The exact moments of the noise in the sampler's next batch. Nothing is drawn, and the sampler stays put.

    `Moments` serve in place of the gradients for uniform batches, which saves reading X again. For
    `Reshuffling`, the result is conditional on the batches before this one.
    """
    covariance, fourth = as_flag(covariance, "covariance"), as_flag(fourth, "fourth")
    if isinstance(g, Moments):
        require_sampler(sampler, g.n)
        return sampler.law().noise_from_moments(g, covariance, fourth)
    gradients = checked_gradients(g, sampler, covariance)
    return sampler.law().noise(gradients, covariance, fourth)
