"""The built-in schemes by name, in the order that tables and plots list them."""

from .importance import Importance
from .poisson import Poisson
from .reshuffling import Reshuffling
from .sampler import Sampler
from .stratified import Stratified
from .with_replacement import WithReplacement
from .without_replacement import WithoutReplacement

SAMPLERS: dict[str, type[Sampler]] = {
    kind.name: kind for kind in (WithReplacement, WithoutReplacement, Reshuffling, Poisson, Importance, Stratified)
}
