"""A replayed call launches exactly what IREE does. Both go to a driver that runs nothing, so no GPU is needed."""

import ctypes
import json
import sys
import zlib

import numpy as np
import pytest
from helpers.fake_cuda import allocation_of, in_a_process, watch, with_driver

import anychip
from anychip.artifact.artifact import PLAN
from anychip.artifact.launch_plan import PLAN_VERSION
from anychip.artifact.storage.container import Section
from anychip.core.records import replace


@pytest.fixture(scope="module")
def folder(built_once):
    return built_once("cuda", build)


def build(folder):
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

    with_driver(folder)
    shapes = ({0: torch.export.Dim("rows")},)
    anychip.compile(Model(), torch.arange(5), None, shapes, "cuda:sm_90", "f16").save(folder / "model.anychip")


def test_a_replay_launches_what_iree_does(folder):
    calls = json.loads(in_a_process(folder, __file__, "launches"))
    products = set()
    for by_iree, replayed, moved in calls:
        assert by_iree == replayed == moved
        (product,) = (name for name, *_ in by_iree if "matmul" in name)
        products.add(product)
    assert len(products) == len(calls)  # each size is in another band


def test_state_and_mutated_inputs_are_replayed(folder):
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(10, 64)
            self.register_buffer("total", torch.zeros(64))
            self.register_buffer("last", torch.full((64,), 7.0))

        def forward(self, ids, counts):
            before = self.last.clone()
            self.total += self.table(ids).sum(0)
            self.last.copy_(counts)
            counts.add_(1)
            return self.total, before

    shapes = ({0: torch.export.Dim("rows")}, None)
    artifact = anychip.compile(Model(), (torch.arange(5), torch.ones(64)), None, shapes, "cuda:sm_90")
    artifact.save(folder / "state.anychip")
    assert in_a_process(folder, __file__, "stateful_calls") == "true\n"


def test_a_damaged_plan_is_an_error_and_a_newer_one_is_not_used(folder):
    assert json.loads(in_a_process(folder, __file__, "other_plans")) == [False, False, False]


def test_kernels_get_aligned_addresses(folder):
    from cases.operators import CASES

    case = CASES["unaligned_slices"]()
    anychip.compile(case.module, case.args, None, case.dynamic_shapes, "cuda:sm_90").save(folder / "slices.anychip")
    program = """import anychip; from helpers.fake_cuda import watch
model = anychip.load("slices.anychip", "cuda", check=False); seen = watch(model.artifact)
model([[0] * 33] * 6); print({at % 16 for each in seen if "triton" in each.kernel for at in each.addresses})"""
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
    assert (entry["site"]["band"], entry["config"]) == ({"most": 16}, "usual")


def relative(launches) -> list:
    """With each address as an offset in its allocation, and the allocations numbered by their first use."""
    numbers, found = {}, []
    for kernel, shape, addresses, constants, _ in launches:
        starts = [allocation_of(address)[0] for address in addresses]
        places = [(numbers.setdefault(n, len(numbers)), at - n) for n, at in zip(starts, addresses, strict=True)]
        found.append((kernel, shape, places, constants))
        assert all(starts)
    return found


def launches() -> list:
    """For each size: IREE's launches, a replay's, and those of a replay whose buffers have moved."""
    model = anychip.load("model.anychip", "cuda", check=False)
    found = []
    seen = watch(model.artifact, work=lambda launch: found.append(relative(seen)))

    def once(rows, turn):
        seen.clear()
        assert [x.shape for x in model(np.zeros(rows, int))] == [(rows, 64), (2 * rows + 3, 64)]
        assert {each.replayed for each in seen} == {turn > 0}
        for block in model._executor._replayer._blocks.values():
            block.release()
        return found[-1]

    return [[once(rows, turn) for turn in range(3)] for rows in (3, 100, 40000)]


def stateful_calls() -> bool:
    """In place of the kernels, the check of the indices fills the results with one byte, and may report a fault."""
    model, found, read = anychip.load("state.anychip", "cuda", check=False), [], []

    def work(launch):
        found[:] = relative(seen)
        if (len(launch.addresses), len(launch.constants)) == (2, 1):  # from partial flags to the flag
            start, size = allocation_of(launch.addresses[-1])
            ctypes.memset(start, mark, size)
            ctypes.c_int32.from_address(launch.addresses[-1]).value = fault
        if (len(launch.addresses), len(launch.constants)) == (3, 1):  # from the old total and partial sums
            read.append(ctypes.string_at(launch.addresses[0], 256)[-1])

    seen, launched = watch(model.artifact, work=work), []
    last, total = 7, 0
    for mark, (rows, fault, replayed, resets) in enumerate(
        [
            (3, 0, 0, 1),
            (3, 0, 1, 1),
            (3, 0, 1, 0),
            (3, 1, 1, 0),
            (3, 0, 1, 0),
            (9, 0, 0, 0),
            (3, 0, 1, 0),
            (9, 0, 1, 0),
        ],
        1,
    ):
        if resets:
            model.reset()
            last, total = 7, 0
        seen.clear()
        counts = np.full(64, 100 + mark, np.float32)
        if fault:
            with pytest.raises(anychip.InputError):
                model(np.zeros(rows, int), counts)
            assert np.all(counts == 100 + mark)
        else:
            new_total, before = model(np.zeros(rows, int), counts)
            assert np.all(before == last) and {*new_total.tobytes()} == {*counts.tobytes()} == {mark}
        assert read[-1] == total and {each.replayed for each in seen} == {replayed}
        last, total = (last, total) if fault else (100 + mark, mark)
        launched.append(found.copy())
    return launched[0] == launched[1]


def other_plans() -> list:
    """Whether each call of a module with a newer plan is replayed."""
    artifact = anychip.Artifact.open("model.anychip")
    damaged = artifact.with_entry(artifact.main, {PLAN + "cuda:sm_90": Section.of(zlib.compress(b"{}"))})
    with pytest.raises(anychip.ArtifactError, match="is damaged: the launch plan for cuda:sm_90"):
        anychip.load(damaged, "cuda", check=False)
    newer = replace(artifact.main.module("cuda:sm_90"), plan_version=PLAN_VERSION + 1)
    model, seen = (
        anychip.load(damaged.with_entry(artifact.main.with_module(newer)), "cuda", check=False),
        watch(artifact),
    )
    return [model(np.zeros(3, int)) and seen[-1].replayed for _ in range(3)]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
