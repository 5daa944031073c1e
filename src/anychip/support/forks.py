"""Tell objects that the process has forked.

A child inherits devices without their threads. To use one hangs, and so does freeing it, even at exit.
"""

import ctypes
import os
import weakref
from collections.abc import Callable
from typing import Protocol


class ForkAware(Protocol):
    """An object that is told when the process forks."""

    def forked(self) -> None:
        """Called in the child, while that has one thread."""


_heirs: weakref.WeakSet[ForkAware] = weakref.WeakSet()
watch = _heirs.add


def leak(thing: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def in_child(action: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def skip_exit_handlers() -> None:
    """Have this child end without the C exit handlers that it has inherited, where glibc allows that.

    Mesa's handler joins the parent's threads, whose handles the child's own threads may have been given since.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def _tell_heirs() -> None:
    for heir in list(_heirs):
        heir.forked()


in_child(_tell_heirs)
