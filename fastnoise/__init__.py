"""Mini-batch samplers, per-sample gradients, and the exact moments of stochastic-gradient noise."""

import importlib
from typing import TYPE_CHECKING

from ._core.random.batches import Batches
from ._core.random.one_off import choice, permutation
from ._core.runtime.config import show_config, threads
from ._core.runtime.resources import TooLargeError
from ._core.version import __version__
from ._moved import keep_former_modules
from .analysis.exact import noise
from .gradients.lazy import Gradients
from .gradients.statistics import Moments, moments
from .losses.base import Loss
from .losses.builtin import Huber, Quantile, Tweedie
from .risks.base import Risk
from .risks.linear import LinearRisk
from .sampling.importance import Importance
from .sampling.law import Law
from .sampling.noise_law import Noise
from .sampling.poisson import Poisson
from .sampling.reshuffling import LazyPermutation, Reshuffling
from .sampling.sampler import Sampler
from .sampling.stratified import Stratified
from .sampling.with_replacement import WithReplacement
from .sampling.without_replacement import WithoutReplacement

keep_former_modules()

# These load on first use, which keeps `import fastnoise` quick.
_LAZY = {
    "Interpolation": "theory.interpolation",
    "SweepWarning": "sweeps.tasks",
    "moments_along": "analysis.paths",
    "ConvergenceError": "solvers.minimization",
    "Runs": "training.runs",
    "sgd": "training.descent",
    "PlainStep": "training.rules",
    "UpdateRule": "training.rules",
    "NoiseScaleEstimate": "analysis.estimators",
    "NoiseScaleEstimator": "analysis.estimators",
    "estimate_noise_scale": "analysis.estimators",
    "noise_sweep": "sweeps.noise_sweeps",
    "Check": "analysis.report",
    "Report": "analysis.report",
    "Decaying": "training.schedules",
    "EpochDoubling": "training.schedules",
    "Simulation": "analysis.simulation",
    "simulate": "analysis.simulation",
    "sweep": "sweeps.grids",
    "Table": "analysis.table",
    "control_variate": "analysis.control_variates",
    "neyman_allocation": "analysis.variance_reduction",
    "optimal_poisson": "analysis.variance_reduction",
    "optimal_weights": "analysis.variance_reduction",
    "verify": "analysis.verification",
    "get_include": "integrations.compiled",
    "from_sklearn": "integrations.sklearn",
    "AdditiveNoise": "risks.additive",
    "Constants": "risks.constants",
    "GaussianClassification": "risks.gaussian",
    "GaussianRegression": "risks.gaussian",
    "Streaming": "sampling.streaming",
    "recommend": "theory.advice",
    "Bound": "theory.bounds",
    "bound": "theory.bounds",
    "verify_bounds": "theory.bounds",
    "verify_all": "theory.catalogue",
    "interpolation_step": "theory.interpolation",
    "SteadyState": "theory.steady",
    "steady_state": "theory.steady",
}

if TYPE_CHECKING:
    from .analysis.control_variates import control_variate
    from .analysis.estimators import NoiseScaleEstimate, NoiseScaleEstimator, estimate_noise_scale
    from .analysis.paths import moments_along
    from .analysis.report import Check, Report
    from .analysis.simulation import Simulation, simulate
    from .analysis.table import Table
    from .analysis.variance_reduction import neyman_allocation, optimal_poisson, optimal_weights
    from .analysis.verification import verify
    from .integrations.compiled import get_include
    from .integrations.sklearn import from_sklearn
    from .risks.additive import AdditiveNoise
    from .risks.constants import Constants
    from .risks.gaussian import GaussianClassification, GaussianRegression
    from .sampling.streaming import Streaming
    from .solvers.minimization import ConvergenceError
    from .sweeps.grids import sweep
    from .sweeps.noise_sweeps import noise_sweep
    from .sweeps.tasks import SweepWarning
    from .theory.advice import recommend
    from .theory.bounds import Bound, bound, verify_bounds
    from .theory.catalogue import verify_all
    from .theory.interpolation import Interpolation, interpolation_step
    from .theory.steady import SteadyState, steady_state
    from .training.descent import sgd
    from .training.rules import PlainStep, UpdateRule
    from .training.runs import Runs
    from .training.schedules import Decaying, EpochDoubling
else:

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'fastnoise' has no attribute {name!r}")
        globals()[name] = value = getattr(importlib.import_module(f".{_LAZY[name]}", __name__), name)
        return value

    def __dir__():
        return sorted({*globals(), *_LAZY})


__all__ = [
    "AdditiveNoise",
    "Batches",
    "Bound",
    "Check",
    "Constants",
    "ConvergenceError",
    "Decaying",
    "EpochDoubling",
    "GaussianClassification",
    "GaussianRegression",
    "Gradients",
    "Huber",
    "Importance",
    "Interpolation",
    "Law",
    "LazyPermutation",
    "LinearRisk",
    "Loss",
    "Moments",
    "Noise",
    "NoiseScaleEstimate",
    "NoiseScaleEstimator",
    "PlainStep",
    "Poisson",
    "Quantile",
    "Report",
    "Reshuffling",
    "Risk",
    "Runs",
    "Sampler",
    "Simulation",
    "SteadyState",
    "Stratified",
    "Streaming",
    "SweepWarning",
    "Table",
    "TooLargeError",
    "Tweedie",
    "UpdateRule",
    "WithReplacement",
    "WithoutReplacement",
    "__version__",
    "bound",
    "choice",
    "control_variate",
    "estimate_noise_scale",
    "from_sklearn",
    "get_include",
    "interpolation_step",
    "moments",
    "moments_along",
    "neyman_allocation",
    "noise",
    "noise_sweep",
    "optimal_poisson",
    "optimal_weights",
    "permutation",
    "recommend",
    "sgd",
    "show_config",
    "simulate",
    "steady_state",
    "sweep",
    "threads",
    "verify",
    "verify_all",
    "verify_bounds",
]
