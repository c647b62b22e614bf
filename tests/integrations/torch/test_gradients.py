"""PyTorch's autograd as an independent route, and its tensors as input."""

import re

import numpy as np
import pytest

import fastnoise as fn

from ...support.paths import ROOT
from ...support.reference import assert_close, problem

torch = pytest.importorskip("torch")
functional = torch.nn.functional

LOSSES = {
    "huber": lambda m, y: 2 * functional.huber_loss(m, y),
    "poisson": functional.poisson_nll_loss,
    "logistic": functional.binary_cross_entropy_with_logits,
    "softmax": lambda m, y: functional.cross_entropy(m, y.long()),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_per_sample_gradients_match_autograd(loss):
    X, y, w = problem(loss, 40, 5)
    point = torch.tensor(w, requires_grad=True)
    rows = zip(torch.tensor(X), torch.tensor(y, dtype=torch.float64), strict=True)
    q = torch.stack([torch.autograd.grad(LOSSES[loss](point @ x, target), point)[0].ravel() for x, target in rows])
    g = fn.LinearRisk(torch.tensor(X), torch.tensor(y), loss).gradients(point)
    assert_close(g.toarray(), q.numpy())
    assert_close(fn.moments(q.requires_grad_().split(7)).variance, fn.moments(g).variance)


def test_the_documented_network_is_measured_correctly():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/gradients.md").read_text(), re.S)
    names = {}
    exec(blocks[0] + next(block for block in blocks if "torch.func" in block), names)
    network, exact, estimate = names["network"], names["exact"], names["estimate"]
    functional.cross_entropy(network(names["inputs"]), names["targets"]).backward()
    assert_close(exact.mean, torch.cat([p.grad.ravel() for p in network.parameters()]).numpy(), 1e-5)
    assert_close(exact.variance, torch.cat(list(names["chunks"](np.arange(5000)))).double().numpy().var(0).sum())
    assert estimate.low < exact.noise_scale < estimate.high


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_tensor_stays_sparse(layout):
    risk = fn.LinearRisk(torch.tensor([[0.0, 2], [3, 0]]).to_sparse(layout=layout), [0, 0], "quadratic")
    assert risk.X.nnz == 2 and risk.value([1, 10]) == (400 + 9) / 2
