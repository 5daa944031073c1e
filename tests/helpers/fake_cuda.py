"""Run a program on fake_cuda.c, a stand-in for NVIDIA's driver, and watch what it launches."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from anychip.artifact import plan_section
from anychip.artifact.launch_plan import Launch

_WORDS, _POINTERS = ctypes.POINTER(ctypes.c_uint32), ctypes.POINTER(ctypes.c_void_p)
_ON_LAUNCH = ctypes.CFUNCTYPE(None, ctypes.c_char_p, _WORDS, _POINTERS)
_hooks = {}


class Launched(NamedTuple):
    kernel: str
    shape: list  # the grid, the threads and the shared memory
    addresses: list
    constants: list
    replayed: bool


def with_driver(folder):
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1", "-ldl"], check=True)
    return folder  # without libcuda.so, like a container


def in_a_process(folder, *command):
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.check_output([sys.executable, *command], env=environment, cwd=folder, text=True)


def counter(name):
    return ctypes.c_size_t.in_dll(ctypes.CDLL("libcuda.so.1"), name)


def allocation_of(address):
    """The start and the size of the allocation that `address` is in."""
    find = ctypes.CDLL("libcuda.so.1").allocation_of
    find.restype = ctypes.c_size_t
    start = find(ctypes.c_size_t(address), ctypes.byref(size := ctypes.c_size_t()))
    return start, size.value


def watch(artifact, entry=None, work=None):
    """A list that gets each launch of an entry's kernels, by IREE or from a graph. `work` does it in their place."""
    entry, seen = entry or artifact.main, []
    plan = plan_section.read(artifact, entry, entry.module("cuda:sm_90"))
    launches = {each.kernel.encode(): each for each in plan.all_commands if isinstance(each, Launch)}

    def note(name, shape, arguments, replayed):
        if name not in launches:  # a copy or a fill
            return
        count = len((launch := launches[name]).buffers)
        widths = [ctypes.c_uint64] * count + [ctypes.c_uint32] * len(launch.constants)
        values = [width.from_address(arguments[n]).value for n, width in enumerate(widths)]
        seen.append(Launched(launch.kernel, shape[:7], values[:count], values[count:], replayed))
        if work:
            work(seen[-1])

    _hooks["on_launch"] = _ON_LAUNCH(lambda *launch: note(*launch, replayed=False))
    _hooks["on_graph_node"] = _ON_LAUNCH(lambda *launch: note(*launch, replayed=True))
    _hooks["count_arguments"] = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(
        lambda name: len(launches[name].buffers) + len(launches[name].constants)
    )
    for name, hook in _hooks.items():
        counter(name).value = ctypes.cast(hook, ctypes.c_void_p).value
    return seen
