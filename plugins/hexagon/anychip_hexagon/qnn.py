"""Qualcomm's compiler and runtime, through their plug-in for ONNX Runtime. No other module imports either."""

import ctypes
import functools
import os
import platform
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from anychip import DeviceError
from anychip_hexagon.chips import CHIPS

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads this as it loads

import onnxruntime
import onnxruntime_qnn

VERSION: str = onnxruntime_qnn.build_and_package_info.qnn_version
_HAS_EMULATOR = (platform.system(), platform.machine()) == ("Linux", "x86_64")
_FATAL = 4  # a level of logging. Lesser failures are raised anyway.
_starting = threading.Lock()  # two compiles may run on two threads, and the library has global state


class RejectedError(Exception):
    """The compiler does not take all of a model."""


@functools.cache
def _handles() -> list[Any]:
    """ONNX Runtime's devices for QNN. The host's processor is among them."""
    onnxruntime.disable_telemetry_events()  # in case the program had loaded it already
    name = onnxruntime_qnn.get_ep_name()
    if all(each.ep_name != name for each in onnxruntime.get_ep_devices()):
        onnxruntime.register_execution_provider_library(name, onnxruntime_qnn.get_library_path())
    return [each for each in onnxruntime.get_ep_devices() if each.ep_name == name]


def _npus() -> list[Any]:
    return [each for each in _handles() if each.device.type == onnxruntime.OrtHardwareDeviceType.NPU]


def is_emulated() -> bool:
    """Whether code runs on the emulator, which only the library for x86 Linux has. Raises if it cannot run at all."""
    if _HAS_EMULATOR and _handles():
        return True
    if not _npus():
        raise DeviceError("This machine has no Hexagon NPU, and Qualcomm's emulator needs Linux on x86-64.")
    return False


@functools.cache
def _load_emulator() -> None:
    """QNN 2.51's emulator greets on standard output as it loads, which would spoil a program's own, such as JSON."""
    with suppress(OSError), os.fdopen(os.dup(1), "wb") as output:  # a program may have no standard output
        os.dup2(2, 1)
        try:
            ctypes.CDLL(onnxruntime_qnn.get_qnn_htp_path())
            ctypes.CDLL(None).fflush(None)
        finally:
            os.dup2(output.fileno(), 1)


def session(model: bytes, target: str, settings: dict[str, str] | None = None) -> Any:
    """An `InferenceSession` that runs every node on the NPU, or raises."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _FATAL, 1
    # Its optimiser would compute some nodes on the CPU, and fuse others into those that the rules avoid.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in {"session.disable_cpu_ep_fallback": "1", **(settings or {})}.items():
        options.add_session_config_entry(key, value)
    provider = {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "enable_htp_fp16_precision": "1", **CHIPS[target]}
    with _starting:
        if _HAS_EMULATOR:
            _load_emulator()
        options.add_provider_for_devices((_npus() or _handles())[:1], provider)
        # By default, Python's wrapper answers a failure by starting again on the CPU.
        return onnxruntime.InferenceSession(model, options, enable_fallback=False)


def compile_context(model: bytes, target: str) -> bytes:
    """A model that holds the NPU's code for `model`, and that `session` loads without compiling."""
    with tempfile.TemporaryDirectory(prefix="anychip-") as folder:
        path = Path(folder, "context.onnx")
        settings = {"ep.context_enable": "1", "ep.context_embed_mode": "1", "ep.context_file_path": str(path)}
        try:
            session(model, target, settings)
        except Exception as error:  # ONNX Runtime's exceptions have no base of their own
            raise RejectedError(str(error).strip().partition("\n")[0].rstrip(".")) from error
        return path.read_bytes()
