"""A replayed call launches exactly what IREE does. Both go to a driver that runs nothing, so no GPU is needed."""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import anychip
from anychip.artifact.schedule import COPY, FILL


def with_driver(folder):
    source = Path(__file__).parents[1] / "helpers/fake_cuda.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1", "-ldl"], check=True)
    return folder  # without libcuda.so, like a container


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.layer, self.norm = nn.Embedding(10, 64), nn.Linear(64, 64), nn.LayerNorm(64)

        def forward(self, ids):
            x = self.layer(self.table(ids))
            total = x + x.flip(0)
            return self.norm(total) * total, torch.cat([x, x.new_full((3, 64), 2), x]).softmax(0)

    folder = with_driver(tmp_path_factory.mktemp("driver"))
    shapes = ({0: torch.export.Dim("rows")},)
    anychip.compile(Model(), torch.arange(5), None, shapes, "cuda:sm_90", "f16").save(folder / "model.anychip")
    return folder


def in_a_process(folder, *command):
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.check_output([sys.executable, *command], env=environment, cwd=folder, text=True)


def test_a_replay_launches_what_iree_does(folder):
    calls = json.loads(in_a_process(folder, __file__))
    products = set()
    for by_iree, replayed, moved in calls:
        assert by_iree == replayed == moved
        (product,) = (name for name, *_ in by_iree if "matmul" in name)
        products.add(product)
    assert len(products) == len(calls)  # each size is in another band


def test_kernels_get_aligned_addresses(folder):
    from cases.operators import CASES

    case = CASES["unaligned_slices"]()
    anychip.compile(case.module, case.args, None, case.dynamic_shapes, "cuda:sm_90").save(folder / "slices.anychip")
    program = """import anychip; from e2e.test_replay import watch
model = anychip.load("slices.anychip", "cuda", check=False); seen = watch(model._executor.executable.replayer)
model([[0] * 33] * 6); print({at % 16 for each in seen if each and "triton" in each[0] for at in each[2]})"""
    assert in_a_process(folder, "-c", program) == "{0}\n"


def test_a_profile_has_each_launch(folder):
    options = ["model.anychip", "--device", "cuda", "--no-check", "--profile", "--json", "--seconds", "0.01"]
    found = json.loads(in_a_process(folder, "-m", "anychip", "bench", *options))["profile"]
    assert {"name": "triton.matmul", "calls": 1, "ms": 0.5}.items() <= next(
        line for line in found["by_kernel"] if "matmul" in line["name"]
    ).items()
    assert {"layer", "norm"} <= {line["name"] for line in found["by_module"]}


def test_the_tuner_times_just_the_band_that_it_is_given(folder):
    in_a_process(folder, "-m", "anychip", "tune", "model.anychip", "-o", "t.json", "--at", "rows=7", "--seconds", "1")
    (entry,) = json.loads((folder / "t.json").read_text())["entries"]
    assert (entry["site"]["band"], entry["config"]) == ({"above": 0, "most": 16}, "usual")


def watch(replayer) -> list:
    """A list that gets each launch of the model's kernels, by IREE or from a graph."""
    from anychip.targets.cuda import graphs

    seen, built, nodes = [], [], {}
    steps = {step.kernel: step for step in replayer._schedule.steps}

    def note(name, shape, arguments):
        if step := steps.get(name.decode()):
            widths = [ctypes.c_uint64] * len(step.places) + [ctypes.c_uint32] * len(step.constants)
            values = [width.from_address(arguments[n]).value for n, width in enumerate(widths)]
            return step.kernel, shape[:7], values[: len(step.places)], values[len(step.places) :]
        assert name.decode().startswith((COPY, FILL))

    def call(name, *arguments, driver=graphs.call):
        driver(name, *arguments)
        if name == "cuGraphCreate":
            built.clear()
        elif name == "cuGraphInstantiateWithFlags":
            nodes[arguments[0]._obj.value] = dict(built)
        elif name in ("cuGraphAddKernelNode_v2", "cuGraphExecKernelNodeSetParams_v2"):
            handle, given = arguments[0]._obj if "Add" in name else arguments[1], arguments[-1]._obj
            pointers = ctypes.cast(given.arguments, ctypes.POINTER(ctypes.c_void_p))
            node = note(ctypes.string_at(given.function), given.shape, pointers)
            built.append((handle.value, node)) if "Add" in name else nodes[arguments[0].value].update(
                {handle.value: node}
            )
        elif name == "cuGraphLaunch":
            seen.extend(filter(None, nodes[arguments[0].value].values()))

    types = None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint32), ctypes.POINTER(ctypes.c_void_p)
    hook = ctypes.CFUNCTYPE(*types)(lambda *launch: seen.append(note(*launch)))
    ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "on_launch").value = ctypes.cast(hook, ctypes.c_void_p).value
    graphs.call, call.hook = call, hook
    return seen


def launches() -> list:
    """For each size: IREE's launches, a replay's, and those of a replay whose buffers have moved."""
    model = anychip.load("model.anychip", "cuda", check=False)
    replayer = model._executor.executable.replayer
    seen, steps = watch(replayer), {step.kernel for step in replayer._schedule.steps}

    def once(rows):
        """With each address as an offset from the first use of its buffer, unless that lasts from call to call."""
        seen.clear()
        assert [x.shape for x in model(np.zeros(rows, int))] == [(rows, 64), (2 * rows + 3, 64)]
        recording, firsts, found = replayer.recording(((rows,),), [np.zeros(rows)]), {}, []
        commands = [command for command in recording.commands if command.kernel in steps]
        for (name, shape, addresses, constants), command in zip(seen, commands, strict=True):
            own = [b if b in (0, 2) else None for b, _ in command.arguments]  # the input and the results
            places = [at - (b is not None and firsts.setdefault(b, at)) for at, b in zip(addresses, own, strict=False)]
            found.append((name, shape, places, constants))
        replayer._room.clear()
        return found

    return [[once(rows) for _ in range(3)] for rows in (3, 100, 40000)]


if __name__ == "__main__":
    print(json.dumps(launches()))
