"""Which threads run a call, and what it leaves behind on the caller's."""

import os
import subprocess
import sys

import numpy as np
import torch
from helpers.harness import CPU, Lambda, dynamic
from torch import nn

import anychip
from anychip.targets.cpu import inlining


def test_results_and_state_do_not_depend_on_the_thread(monkeypatch):
    def accumulate(x, linear, memory):
        memory.running_mean += 1
        return linear(x).softmax(-1) + x * 1e-30 * 1e-10, memory.running_mean * 1

    monkeypatch.setattr(inlining, "_SHORT", np.inf)
    module = Lambda(accumulate, linear=nn.Linear(70, 70), memory=nn.BatchNorm1d(1))
    artifact, x = anychip.compile(module, (torch.randn(9, 70),), None, dynamic((0,)), CPU), np.random.randn(300, 70)
    model = anychip.load(artifact, threads=2)
    results, counts = zip(*(model(x) for _ in range(8)), strict=True)
    assert all(np.array_equal(result, results[0]) for result in results)
    assert np.concatenate(counts).tolist() == list(range(1, 9))
    if hasattr(os, "sched_getscheduler"):
        assert os.sched_getscheduler(0) == os.SCHED_OTHER


BUSY_DAEMONS = """
import atexit, sys, threading
atexit.register(lambda: print(called.clear() or called.wait(60)))
import anychip
model, called = anychip.load(sys.argv[1]), threading.Event()
def work():
    while True:
        model([[1.0] * 512] * 64), called.set()
for _ in range(3):
    threading.Thread(target=work, daemon=True).start()
called.wait()
"""


def test_the_process_ends_well_while_daemons_are_calling(tmp_path):
    anychip.compile(nn.Linear(512, 2048), torch.ones(64, 512), targets=CPU).save(path := tmp_path / "m.anychip")
    done = subprocess.run([sys.executable, "-c", BUSY_DAEMONS, path], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n", "")
