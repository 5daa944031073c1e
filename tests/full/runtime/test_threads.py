"""Which threads run a call, and what it leaves behind on the caller's."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers.harness import CPU, Lambda, dynamic
from torch import nn

import anychip
from anychip.targets.cpu import inlining


class Timed:
    """A session whose calls take the time that their argument gives for it."""

    now = 0.0

    def __init__(self, name):
        self.name = name

    def call(self, seconds):
        Timed.now += seconds[self.name]
        return self.name


@pytest.mark.parametrize(
    ("pooled", "alone", "expected"),
    [(90e-6, 20e-6, "PPPAAAAA"), (300e-6, 400e-6, "PPPAAAPP"), (1e-3, 1e-6, "PPPPPPPP")],
)
def test_each_shape_goes_where_it_is_quickest(monkeypatch, pooled, alone, expected):
    monkeypatch.setattr(inlining, "perf_counter", lambda: Timed.now)
    chooser = inlining.Chooser(Timed("P"), lambda: Timed("A"))
    assert "".join(chooser.call("small", {"P": pooled, "A": alone}) for _ in expected) == expected
    assert chooser.call("other", {"P": pooled}) == "P"


def test_a_thread_with_a_small_stack_keeps_to_the_workers():
    chooser, seconds = inlining.Chooser(Timed("P"), lambda: Timed("A")), {"P": 0, "A": 0}
    usual = threading.stack_size(256 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert {pool.submit(chooser.call, "small", seconds).result() for _ in range(8)} == {"P"}
    finally:
        threading.stack_size(usual)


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
