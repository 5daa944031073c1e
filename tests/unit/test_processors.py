"""The CPU code that is chosen where there is no /proc, and the systems on which Metal is offered."""

import ctypes
import platform
import sys
import sysconfig
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.platforms import libsystem

from anychip import DeviceError
from anychip.support import windows
from anychip.targets.cpu import device, features
from anychip.targets.cpu.targets import TARGETS
from anychip.targets.metal import device as metal

# As NumPy names them. Release 2.0 lists neither BMI, MOVBE and LZCNT, nor AVX512BF16.
HASWELL = dict.fromkeys(["AVX", "AVX2", "F16C", "FMA3"], True)
ICE_LAKE = HASWELL | dict.fromkeys([f"AVX512{part}" for part in ("F", "BW", "CD", "DQ", "VL", "VNNI")], True)


@pytest.fixture
def host(monkeypatch):
    """`host(...)` gives the processor of such a machine."""

    def pretend(system, machine, reported, python="win-amd64", sysctl=None, present=()):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", system)
            patch.setattr(platform, "machine", lambda: machine)
            patch.setattr(platform, "processor", lambda: "arm")
            patch.setattr(sysconfig, "get_platform", lambda: python)
            patch.setattr(features, "read_report", lambda path: "")
            patch.setattr(np._core._multiarray_umath, "__cpu_features__", reported)
            patch.setattr(ctypes, "CDLL", lambda name: libsystem(sysctl or {}))
            patch.setattr(windows, "kernel32", lambda: SimpleNamespace(IsProcessorFeaturePresent=present.__contains__))
            return device.processor.__wrapped__()

    return pretend


def best(processor):
    return max(filter(processor.runs, TARGETS), key=lambda target: target.rank, default=None)


@pytest.mark.parametrize(("system", "machine"), [("darwin", "x86_64"), ("win32", "AMD64")])
@pytest.mark.parametrize(
    ("reported", "target"),
    [
        (HASWELL | {"AVX512F": False, "AVX512VNNI": False}, "cpu:x86-64-v3"),
        (ICE_LAKE | {"AVX512VNNI": False}, "cpu:x86-64-v4"),
        (ICE_LAKE | {"AVX512BF16": False}, "cpu:x86-64-v4-vnni"),
        (ICE_LAKE | {"AVX512BF16": True}, "cpu:x86-64-v4-bf16"),
        (ICE_LAKE | {"AVX512_SPR": True}, "cpu:x86-64-v4-bf16"),
    ],
)
def test_x86(host, system, machine, reported, target):
    assert best(host(system, machine, reported)).name == target


@pytest.mark.parametrize("missing", ["FMA3", "BMI", "BMI2", "MOVBE", "LZCNT"])
def test_a_feature_that_a_virtual_machine_hides_is_not_assumed(host, missing):
    assert best(host("win32", "AMD64", HASWELL | {missing: False})) is None


@pytest.mark.parametrize(("dot_products", "target"), [(0, "cpu:aarch64"), (1, "cpu:aarch64-dotprod")])
def test_arm(host, dot_products, target):
    values = {"hw.optional.arm.FEAT_DotProd": bytes([dot_products, 0, 0, 0]), "machdep.cpu.brand_string": b"Apple M2\0"}
    mac = host("darwin", "arm64", {"ASIMDDP": False}, sysctl=values)
    assert (best(mac).name, mac.description) == (target, "Apple M2")
    assert best(host("win32", "ARM64", {"ASIMDDP": False}, "win-arm64", present=[43] * dot_products)).name == target


def test_an_x86_python_on_windows_for_arm_gets_x86_code(host):
    assert best(host("win32", "ARM64", HASWELL)).name == "cpu:x86-64-v3"


def test_metal_needs_a_macos_whose_compiler_knows_the_pragmas(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(metal, "discover", lambda driver, describe, advice: [describe(0, {"name": "Apple M2"})])
    monkeypatch.setattr(platform, "release", lambda: "24.1.0")
    assert [gpu.description for gpu in metal.gpus()] == ["Apple M2, Darwin 24.1.0"]
    monkeypatch.setattr(platform, "release", lambda: "23.6.0")
    with pytest.raises(DeviceError, match="Metal needs macOS 15 or later"):
        metal.gpus()
