"""Users' update rules against PyTorch's optimisers, on the same batches."""

import numpy as np
import pytest

import fastnoise as fn

from ...support.reference import assert_close, problem

torch = pytest.importorskip("torch")


class Momentum(fn.UpdateRule):
    def __init__(self, momentum, nesterov):
        self.momentum, self.nesterov = momentum, nesterov

    def init(self, w):
        return np.zeros_like(w)

    def update(self, gradient, state, w, step):
        velocity = self.momentum * state + gradient
        return -step * (gradient + self.momentum * velocity if self.nesterov else velocity), velocity


@pytest.mark.parametrize(("momentum", "nesterov"), [(0, False), (0.9, False), (0.9, True)])
def test_momentum_takes_the_steps_of_torch_optim_sgd(momentum, nesterov):
    X, y, w0 = problem("softmax", 200, 7)
    sampler, schedule = fn.Reshuffling(200, 16, rng=0), fn.Decaying(0.1, 20)
    method = Momentum(momentum, nesterov) if momentum else fn.PlainStep()
    found = fn.sgd(fn.LinearRisk(X, y, "softmax", l2=0.01), w0, sampler, schedule, steps=40, method=method)

    w = torch.tensor(w0, requires_grad=True)
    optimizer = torch.optim.SGD([w], 0.1, momentum=momentum, nesterov=nesterov, weight_decay=0.02)
    for size in schedule(np.arange(40)):
        rows, optimizer.param_groups[0]["lr"] = sampler.draw(), float(size)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(torch.tensor(X[rows]) @ w.T, torch.tensor(y[rows])).backward()
        optimizer.step()
    assert_close(found.w[0], w.detach().numpy())
