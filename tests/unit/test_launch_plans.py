"""Launch plans as sections, and their runner on a backend whose device is a NumPy array."""

import zlib
from contextlib import nullcontext
from itertools import pairwise
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from cases import format1

import anychip
from anychip.artifact import plan_section
from anychip.artifact.artifact import MODULE, PLAN
from anychip.artifact.iree_module import IreeModule
from anychip.artifact.launch_plan import PLAN_VERSION, Copy, Fill, Launch, LaunchPlan, Place, Result
from anychip.artifact.manifest import Entry, Module
from anychip.artifact.storage.container import Section
from anychip.core.dtypes import NUMPY
from anychip.core.paging import HOST_SAMPLING
from anychip.core.program import Derivation, Program, Signature, TensorSpec, Tree
from anychip.core.records import replace
from anychip.runtime.replay import runner
from anychip.runtime.replay.methods import MethodReplayer
from anychip.runtime.replay.recorder import Recorder
from anychip.runtime.state_store import StateStore

CUDA = "cuda:sm_90"


def read(artifact, target=CUDA):
    return plan_section.read(artifact, artifact.main, artifact.main.module(target))


@pytest.fixture(scope="module")
def old():
    return anychip.Artifact.open(format1.path("plain"))


def with_plan(old, data, version=PLAN_VERSION):
    entry = old.main.with_module(replace(old.main.module(CUDA), plan_version=version))
    return old.with_entry(entry, {PLAN + CUDA: Section.of(data)})


def test_a_plan_of_format_1_is_one_of_todays(old, tmp_path):
    plan, code = read(old), old.code(old.main, CUDA)
    for name, kernel in plan.kernels.items():
        image = code[kernel.image_offset :][: kernel.image_size].tobytes()
        assert name.encode() in image and (image.startswith(b"\x7fELF") or b".entry" in image)
        assert kernel.threads[0] % 32 == 0
    with_plan(old, plan_section.encode(plan)).save(tmp_path / "new.anychip")
    assert len(plan.kernels) > 3 and read(anychip.Artifact.open(tmp_path / "new.anychip")) == plan


def test_a_module_without_a_plan_says_why(old):
    assert "does not record" in read(old, format1.CPU)
    assert "model with state" in read(anychip.Artifact.open(format1.path("state")))
    assert "Upgrade anychip" in read(with_plan(old, b"anything", PLAN_VERSION + 1))
    chat = anychip.Artifact.open(format1.path("chat"))
    step, module = chat.step(), chat.step().module(CUDA)
    on_host = replace(module, sites=(replace(module.sites[-1], kernel=None, needs=(HOST_SAMPLING,)),))
    assert plan_section.describe(chat, step, module)[0] and "took its sampling" in plan_section.read(
        chat, step, on_host
    )


def first_launch(**changes):
    return lambda plan: {"commands": [msgspec.to_builtins(plan.commands[0]) | changes]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda plan: {"code_checksum": "0" * 32}, "other code"),
        (lambda plan: {"arguments": plan.arguments + 1}, "other arguments"),
        (lambda plan: {"sizes": [[0, 9]]}, "missing size"),
        (lambda plan: {"results": []}, "other results"),
        (lambda plan: {"results": [{"place": {"buffer": plan.arguments}, "shape": None}] * len(plan.results)}, "shape"),
        (lambda plan: {"globals": 0}, "missing buffer"),
        (lambda plan: {"numbers": 1}, "missing number"),
        (lambda plan: {"allocations": [-1]}, "allocations"),
        (lambda plan: {"kernels": {n: replace(k, image_size=1 << 30) for n, k in plan.kernels.items()}}, "outside"),
        (first_launch(kernel="other"), "missing kernel"),
        (first_launch(op="all-reduce"), "all-reduce"),
    ],
)
def test_a_plan_that_does_not_fit_is_refused(old, change, message):
    changed = msgspec.to_builtins(plan := read(old)) | change(plan)
    with pytest.raises(anychip.ArtifactError, match=f"launch plan for {CUDA} is malformed: .*{message}"):
        read(with_plan(old, zlib.compress(msgspec.json.encode(changed))))


