"""The host processor's name and features, on any operating system. Features are named as in /proc/cpuinfo."""

import ctypes
import platform
import re
import sys

import numpy as np

from anychip.support import windows
from anychip.support.memory import read_report
from anychip.targets.cpu.targets import architecture

_FROM_NUMPY = {"fma3": "fma", "bmi": "bmi1", "lzcnt": "abm", "avx512vnni": "avx512_vnni", "avx512bf16": "avx512_bf16"}
# NumPy 2.0 does not list these. Every processor that has the other feature has them too.
_IMPLIED_BY = {"bmi1": "avx2", "bmi2": "avx2", "movbe": "avx2", "abm": "avx2", "avx512_bf16": "avx512_spr"}
_ARM_DOT_PRODUCTS = 43  # PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE


def name() -> str:
    """A check on one processor stands for the others of its name, and `platform` calls all of Apple's "arm"."""
    if sys.platform == "darwin" and (brand := _sysctl("machdep.cpu.brand_string")):
        return brand.rstrip(b"\0").decode(errors="replace")
    return _cpuinfo("model name") or platform.processor() or architecture()


def features() -> frozenset[str]:
    # NumPy has asked an x86 itself, which is right under an emulator too, and on any operating system.
    reported = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    asked = {_FROM_NUMPY.get(key.lower(), key.lower()): present for key, present in reported.items()}
    if listed := _cpuinfo("flags|Features"):
        found = {feature for feature in listed.split() if asked.get(feature, True)}
    else:
        implied = {feature: asked.get(other, False) for feature, other in _IMPLIED_BY.items()}
        found = {feature for feature, present in (implied | asked | _of_arm()).items() if present}
    return frozenset({architecture(), *found})


def _of_arm() -> dict[str, bool]:
    """Outside Linux, NumPy may know only the features of Arm that it was compiled for."""
    if architecture() == "aarch64" and sys.platform == "darwin":
        return {"asimddp": any(_sysctl("hw.optional.arm.FEAT_DotProd"))}
    if architecture() == "aarch64" and sys.platform == "win32":
        return {"asimddp": bool(windows.kernel32().IsProcessorFeaturePresent(_ARM_DOT_PRODUCTS))}
    return {}


def _cpuinfo(key: str) -> str:
    line = re.search(rf"^(?:{key})\s*: (.*)", read_report("/proc/cpuinfo").partition("\n\n")[0], re.M)
    return line[1] if line else ""


def _sysctl(key: str) -> bytes:
    """One of macOS's values, or nothing if it has none of that name."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    failed = ctypes.CDLL(None).sysctlbyname(key.encode(), value, ctypes.pointer(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]
