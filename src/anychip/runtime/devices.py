"""Find the devices of this machine, and choose one for an artifact."""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import iree.runtime as rt
from iree.runtime import _binding

from anychip.artifact import Artifact
from anychip.artifact.manifest import Entry, Module
from anychip.errors import DeviceError, MismatchError
from anychip.runtime import cuda, forks, hardware, libraries
from anychip.support.progress import log
from anychip.targets import Target

T = TypeVar("T")
# In the order that "auto" tries them.
_DRIVERS = {"cuda": "cuda", "rocm": "hip", "metal": "metal", "vulkan": "vulkan", "cpu": "local-task"}
_ADVICE = {
    "cuda": "Install NVIDIA's driver.",
    "rocm": "Install ROCm's HIP runtime.",
    "metal": "Metal needs macOS.",
    "vulkan": "Install the Vulkan loader (libvulkan1) and a Vulkan 1.3 driver; mesa-vulkan-drivers has one for CPUs.",
}
BACKENDS = tuple(_DRIVERS)

_binding.disable_leak_checker()  # devices are kept until exit, since results may point into their memory


@dataclass(frozen=True)
class Device:
    backend: str
    ordinal: int
    description: str  # with the driver's version: a check on one description stands for the others like it
    features: frozenset[str]
    emulated: bool = False  # a GPU interface that runs on the CPU

    @property
    def name(self) -> str:
        return "cpu" if self.backend == "cpu" else f"{self.backend}:{self.ordinal}"

    @property
    def most_steps(self) -> int:
        """That the loops of one thread may take together, or 0 for no limit."""
        return 65_535 if self.backend == "vulkan" and "llvmpipe" in self.description else 0

    def __str__(self) -> str:
        return f"{self.name} ({self.description})"

    def free_bytes(self) -> int:
        """Of memory that is this GPU's alone, or 0 if it has none or does not tell."""
        if self.backend == "vulkan" and not self.emulated:
            return hardware.vulkan_free_bytes(self.description)
        ask = {"cuda": cuda.free_bytes, "rocm": hardware.rocm_free_bytes}.get(self.backend)
        return ask(self.ordinal) if ask else 0

    def largest_buffer(self) -> int:
        """In bytes. Past it, a shader reads zeros or wraps around, and nothing says so."""
        if self.backend == "vulkan" and not self.emulated:  # lavapipe states too little, and refuses what is too much
            return hardware.vulkan_largest_buffer(self.description)
        return (1 << 32) - 1 if self.backend in ("vulkan", "metal") else sys.maxsize

    def check_size(self, size: int, what: str) -> None:
        if size > (most := self.largest_buffer()):
            raise DeviceError(
                f"{what} would take {size:,} bytes, and a buffer on {self} holds at most {most:,}."
                " Use smaller inputs, a narrower dtype, or another device."
            )

    def runs(self, code: Module | Target) -> bool:
        return code.backend == self.backend and self.features.issuperset(code.requires)

    def best_module(self, entry: Entry) -> Module | None:
        runnable = filter(self.runs, entry.modules)
        return max(runnable, key=lambda module: module.rank, default=None)


@functools.cache
def driver_of(backend: str) -> Any:
    libraries.provide(backend)
    if backend == "cuda":
        # Stream-ordered allocations cannot be exported through DLPack.
        rt.flags.parse_flags("--cuda_async_allocations=false")
    driver = _binding.create_hal_driver(_DRIVERS[backend])
    forks.in_child(lambda: forks.leak(driver))
    return driver


forks.in_child(driver_of.cache_clear)


@functools.cache
def find(backend: str) -> tuple[Device, ...] | str:
    """The backend's devices, or why it has none."""
    if backend == "cpu":
        return (Device("cpu", 0, *hardware.cpu()),)
    if _DRIVERS[backend] not in rt.HalDriver.query():
        return f"This build of IREE's runtime has no {backend} driver. {_ADVICE[backend]}"
    try:
        driver = driver_of(backend)
        found = tuple(_describe(backend, n, info, driver) for n, info in enumerate(driver.query_available_devices()))
    except (RuntimeError, ValueError, OSError) as error:
        return f"{brief(error).partition(';')[0]}. {_ADVICE[backend]}"
    return found or f"The driver reports no device. {_ADVICE[backend]}"


