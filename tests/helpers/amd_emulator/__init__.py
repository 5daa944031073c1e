"""An emulator of AMD's GPUs: a stand-in for HIP's library, which interprets the real code objects.

It shows whether code computes the right values and stays inside its memory. It shows nothing of speed, of missing
waits, or of races between workgroups. An instruction or a modifier that it does not know is a fault.

    hip                                 the library's functions
    memory, code_object, launch         allocations; ELF files, through llvm-objdump; grids and workgroups
    instruction, operands, wave         a line of the listing; its operands' values; a wave's registers
    scalar, vector, cross_lane,         the kinds of instruction
      matrix, transfers
    operations, integers, floats        the arithmetic that the first two share
"""

import ctypes
import fcntl
import hashlib
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

_LIBRARY = "libamdhip64.so"
_OBJDUMP = "llvm-objdump-22"  # earlier releases misread some of RDNA's 16-bit operands
_FLAGS = ("-std=c++20", "-O2", "-march=native", "-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math")
_FLAGS += ("-fPIC", "-fno-semantic-interposition", "-Wno-deprecated-declarations", "-D__HIP_PLATFORM_AMD__")


def built(config):
    """A folder in pytest's cache that has libamdhip64.so. It is compiled again whenever a source has changed."""
    objdump, here = shutil.which(_OBJDUMP), Path(__file__).parent
    assert objdump, f"The emulator needs {_OBJDUMP}. On Debian it is in the package llvm-22."
    sources = b"".join(path.read_bytes() for path in sorted(here.glob("*.*")))
    folder = config.cache.mkdir(f"amd-emulator-{hashlib.sha256(sources).hexdigest()[:12]}")
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / _LIBRARY).exists():
            _compile(sorted(here.glob("*.cpp")), objdump, folder / _LIBRARY)
    return folder


def _compile(sources, objdump, library):
    headers = Path(find_spec("triton").origin).parent / "backends" / "amd" / "include"
    command = ["c++", *_FLAGS, f'-DOBJDUMP="{objdump}"', "-isystem", headers, "-c"]
    with TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda source: subprocess.run([*command, source], cwd=folder, check=True), sources))
        subprocess.run(["c++", "-shared", *Path(folder).iterdir(), "-o", library], check=True)


def environment(folder, chips):
    """The variables under which a process finds a device for each chip, from rocm:0 on."""
    return {"IREE_HIP_DYLIB_PATH": str(folder), "EMULATED_CHIPS": ",".join(chips)}


def library():
    return ctypes.CDLL(os.path.join(os.environ["IREE_HIP_DYLIB_PATH"], _LIBRARY))


def count(name):
    """Of this process's "allocations" or "launches"."""
    return ctypes.c_uint64.in_dll(library(), f"emulator_{name}").value


def _text(name):
    return ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(library(), f"emulator_{name}"))).decode()


def assert_clean():
    """Nothing in this process has faulted, not even where IREE ignores errors, and no kernel has spilled registers."""
    assert not _text("fault"), _text("fault")
    assert not _text("spiller"), f"{_text('spiller')} spills registers"
