"""The recurrence in 16 bits, and in narrower vectors."""

import torch
from helpers.harness import CPU

from ...kernels.test_recurrence import assert_every_form


def test_vector():
    assert_every_form("cpu:x86-64-v3" if "x86" in CPU else CPU, torch.float16)