def usable(backend: str) -> tuple[Device, ...]:
    return () if isinstance(found := find(backend), str) else found


def path(device: Device) -> str:
    """By which IREE's command-line tools know a GPU."""
    return str(driver_of(device.backend).query_available_devices()[device.ordinal]["path"])


def brief(error: Exception) -> str:
    """IREE's message without its source position, its status code and its trail of calls."""
    line = str(error).strip().partition("\n")[0]
    line = re.sub(r"; while (invoking|calling) .*", "", line)
    line = re.sub(r"^.*?:\d+: ([A-Z_]+; )?", "", line).rstrip(": ")
    return line if len(line) <= 300 else f"{line[:300]}..."


def _describe(backend: str, ordinal: int, info: dict[str, Any], driver: Any) -> Device:
    if backend in ("cuda", "rocm"):
        details, features = (cuda.describe if backend == "cuda" else hardware.rocm)(ordinal)
        return Device(backend, ordinal, f"{info['name']}, {details}", features)
    report = driver.dump_device_info(info["device_id"])
    features = frozenset(re.findall(r"(\w+)=yes", report))
    features |= hardware.vulkan(info["name"]) if backend == "vulkan" else frozenset()
    return Device(backend, ordinal, info["name"], features, emulated="\ntype: cpu" in report)


def candidates(artifact: Artifact, entry: Entry, request: str) -> list[tuple[Device, Module]]:
    """The devices that match `request` and have what the entry's code needs, best first. Never empty."""
    match = re.fullmatch(r"([a-z]+)(?::(\d+))?", str(request).strip().lower())
    if match is None or match[1] not in ("auto", *BACKENDS):
        raise DeviceError(f"There is no device {request!r}. Use auto, or one of {', '.join(BACKENDS)}, as in cuda:1.")
    built = [backend for backend in BACKENDS if any(module.backend == backend for module in entry.modules)]
    if match[1] not in ("auto", *built):
        raise DeviceError(
            f"{artifact} has code for {', '.join(entry.targets)}, but none for {match[1]}."
            f" Add it with `anychip compile {artifact.path or 'FILE'} -t {match[1]} -o FILE`."
        )
    backends = built if match[1] == "auto" else [match[1]]
    verdicts = [verdict for backend in backends for verdict in _consider(entry, backend, match[2])]
    usable = [verdict for verdict in verdicts if not isinstance(verdict, str)]
    if not usable:
        raise DeviceError(f"No device here can run {artifact}.\n" + "\n".join(map(str, verdicts)))
    return sorted(usable, key=lambda pair: pair[0].emulated)


def first_that_works(options: list[tuple[Device, Module]], request: str, start: Callable[[Device, Module], T]) -> T:
    """Only "auto" goes on to the next of the `candidates`."""
    *others, last = options if str(request).strip().lower() == "auto" else options[:1]
    for option in others:
        try:
            return start(*option)
        except (DeviceError, MismatchError) as error:
            log.warning("Passing over %s. %s", option[0].name, error)
    return start(*last)


def _consider(entry: Entry, backend: str, ordinal: str | None) -> Iterator[tuple[Device, Module] | str]:
    devices = find(backend)
    if isinstance(devices, str):
        yield f"{backend}: {devices}"
        return
    if ordinal is not None and int(ordinal) >= len(devices):
        yield f"{backend}:{ordinal}: there is only {', '.join(map(str, devices))}."
    for device in devices if ordinal is None else devices[int(ordinal) :][:1]:
        if module := device.best_module(entry):
            yield device, module
            continue
        modules = [module for module in entry.modules if module.backend == backend]
        needs = "; ".join(f"{m.target} needs {', '.join(sorted({*m.requires} - device.features))}" for m in modules)
        yield f"{device}: {needs}. Add a target for this device with `anychip compile FILE -t TARGET`."


def check_threads(threads: object) -> None:
    if threads is not None and (not isinstance(threads, int) or not 1 <= threads <= 64):
        raise DeviceError(f"threads must be a whole number from 1 to 64, not {threads!r}.")
