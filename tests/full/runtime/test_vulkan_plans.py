"""anychip's own Vulkan runtime, which runs launch plans, and arrays that stay on a device."""

import gc
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers.harness import CPU, Lambda, assert_same, dynamic
from torch import nn, randn

import anychip
from anychip.artifact import plan_section
from anychip.artifact.launch_plan import Constant, Fill, Place
from anychip.extend import rewrites
from anychip.lowering.ir.rewriter import Text
from anychip.profiling import profile
from anychip.targets import devices
from anychip.targets.vulkan import allocator, graphs, memory
from anychip.targets.vulkan.recorder import VulkanExecutable

pytestmark = pytest.mark.usefixtures("vulkan")


class Counter(nn.Module):
    """It has a weight that is used at load, state, and an index that may be refused."""

    def __init__(self):
        super().__init__()
        self.table, self.scale = nn.Embedding(10, 8), nn.Parameter(randn(8))
        self.register_buffer("total", torch.zeros(8))

    def forward(self, ids, x):
        y = self.table(ids) * self.scale.cumsum(0) + x
        self.total += y.sum(0)
        return y, self.total * 2, x


def inputs(count):
    return torch.randint(10, (count,)), randn(count, 8)


@pytest.fixture(scope="module")
def path(built_once):
    def build(folder):
        torch.manual_seed(0)
        rows = {0: torch.export.Dim("rows")}
        anychip.compile(Counter(), inputs(3), None, (rows, rows), ["vulkan", CPU]).save(folder / "counter.anychip")

    return built_once("vulkan-counter", build) / "counter.anychip"


@pytest.fixture
def own_memory():
    return devices.usable("vulkan")[0].open_for([], None)


@torch.no_grad()
def test_a_shape_is_recorded_once_and_a_refused_call_changes_no_state(path, monkeypatch):
    module, model, recorded, record = Counter(), anychip.load(path, "vulkan"), [], graphs.Graph._record
    assert isinstance(model._executor.executable, VulkanExecutable)
    monkeypatch.setattr(graphs.Graph, "_record", lambda *args: recorded.append(1) or record(*args))
    for count in (700, 5):
        assert_same(model(*(call := inputs(count))), module(*call))
    before = len(recorded)
    with pytest.raises(anychip.InputError):
        model(torch.full((5,), 10), randn(5, 8))
    for count in (5, 700, 5):
        assert_same(model(*(call := inputs(count))), module(*call))
    assert 0 < before == len(recorded)
    model.reset()  # which moves the state
    module.total.zero_()
    assert_same(model(*call), module(*call))


@pytest.mark.parametrize("device", ["vulkan", "cpu"])
@torch.no_grad()
def test_results_stay_on_the_device_and_outlive_their_model(path, device, monkeypatch):
    module, model, (ids, x) = Counter(), anychip.load(path, device), inputs(4)
    ours, theirs = [model(ids, model.to_device(x))], [module(ids, x)]
    with monkeypatch.context() as patch:
        patch.setattr(anychip.DeviceArray, "numpy", lambda _: pytest.fail("an array went through the host"))
        for _ in range(3):
            ours.append(model(ids, ours[-1][0]))
            theirs.append(module(ids, theirs[-1][0]))
    model.close()
    assert repr(ours[0][0]) == f"<anychip.DeviceArray f32[4, 8] on {model.device}>"
    assert_same([[torch.from_numpy(np.asarray(y)) for y in each] for each in ours], theirs)


@torch.no_grad()
def test_an_array_of_another_type_or_device_is_converted(path):
    module, (model, other), (ids, x) = Counter(), (anychip.load(path, name) for name in ("vulkan", "cpu")), inputs(4)
    found = model(model.to_device(ids.int()), other.to_device(x.mT.contiguous().mT))[0]
    assert found.device == model.device
    assert_same(torch.from_numpy(found.numpy()), module(ids, x)[0])
    with pytest.raises(anychip.InputError, match="cannot hold an array of"):
        model.to_device(["text"])
    with pytest.raises(anychip.InputError, match="x"):
        model(ids, model.to_device(randn(5, 8)))


def test_an_array_means_what_numpys_would(path):
    model = anychip.load(path, "vulkan")
    assert model.to_device(np.array([1.5, 2], ">f4")).numpy().tolist() == [1.5, 2]
    assert (model.to_device(np.array([1, 2])) == 2).tolist() == [False, True]
    assert [bool(model.to_device(np.array(x))) for x in (False, True)] == [False, True]


def test_an_input_that_the_model_changes_must_be_on_the_host():
    model = anychip.load(anychip.compile(Lambda(lambda x, y: x.add_(y) * 2), (randn(3), randn(3)), targets="vulkan"))
    model(x := torch.ones(3), ones := model.to_device(x))
    assert x.tolist() == [2, 2, 2]
    with pytest.raises(anychip.InputError, match="in place, but that is a DeviceArray"):
        model(ones, x)


