"""Let IREE find a driver's library on a host that has only its versioned file, as containers do.

IREE 3.14 asks for `libcuda.so` alone. The loader answers with any loaded library that calls itself so, and looks for
symbols in what that one needs. So we load one that holds nothing but those two names.
"""

import ctypes
import os
import struct
import sys
from contextlib import suppress

_LOAD, _DYNAMIC, _STACK, _READ_WRITE = 1, 2, 0x6474E551, 6
_NEEDED, _HASH, _STRINGS, _SYMBOLS, _STRINGS_SIZE, _SYMBOL_SIZE, _SONAME = 1, 4, 5, 6, 10, 11, 14


def provide(name: str, *files: str) -> None:
    """Let the first of `files` that loads answer to `name`, if nothing else does."""
    if sys.platform == "linux" and not _loads(name) and (real := next(filter(_loads, files), None)):
        with suppress(OSError):  # IREE then says that the library is missing
            descriptor = os.memfd_create(name)  # kept open, since the loader also knows a library by its path
            os.write(descriptor, _alias(name, real))
            ctypes.CDLL(f"/proc/self/fd/{descriptor}")


def _loads(name: str) -> bool:
    try:
        return bool(ctypes.CDLL(name))
    except OSError:
        return False


def _alias(name: str, real: str) -> bytes:
    """A 64-bit ELF library: its header, three segments' headers, the dynamic table, and three tables for symbols."""
    with open("/proc/self/exe", "rb") as program:
        identity, _, machine, flags = struct.unpack("<16sHH28xI", program.read(52))
    strings, dynamic = f"\0{name}\0{real}\0".encode(), 64 + 3 * 56
    symbols = dynamic + 8 * 16
    hashes = symbols + 24
    size = hashes + 16 + len(strings)
    table = {_SONAME: 1, _NEEDED: len(name) + 2, _HASH: hashes, _STRINGS: hashes + 16, _SYMBOLS: symbols}
    table |= {_STRINGS_SIZE: len(strings), _SYMBOL_SIZE: 24, 0: 0}
    segments = (_LOAD, 0, size, 1 << 16), (_DYNAMIC, dynamic, 8 * 16, 8), (_STACK, 0, 0, 16)
    return b"".join([
        struct.pack("<16sHHIQQQI6H", identity, 3, machine, 1, 0, 64, 0, flags, 64, 56, 3, 0, 0, 0),
        *(struct.pack("<2I6Q", kind, _READ_WRITE, at, at, at, n, n, step) for kind, at, n, step in segments),
        *(struct.pack("<2Q", *entry) for entry in table.items()),
        bytes(24) + struct.pack("<4I", 1, 1, 0, 0) + strings,
    ])  # fmt: skip
