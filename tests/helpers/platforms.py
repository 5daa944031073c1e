"""Make this process look like macOS or Windows: Linux's own calls are gone, and stand-ins give the system's.

It cannot be undone, so it is for a process of its own. The stand-ins behave as the systems' documentation says.
"""

import asyncio
import ctypes
import errno
import mmap
import os
import platform
import resource
import signal
import socket
import subprocess
import sys
import sysconfig
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

AVAILABLE_BYTES, STACK_BYTES, OPEN_MAX = 3 << 30, 8 << 20, 10240
_LIBRARIES = "iree.runtime tokenizers safetensors PIL.Image starlette.applications pydantic prometheus_client"
_LIBRARIES += " uvicorn uvicorn.loops.auto uvloop"
_ONLY_LINUX = "O_TMPFILE memfd_create getxattr setxattr sched_getaffinity sched_setaffinity sched_getscheduler"
_ONLY_LINUX += " sched_setscheduler sched_param SCHED_BATCH posix_fadvise pipe2"
_ONLY_POSIX = "pread preadv pwrite fchown chown fchmod fork register_at_fork sched_yield getuid getpriority killpg"


def run(system, code, *arguments):
    """What `code` prints in a process that pretends before it imports anychip."""
    done = subprocess.run(command(system, code, *arguments), capture_output=True, text=True, timeout=120)
    assert not done.returncode, done.stderr
    return done.stdout


def command(system, code, *arguments):
    start = f"import sys; sys.path[:] = {sys.path}; from helpers import platforms; platforms.pretend({system!r})"
    return [sys.executable, "-c", f"{start}\n{code}", *map(str, arguments)]


def pretend(system):
    for name in _LIBRARIES.split():  # they are Linux's builds, and must still know that
        import_module(name)
    machine = platform.machine()
    sysconfig.get_config_vars()
    sys.addaudithook(_hide_reports)
    _remove(os, _ONLY_LINUX)
    sys.modules["psutil"] = SimpleNamespace(virtual_memory=lambda: SimpleNamespace(available=AVAILABLE_BYTES))
    sys.platform = system
    _as_macos() if system == "darwin" else _as_windows(machine)


def _remove(module, names):
    for name in names.split():
        vars(module).pop(name, None)


def _hide_reports(event, arguments):
    if event in ("open", "os.listdir", "os.scandir", "os.link") and str(arguments[0]).startswith(("/proc", "/sys")):
        raise FileNotFoundError(errno.ENOENT, "No such file or directory")


def libsystem(values):
    """macOS's C library, where `sysctlbyname` has these `values`."""

    def sysctlbyname(key, target, size, new, new_size):
        if (value := values.get(key.decode())) is None:
            return -1
        target[: len(value)], size.contents.value = value, len(value)
        return 0

    stack = mock.Mock(return_value=STACK_BYTES)
    return SimpleNamespace(sysctlbyname=sysctlbyname, pthread_self=lambda: 1, pthread_get_stacksize_np=stack)


def _load_only(process):
    def load(name, *_, **__):
        if name is not None or process is None:
            raise OSError(f"{name} was not found")
        return process

    ctypes.CDLL = ctypes.PyDLL = load


def _as_macos():
    _load_only(libsystem({"machdep.cpu.brand_string": b"Intel(R) Core(TM) i9-9980HK\0"}))
    limits = [256, resource.RLIM_INFINITY]

    def setrlimit(_, wanted):
        if not 0 <= wanted[0] <= OPEN_MAX:
            raise ValueError("current limit exceeds maximum limit")
        limits[:] = wanted

    resource.getrlimit, resource.setrlimit = lambda _: tuple(limits), setrlimit


class Kernel32:
    """Windows's rule for files: one that is open cannot be renamed or deleted, unless it was opened to allow that."""

    def __init__(self):
        self._sharing, self._rename, self.error, self.fails_midway = set(), os.rename, 0, False
        self.ReOpenFile = mock.Mock(side_effect=self._reopen)

    def _reopen(self, handle, access, sharing, flags):
        made = os.dup(handle)
        self._sharing |= {made} if sharing & 4 else set()
        return made

    @staticmethod
    def _holders(path):
        def holds(descriptor):
            try:
                return os.path.samestat(os.fstat(descriptor), os.stat(path))
            except OSError:
                return False

        return set(filter(holds, range(3, 256)))

    def move(self, source, target):
        """`os.replace`, which refuses any open target."""
        if self._holders(source) - self._sharing or self._holders(target):
            raise PermissionError(errno.EACCES, "Access is denied")
        self._rename(source, target)

    def ReplaceFileW(self, replaced, replacement, backup, flags, exclude, reserved):
        if self._holders(replaced) - self._sharing or self._holders(replacement):
            self.error = 32  # ERROR_SHARING_VIOLATION
            return 0
        self._rename(replaced, backup)
        if self.fails_midway:
            self.error = 1177  # ERROR_UNABLE_TO_MOVE_REPLACEMENT_2
            return 0
        self._rename(replacement, replaced)
        return 1


def _as_windows(machine):
    _load_only(None)
    _remove(os, _ONLY_POSIX)
    _remove(mmap, "MADV_DONTNEED PROT_READ MAP_SHARED")
    _remove(signal, "SIGKILL SIGHUP SIGALRM SIGPIPE pthread_sigmask")
    sys.modules.update(dict.fromkeys(("resource", "fcntl", "pwd", "grp", "termios")))
    sys.modules["msvcrt"] = SimpleNamespace(get_osfhandle=int, open_osfhandle=lambda handle, flags: handle)
    sysconfig.get_platform = lambda: "win-" + {"x86_64": "amd64", "aarch64": "arm64"}[machine]
    platform.processor = lambda: "AMD64 Family 26 Model 68"
    asyncio.ProactorEventLoop = asyncio.SelectorEventLoop
    kernel = Kernel32()
    os.replace = kernel.move
    ctypes.WinDLL, ctypes.get_last_error = lambda name, use_last_error: kernel, lambda: kernel.error
    ctypes.WinError = lambda code: OSError(errno.EACCES, f"Windows error {code}")
    # Linux's SO_REUSEPORT is Windows's SO_REUSEADDR: a second server may bind the port. Its default is exclusive.
    socket.SO_REUSEADDR, socket.SO_EXCLUSIVEADDRUSE = socket.SO_REUSEPORT, socket.SO_KEEPALIVE
