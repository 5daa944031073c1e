"""A child that inherits a loaded model uses it or is told why not, and either way it exits.

The parent exits with its models still open.
"""

import subprocess
import sys

import pytest
import torch
from helpers.harness import CPU, Lambda
from torch import nn

import anychip

pytestmark = pytest.mark.usefixtures("vulkan")

SCRIPT = """
import os, signal, sys
import numpy as np
import anychip

path, x = sys.argv[1], np.ones((300, 70), np.float32)
models = [anychip.load(path, "cpu", threads=threads) for threads in (1, 2)]
gpu, closed = anychip.load(path, "vulkan"), anychip.load(path, "cpu", threads=2)
first = [model(x)[0] for model in (*models, gpu)]

def count(model):
    result, calls = model(x)
    assert np.allclose(result, first[0], atol=1e-5)
    return int(calls[0])

with models[1]._executor.lock:  # as if another thread were in a call
    if not (child := os.fork()):
        signal.alarm(120)
        print("child", [count(model) for model in models * 2], count(anychip.load(path, "cpu", threads=2)))
        try:
            gpu(x)
        except anychip.DeviceError as error:
            print(error)
        gpu.close(), closed.close(), models[0].close()
        sys.exit(7)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
print("parent", [count(model) for model in (*models, gpu, closed)], status)
"""


def test_models_after_a_fork(tmp_path):
    def accumulate(x, linear, memory):
        memory.running_mean += 1
        return linear(x), memory.running_mean * 1

    module = Lambda(accumulate, linear=nn.Linear(70, 70), memory=nn.BatchNorm1d(1))
    anychip.compile(module, (torch.randn(300, 70),), targets=(CPU, "vulkan")).save(path := tmp_path / "m.anychip")
    done = subprocess.run([sys.executable, "-c", SCRIPT, path], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    child, refusal, parent = done.stdout.splitlines()
    assert (child, parent) == ("child [2, 2, 3, 3] 1", "parent [2, 2, 2, 1] 7")
    assert "loaded on vulkan:0 before the process forked" in refusal
