"""The Triton kernels that fusion generates agree with PyTorch, in Triton's interpreter."""

import json
import os
import subprocess
import sys
import traceback
from importlib.metadata import version

import pytest
import torch
from cases import fusion, inlining
from helpers.harness import assert_same
from helpers.launch_interpreter import Launches
from helpers.nest_interpreter import Plan
from helpers.triton_interpreter import hasten, mend_loop_bounds
from torch.utils import _pytree as pytree

CASES = fusion.CASES | inlining.CASES


@torch.no_grad()
def interpret(name):
    case = CASES[name]()
    plan = Launches(case) if name in inlining.CASES else Plan.of(case)
    for inputs in (case.args, *case.other_args):
        if name in inlining.CASES and inputs[0].numel() > 1 << 20:  # that one is to reach a card's largest tiles
            continue
        expected = pytree.tree_leaves(case.module(*inputs))
        found = plan.run(inputs)
        assert_same([x.view(like.shape) for x, like in zip(found, expected, strict=False)], expected)
        assert not any(map(torch.any, found[len(expected) :])), "an index is reported as out of range"


@pytest.fixture(scope="module")
def failures():
    """Triton chooses between interpreting and compiling as it is imported, hence a process of its own."""
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    return json.loads(subprocess.check_output([sys.executable, "-W", "ignore", __file__], env=environment))


@pytest.mark.parametrize("name", CASES)
def test_matches_pytorch(failures, name):
    assert failures[name] is None, failures[name]


if __name__ == "__main__":
    hasten()
    if version("triton").startswith("3.6."):
        mend_loop_bounds()
    found = {}
    for each in CASES:
        try:
            found[each] = interpret(each)
        except Exception:
            found[each] = traceback.format_exc()
    print(json.dumps(found))
