"""A sampler of each scheme, with the parameters that the commands choose for it."""

from functools import cached_property

import numpy as np

import fastnoise as fn

from .._core.types import Array, Floats

SCHEMES = ("with-replacement", "without-replacement", "reshuffling", "poisson", "importance", "stratified")
UNIFORM_SHARE = 0.1


class Samplers:
    def __init__(self, risk: fn.LinearRisk, w: Floats, seed: int) -> None:
        self.risk, self.w, self.seed = risk, w, seed

    @cached_property
    def weights(self) -> Floats:
        return fn.optimal_weights(self.risk.gradients(self.w), mix=UNIFORM_SHARE)

    @cached_property
    def strata(self) -> Array:
        y = np.asarray(self.risk.y)
        return y if self.risk.classes is not None else np.searchsorted(np.quantile(y, [0.25, 0.5, 0.75]), y)

    def of(self, scheme: str, size: int) -> fn.Sampler:
        n, rng = self.risk.n, np.random.default_rng([self.seed, SCHEMES.index(scheme), size])
        if scheme == "importance":
            return fn.Importance(self.weights, size, rng=rng)
        if scheme == "stratified":
            return fn.Stratified(self.strata, size, rng=rng)
        kinds = (fn.WithReplacement, fn.WithoutReplacement, fn.Reshuffling, fn.Poisson)
        return kinds[SCHEMES.index(scheme)](n, size, rng=rng)

    def fits(self, scheme: str, size: int) -> bool:
        if scheme == "stratified" and size < len(np.unique(self.strata)):
            return False
        return size <= self.risk.n or scheme in ("with-replacement", "importance")
