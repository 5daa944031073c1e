"""The options of the tiers that run on demand, and their choice of devices."""

from pathlib import Path

import pytest

from helpers.harness import CPU


def pytest_addoption(parser):
    add = parser.getgroup("anychip", "anychip's tests that run on demand").addoption
    add("--device", help="devices, with commas; by default cuda,vulkan in tests/gpu and cpu elsewhere")
    add("--targets", default="", help="targets, with commas; by default each device's backend")
    add("--case-timeout", type=float, default=600, help="seconds for what runs in a process of its own")
    add("--build", type=Path, metavar="DIR", help="tests/gpu: only write the files that the tests need")
    add("--files", type=Path, metavar="DIR", help="tests/gpu: run the files that --build wrote")
    add("--emulate", metavar="CHIPS", help="tests/gpu: run on emulated AMD chips, such as gfx942,gfx1100")
    add("--stsb", type=Path, metavar="CSV", help="tests/checkpoints: the STS Benchmark's test set")
    add("--operators", help="tests/upstream: names of OpInfos, with commas; by default Core ATen")
    add("--samples", type=int, default=4, help="tests/upstream: samples in f32 for each OpInfo")
    add("--compile-onnx", action="store_true", help="tests/upstream: also compile each ONNX case")
    add("--programs", type=int, default=300, help="tests/upstream: how many random programs")
    add("--first-program", type=int, default=0, help="tests/upstream: the first one's number, which is its seed")
    add("--program-lines", type=int, help="tests/upstream: the most lines in one")


def backend_of(name):
    return name.partition(":")[0]


def chosen_devices(node, default):
    """Those of `--device` that the test is for. A `backends` mark narrows them."""
    devices, mark = (node.config.option.device or default).split(","), node.get_closest_marker("backends")
    return [device for device in devices if not mark or backend_of(device) in mark.args]


def targets_for(config, devices):
    """Those of `--targets` that are for the devices. A backend that has none there stands for itself."""
    given, targets = config.option.targets.split(","), []
    for backend in dict.fromkeys(map(backend_of, devices)):
        targets += [name for name in given if backend_of(name) == backend] or [CPU if backend == "cpu" else backend]
    return targets


def parametrize_devices(metafunc, default):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", chosen_devices(metafunc.definition, default))


def require_positive(config, *names):
    for name in names:
        if (value := config.getoption(name)) is not None and value < 1:
            raise pytest.UsageError(f"{name} must be at least 1.")
