"""NVIDIA's driver crashes a process that ends with a device open. lavapipe does not, so the threads are counted."""

import subprocess
import sys

import pytest
import torch

import anychip
from anychip.core.records import replace

pytestmark = pytest.mark.usefixtures("vulkan")

COUNTER = """
#include <dirent.h>
#include <stdio.h>
#include <string.h>
__attribute__((destructor)) static void report(void) {
  DIR *threads = opendir("/proc/self/task");
  for (struct dirent *each; (each = readdir(threads));) {
    char path[300], name[32] = "";
    sprintf(path, "/proc/self/task/%s/comm", each->d_name);
    FILE *file = fopen(path, "r");
    if (file && fgets(name, sizeof name, file)) printf("at exit: %s", name);
  }
}
"""
SCRIPT = """
import atexit, ctypes, os, pathlib, sys, threading, time
atexit.register(lambda: print(model([1.0, 2.0]).tolist()))
import anychip
ctypes.CDLL(sys.argv[1])
model = anychip.load(sys.argv[2], "vulkan")
for _ in range(600):  # a thread names itself when it first runs
    if "iree" in (names := "".join(name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm"))):
        break
    time.sleep(0.1)
print(names, end="")
"""


ENDINGS = (
    "",
    "threading.Thread(target=lambda held: threading.Event().wait(), args=[model], daemon=True).start()",
    "os.register_at_fork(after_in_child=lambda: None)",  # which keeps the script's globals to the very end
    "os.register_at_fork(after_in_child=lambda: None); stray = {'a': tuple(model._executor.state._buffers.values())}",
)


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))
        self.scale = torch.nn.Parameter(torch.full((2,), 2.0))

    def forward(self, x):
        return self.total.add_(x).cumsum(0) * self.scale


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_device_is_closed_though_its_model_is_not(ending, tmp_path):
    counter, path = tmp_path / "counter.so", tmp_path / "m.anychip"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", counter], input=COUNTER, text=True, check=True)
    artifact = anychip.compile(Counting(), (torch.ones(2),), targets="vulkan")
    unplanned = replace(artifact.main.module("vulkan"), plan_version=None)  # so that IREE's driver runs it
    artifact.with_entry(artifact.main.with_module(unplanned)).save(path)
    done = subprocess.run([sys.executable, "-c", SCRIPT + ending, counter, path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    running, left = done.stdout.split("[2.0, 6.0]\n")
    assert "iree" in running and "at exit" in left and "iree" not in left