@pytest.mark.parametrize("data", [b"", b"not zlib", zlib.compress(b"{"), zlib.compress(b"[]")])
def test_a_damaged_plan_is_refused(old, data):
    with pytest.raises(anychip.ArtifactError, match="is damaged"):
        read(with_plan(old, data))


def test_damaged_code_of_format_1_is_refused_or_has_no_plan(old):
    code, random, refused = old.code(old.main, CUDA), np.random.default_rng(0), 0
    kernels = min(kernel.image_offset for kernel in IreeModule(code).kernels().values())
    for _ in range(100):
        changed = code[: random.integers(len(code))] if random.random() < 0.2 else code.copy()
        if changed.flags.writeable:
            changed[random.integers(kernels, size=30)] = 255
        try:
            read(old.with_entry(old.main, {MODULE + CUDA: Section.of(changed)}))
        except anychip.ArtifactError:
            refused += 1
    assert refused > 50


class ArrayRecorder(Recorder):
    """A number is its own position, except that the last is the first size. The kernel adds its first two buffers."""

    stream = 0

    def __init__(self):
        self.bytes, self.used, self.graphs = np.full(1 << 20, 0xAB, np.uint8), 256, 0

    def numbers(self, part, sizes):
        return [*range(SIZE), *sizes]

    def allocate(self, shape, dtype):
        start, size = self.used, int(np.prod(shape)) * NUMPY[dtype].itemsize
        self.used += size + -size % 256
        return self.bytes[start : start + size].view(NUMPY[dtype]).reshape(shape)

    def duplicate(self, array, dtype):
        (buffer := self.allocate(array.shape, dtype))[...] = array
        return buffer

    def address(self, buffer):
        return buffer.ctypes.data - self.bytes.ctypes.data

    def record(self, commands, addresses, timed):
        self.graphs += 1
        return ArrayGraph(self.bytes, commands)

    def upload(self, target, array, stream):
        self.bytes[target:][: array.nbytes] = array.reshape(-1).view(np.uint8)

    def download(self, array, source, stream):
        array.reshape(-1).view(np.uint8)[:] = self.bytes[source:][: array.nbytes]

    def copy(self, target, source, size, stream):
        self.bytes[target:][:size] = self.bytes[source:][:size]

    def globals(self):
        return []

    def synchronize(self, stream=None):
        pass

    workspace_size = workspace = pinned = event = torch_stream = None


class ArrayGraph:
    def __init__(self, memory, commands):
        self.memory, self.commands = memory, commands

    def bind(self, addresses):
        self.addresses = addresses

    def launch(self, stream):
        def at(place, size):
            return self.memory[self.addresses[place.buffer] + place.offsets[0] :][:size]

        for command in self.commands:
            if isinstance(command, Launch):
                x, y, total = (at(place, command.grid[0]) for place in command.buffers)
                total[:] = x + y
            else:
                value = at(command.source, command.size) if isinstance(command, Copy) else command.pattern
                at(command.target, command.size)[:] = value


SIZE = 100


def add(x, y, total, count=4):
    return Launch("add", (count, 1, 1), (x, y, total), ())


class Method:
    """Its one input is u8[n], and each name of its state is u8[4]."""

    def __init__(self, commands, results, state=(), faults=False, beside=None, **kinds):
        outputs = (TensorSpec("y", "u8", ("?",)),) * (len(results) - len(state) - faults)
        inputs, flags = (TensorSpec("x", "u8", ("n",)),), ("bad",) * faults
        signature = Signature((), Tree("constant"), inputs, outputs, state=tuple(state), faults=flags, **kinds)
        entry = Entry("f", "method", Program("", signature, dict.fromkeys(state, Derivation("source", "u8", (4,))), {}))
        plan = LaunchPlan(1 + len(state), ((0, 0),), "", SIZE + 1, "", 0, (64,), tuple(commands), tuple(results))
        self.recorder = recorder = beside.recorder if beside else ArrayRecorder()
        memory = SimpleNamespace(upload=recorder.duplicate, duplicate=recorder.duplicate, download=lambda x, _: x)
        device = SimpleNamespace(open_for=lambda modules, threads: memory, track=id)
        first = SimpleNamespace(get=lambda _, name: np.full(4, 10 + 10 * state.index(name), np.uint8))
        self.signature, self.state = (
            signature,
            beside.state if beside else StateStore([(entry, None)], device, first, None),
        )
        self.runner = runner.Runner(plan, entry, Module("arrays", (), 0, "", (), ()), self.recorder)
        self.replayer = MethodReplayer(self.runner, self.state, nullcontext())

    def __call__(self, *values):
        self.replayer.count(len(values))
        results = self.replayer.replay([np.array(values, np.uint8)], len(values))
        return results and [result.tolist() for result in results]

    def held(self):
        return {name: self.state.read([name])[0].tolist() for name in self.signature.state}


