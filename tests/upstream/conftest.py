"""Long sweeps against eager PyTorch and the cases that PyTorch and ONNX publish. They run on demand."""

import pytest
import torch
from helpers import isolation, on_demand
from helpers.harness import CPU

import anychip

isolation.prepare()


def pytest_generate_tests(metafunc):
    on_demand.require_positive(metafunc.config, "--samples", "--programs", "--program-lines")
    on_demand.parametrize_devices(metafunc, "cpu")


@pytest.fixture(scope="session")
def warm_compiler():
    """So that no forked child repeats the compiler's imports."""
    anychip.compile(torch.nn.Linear(2, 2), torch.ones(1, 2), targets=CPU)
