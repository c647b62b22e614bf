"""PyTorch brings an OpenMP runtime of its own."""

import importlib.util

import pytest

from ...support.processes import IN_CHILD, run_python

# The scripts import it; this process need not.
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

TORCH_WORK = """
def torch_work():
    import torch
    torch.set_num_threads(2)
    assert torch.ones(2**22).add(1).sum() == 2**23
"""


def test_torch_first_and_in_a_child_that_is_the_first_to_import_fastnoise():
    steps = "torch_work(); print(in_child(threaded_work)); threaded_work(); torch_work()"
    assert run_python(IN_CHILD, TORCH_WORK, steps) == "0"


def test_torch_second():
    steps = "threaded_work(); torch_work(); threaded_work(); print(in_child(threaded_work))"
    assert run_python(IN_CHILD, TORCH_WORK, steps) == "0"


@pytest.mark.parametrize("first", ["import torch", "import fastnoise"])
def test_torch_works_in_a_child_after_fastnoise_used_threads(first):
    steps = "threaded_work(); print(in_child(torch_work)); torch_work(); threaded_work()"
    assert run_python(IN_CHILD, TORCH_WORK, first, steps) == "0"