def test_each_output_has_memory_to_itself():
    x, new = Place(0), Place(1)
    results = [
        Result(new, (SIZE,)),
        Result(new, (SIZE,)),
        Result(Place(1, (1,)), (2,)),
        Result(x, None),
        Result(x, (0, 3)),
    ]
    method = Method([Fill(new, 8, 9), add(x, x, new, SIZE)], results)
    assert method(1, 2, 3) == [[2, 4, 6], [2, 4, 6], [4, 6], [1, 2, 3], []]
    assert method() == [[], [], [9, 9], [], []]
    spans = sorted((each.offset, each.offset + each.size) for each in method.runner.find(3).call.outputs if each.size)
    assert all(end <= start for (_, end), (start, _) in pairwise(spans))


def test_state_may_be_swapped_kept_or_changed_in_place():
    x, a, b, kept, total = map(Place, range(5))
    results = [Result(a, None), Result(b, None), Result(a, None), Result(kept, None), Result(total, (4,))]
    method = Method(
        [add(x, total, total)], results, ["a", "b", "kept", "total"], read_only=("kept",), in_place=("total",)
    )
    assert [method(1, 2, 3, 4), method(1, 1, 1, 1), method(0, 0, 0, 0)] == [[[10] * 4], [[20] * 4], [[10] * 4]]
    assert method.held() == {"a": [20] * 4, "b": [10] * 4, "kept": [30] * 4, "total": [42, 43, 44, 45]}
    assert len(method.runner.find(4).call.commit) == 2 and method.recorder.graphs == 1


def test_a_fault_leaves_the_old_state():
    x, total, new = map(Place, range(3))
    method = Method(
        [add(x, total, new)], [Result(new, (4,)), Result(new, (4,)), Result(Place(0, (4,)), (1,))], ["total"], True
    )
    assert method(1, 1, 1, 1, 0, 0, 0, 0) == [[11] * 4, [0]]
    assert method(5, 5, 5, 5, 1, 0, 0, 0)[1] == [1] and method.held() == {"total": [11] * 4}
    assert method(2, 2, 2, 2, 0, 0, 0, 0) == [[13] * 4, [0]] and method.held() == {"total": [13] * 4}
    assert method.runner.find(8).call.results_size < 512 and method.runner.find(8).call.scratch_size == 64


def test_a_replay_does_not_write_to_memory_that_another_name_shares():
    both = Method([], [Result(Place(n), None) for n in (0, 1, 2)], ["a", "b"])
    x, a, new = map(Place, range(3))
    first = Method([add(x, a, new)], [Result(new, (4,))], ["a"], beside=both)
    for turn in (1, 2):
        buffer, _ = both.state.take(both.signature)
        both.state.put(both.signature, [buffer, buffer])  # as an ordinary call does that makes b equal to a
        assert first(1, 1, 1, 1) == [] and both.held() == {"a": [10 + turn] * 4, "b": [9 + turn] * 4}


def test_a_rare_shape_does_not_push_out_a_recording(monkeypatch):
    monkeypatch.setattr(runner, "MAX_RECORDINGS", 2)
    method = Method([], [Result(Place(0), None)])
    assert method.replayer.replay([np.ones(1, np.uint8)], 1) is None  # the first call is an ordinary one
    assert [method(1), method(1, 2), method(3)] == [[[1]], [[1, 2]], [[3]]]
    assert [method(1, 2, 3) for _ in range(16)] == [*[None] * 15, [[1, 2, 3]]]
    assert method.runner.find(1) and not method.runner.find(2)