def test_shaders_round_to_the_nearest_f16():
    artifact = anychip.compile(Lambda(lambda x: x.half()), randn(4), targets="vulkan")
    assert "shaderRoundingModeRTEFloat16" in artifact.main.module("vulkan").requires
    x = torch.tensor([1 + 0.75 / 1024, -1 - 0.75 / 1024, 1e5, torch.nan])
    torch.testing.assert_close(anychip.load(artifact)(x), x.half(), rtol=0, atol=0, equal_nan=True)


@torch.no_grad()
def test_integer_dot_products_need_no_matrix_units():
    module, x = nn.Linear(512, 256), randn(1, 512)
    artifact = anychip.compile(module, x, targets="vulkan", quantize="w8a8", strict=True)
    assert "shaderIntegerDotProduct" in artifact.main.module("vulkan").requires
    torch.testing.assert_close(anychip.load(artifact)(x), module(x), rtol=0, atol=0.05)


@torch.no_grad()
def test_threads_share_the_queue(path):
    def work(count):
        model, module = anychip.load(path, "vulkan", check=False), modules[count]
        for _ in range(10):
            call = inputs(count)
            assert_same(model(*call), tuple(x.detach() for x in module(*call)))

    modules = {count: torch.manual_seed(0) and Counter().requires_grad_(False) for count in (1, 9, 300, 20_000)}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, modules))


def test_a_closed_model_leaves_no_memory(path, own_memory):
    def allocations():
        gc.collect()
        own_memory.trim()
        return sum(each.size for each in own_memory.allocator._allocations.values())

    before, model = allocations(), anychip.load(path, "vulkan")
    model(*inputs(30_000))
    assert allocations() > before + 2_000_000
    kept = [model.to_device(np.zeros(50_000, np.float32)) for _ in range(100)]  # in slabs
    model.close()
    del kept
    assert allocations() == before


def test_a_large_buffer_goes_back_to_the_driver_at_once(own_memory, monkeypatch):
    monkeypatch.setattr(allocator, "KEPT", 0)
    freed, destroy = [], allocator.Allocator._destroy
    monkeypatch.setattr(allocator.Allocator, "_destroy", lambda self, x: freed.append(x.size) or destroy(self, x))
    own_memory.lasting([3 << 20], "u8", zeros=True)  # which leaves a command that nobody submits
    assert 3 << 20 in freed


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment_leaves_the_device_usable(own_memory):
    def interrupt(frame, event, _):
        if event in ("call", "return", "c_return") and "vulkan" in frame.f_code.co_filename and not next(countdown):
            raise KeyboardInterrupt

    for moment in itertools.count():
        countdown, array = itertools.count(-moment), np.full(9, moment, np.int32)
        waiting = own_memory.upload(array, "i32")  # as another thread's would, it has yet to be submitted
        own_memory.read(landed := np.zeros_like(array), waiting.address)
        sys.setprofile(interrupt)
        try:
            own_memory.download(own_memory.upload(-array, "i32"), "i32")
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert not own_memory.queue.lock.locked()
        assert own_memory.download(waiting, "i32").tolist() == landed.tolist() == array.tolist()
        if next(countdown) <= 0:
            break
    assert moment > 50


def test_copies_larger_than_the_staging_buffer(own_memory):
    arrays = [
        np.random.default_rng(n).integers(0, 256, size, np.uint8) for n, size in enumerate((5, 2 * memory._STAGING + 3))
    ]
    buffers = [own_memory.upload(array, "u8") for array in arrays]
    assert all(np.array_equal(own_memory.download(x, "u8"), y) for x, y in zip(buffers, arrays, strict=True))


@pytest.mark.parametrize(("start", "size"), [(0, 16), (1, 2), (3, 2), (2, 11), (4, 1), (5, 3)])
def test_a_fill_need_not_be_whole_words(own_memory, start, size):
    buffer, expected = own_memory.lasting([20], "u8", zeros=True), np.zeros(20, np.uint8)
    graphs.Graph(own_memory, {}, [Fill(Place(0, (start,)), size, 0x07070707)], [buffer.address], False).launch(0)
    expected[start : start + size] = 7
    assert own_memory.download(buffer, "u8").tolist() == expected.tolist()


def test_a_table_in_the_code():
    @rewrites("aten.arange.start_step", "aten.arange")
    def as_table(op, b):
        return b.create("torch.vtensor.literal", [], [op.result.type], value=Text("dense<[0, 1, 2]> : tensor<3xsi64>"))[
            0
        ]

    module = Lambda(lambda x: x * torch.arange(3))
    artifact = anychip.compile(module, (randn(2, 3),), None, dynamic((0,)), "vulkan", extensions=[as_table])
    assert anychip.load(artifact)(np.ones((1, 3))).tolist() == [[0, 1, 2]]
    plan = plan_section.read(artifact, artifact.main, artifact.main.module("vulkan"))
    assert any(isinstance(each, Constant) for each in plan.standalone.initializer.buffers)


def test_a_profile_names_the_shaders(path):
    ids, x = inputs(4)
    found = profile(anychip.load(path, "vulkan"), {"ids": ids.numpy(), "x": x.numpy()}, 0.01)
    assert any(line.name.startswith("shader.fused") and line.ms > 0 for line in found.by_kernel)
