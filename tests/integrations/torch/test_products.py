"""Products of lazy gradients with tensors."""

import warnings

import numpy as np
import pytest

import fastnoise as fn

from ...support.reference import assert_close

torch = pytest.importorskip("torch")


def test_vectors_multiply_without_a_warning():
    g = fn.Gradients.from_derivatives(np.eye(3, 2), [2, -3, 5])
    # PyTorch gives most warnings only once in a process.
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings(action="error"):
            assert_close(g @ torch.ones(2, dtype=torch.bfloat16, requires_grad=True), [2, -3, 0])
            assert_close(torch.ones(3) @ g, [2, -3])
    finally:
        torch.set_warn_always(False)
