"""SGD through the methods of a risk, a sampler and a rule, whoever wrote them."""

from typing import Any

import numpy as np

from .._core.random.schemes import Independent, Subsets
from .._core.runtime.aliases import Floats
from .._core.runtime.resources import NonFiniteError, require_memory
from .._core.simd.small_sums import is_finite, squared_norm
from ..risks.base import Risk
from ..sampling.sampler import Sampler, read_only
from .divergence import OverflowWatch
from .rules import UpdateRule

# A user's risk may not tell overflow from bad data, so its runs count as overflowed while ‖w‖³ is still finite.
LONGEST_W = 1e100


class GeneralDescent:
    """What `CompiledDescent` does. The runs take turns, and one that overflows stops, with infinite weights."""

    step_nanoseconds = 1e4

    def __init__(
        self, risk: Risk, sampler: Sampler, rule: UpdateRule[Any], keys: list[int], w0: Floats, average: bool
    ) -> None:
        require_memory(2.0 * sampler.batch_size, "one batch")
        self.risk, self.sampler, self.rule, self.keys, self.average = risk, sampler.__copy__(), rule, keys, average
        self.is_users_risk = risk.noiseless.compiled_model is None
        # Equal corrections make the estimate a mean, which is quicker without them.
        self.is_mean = sampler.is_compiled and isinstance(sampler.scheme, (Independent, Subsets))
        self.watch = OverflowWatch()
        self.w = np.tile(w0.ravel(), (len(keys), 1))
        self.iterate_sums = np.zeros(self.w.shape)
        self.states = [rule.init(w0.reshape(risk.w_shape).copy()) for _ in keys]

    def advance(self, first: int, sizes: Floats, record_every: int) -> Floats:
        path = np.empty((len(self.keys), len(sizes) // record_every, self.w.shape[1]))
        for run, key in enumerate(self.keys):
            sampler, w = self.sampler.replica(key, first), read_only(self.w[run].reshape(self.risk.w_shape).copy())
            is_alive = is_finite(w)
            with self.watch.watching():
                for done, size in enumerate(sizes.tolist(), 1):
                    if self.average:
                        self.iterate_sums[run] += w.ravel()
                    try:
                        w = self._step(run, sampler, w, size) if is_alive else w
                    except NonFiniteError:
                        w, is_alive = np.full(w.shape, np.inf), False
                    if done % record_every == 0:
                        path[run, done // record_every - 1] = w.ravel()
            self.w[run] = w.ravel()
        return path

    def _step(self, run: int, sampler: Sampler, w: Floats, size: float) -> Floats:
        self.watch.has_overflowed = False
        rows = sampler.draw()
        gradient = self.risk.gradient(w, rows, correction=None if self.is_mean else sampler.correction(rows))
        if self.is_users_risk:
            gradient = self.watch.checked(gradient, "the risk's gradient", w.shape).copy()  # the rule may keep it
        result = self.rule.update(gradient, self.states[run], w, size)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(f"the method's update must return the pair (change, state), not {result!r:.60}")
        w, self.states[run] = w + self.watch.checked(result[0], "the method's change", w.shape), result[1]
        if not (squared_norm(w) < LONGEST_W**2 if self.is_users_risk else is_finite(w)):
            raise NonFiniteError("the weights overflow")
        return read_only(w)
