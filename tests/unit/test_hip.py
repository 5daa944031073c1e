"""Our calls to HIP, against a stand-in that is built from the headers that come with Triton."""

import ctypes
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from anychip.targets.rocm import hip

SOURCE = """
#include <hip/hip_runtime_api.h>
#include <string.h>
const size_t size = sizeof(hipDeviceProp_t);
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int ordinal) {
  memset(properties, 'x', size);
  strcpy(properties->gcnArchName, "gfx942:sramecc+:xnack-");
  return ordinal ? hipErrorInvalidDevice : hipSuccess;
}
"""


def test_the_chip_is_read_from_hips_structure(tmp_path, monkeypatch):
    headers = Path(find_spec("triton").origin).parent / "backends" / "amd" / "include"
    command = ["cc", "-shared", "-fPIC", "-D__HIP_PLATFORM_AMD__", "-I", headers, "-xc", "-", "-o", tmp_path / "hip.so"]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    library = ctypes.CDLL(tmp_path / "hip.so")
    monkeypatch.setattr(hip, "_library", lambda: library)
    assert ctypes.sizeof(hip._Properties) == ctypes.c_size_t.in_dll(library, "size").value
    assert hip.chip(0) == "gfx942"
    with pytest.raises(OSError, match="status 101"):
        hip.chip(1)
