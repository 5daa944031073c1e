"""Our own code for GPUs: blocked products, the driver's limit on loops, and how buffers are allocated."""

import re

import pytest
import torch
from helpers.harness import Lambda, assert_agrees, dynamic, without_fusion
from torch import nn, randn

import anychip
from anychip.lowering import codegen
from anychip.lowering.codegen.code import Unsupported
from anychip.targets import devices

pytestmark = pytest.mark.usefixtures("vulkan")


@pytest.mark.parametrize("target", ["vulkan", "vulkan:desktop"])
def test_blocked_products_with_tails(target):
    def layers(x, image, linear, convolution):
        y = linear(x).relu() + 1
        return y, x @ x.transpose(1, 2), convolution(image), y.softmax(1)

    module = Lambda(layers, linear=nn.Linear(70, 37), convolution=nn.Conv2d(8, 33, 3))
    others = [(randn(1, 1, 70), randn(2, 8, 4, 35)), (randn(3, 38, 70), randn(2, 8, 5, 4))]
    assert_agrees(module, (randn(2, 7, 70), randn(2, 8, 6, 9)), None, dynamic((0, 1), (2, 3)), others, [target])


@pytest.mark.parametrize(
    ("function", "fits", "fused"),
    [
        (lambda x: x.cumsum(0), 60_000, False),
        (lambda x: x.new_zeros(2).index_add(0, x.long(), x), 60_000, False),
        (lambda x: x.sum(), 4_000_000, False),
        (lambda x: (x * (torch.arange(256)[:, None] > 9)).sum(1), 1_800_000, True),
    ],
)
def test_loops_that_the_driver_would_cut_short_are_refused(function, fits, fused, monkeypatch):
    if not fused:
        without_fusion(monkeypatch)
    model = anychip.load(anychip.compile(Lambda(function), (torch.ones(9),), None, dynamic((0,)), "vulkan"))
    long = torch.ones(fits + fits // 5)
    if "llvmpipe" in devices.find("vulkan")[0].description:
        with pytest.raises(anychip.DeviceError, match="after 65,535 steps"):
            model(long)
        # Once this gives the right answer, the driver needs no check.
        monkeypatch.setattr("anychip.targets.vulkan.recorder.check_steps", lambda *_: None)
        assert not torch.equal(model(long), function(long))
    assert torch.equal(model(long[:fits]), function(long[:fits]))


def test_a_scan_is_never_left_to_iree(monkeypatch):
    def decline(*_):
        raise Unsupported("a new form")

    monkeypatch.setattr(codegen, "ScanScatter", decline)
    with pytest.raises(anychip.CompileError, match="a new form"):
        anychip.compile(Lambda(lambda x: x.cumsum(0)), randn(5), targets="vulkan")


@pytest.fixture(scope="module")
def staged():
    return anychip.compile(
        Lambda(lambda x: (x.softmax(0) * x.sum(), torch.cat([torch.arange(3.0).exp(), torch.ones(2)]).cos())),
        randn(5),
        targets="vulkan",
    )


def test_nothing_waits_in_the_queue(staged, tmp_path):
    """In IREE 3.14 that loses the device, about once in fifty calls on a busy machine."""
    built = anychip.compile(staged, targets="vulkan", dump=tmp_path)
    code = built.code(built.main, "vulkan").tobytes()
    assert b"allocator.allocate" in code and b"queue.alloca" not in code
    source = (tmp_path / "vulkan" / "loops.mlir").read_text().partition("@main$async(")[2]
    batches = re.findall(r"(%\w+) = stream.cmd.execute", source)
    assert len(batches) > 1
    for done in batches:
        users = re.findall(rf"(stream\.[\w.]+)[^\n=]*{done}\b", source)
        assert users in (["stream.timepoint.export"], ["stream.timepoint.chain_external"])


def test_a_lost_device_is_opened_anew(staged, monkeypatch):
    def lose(*_):
        raise RuntimeError("[vkWaitSemaphores] VK_ERROR_DEVICE_LOST")

    first = anychip.load(staged)
    monkeypatch.setattr(first._executor, "invoke", lose)
    with pytest.raises(anychip.DeviceError, match="Load the model again"):
        first(randn(5))
    second = anychip.load(staged)
    assert second._executor.memory.queue is not first._executor.memory.queue
    assert second(torch.ones(5))[0].tolist() == pytest.approx([1] * 5)
