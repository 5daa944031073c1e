"""Keep daemon threads out of IREE once the interpreter ends. Python kills them there, which aborts the process."""

import atexit
import time
from threading import get_ident

from anychip.support import forks

_inside: list[int] = []  # the thread of each `enter` that has not left
_ending: list[int] = []  # the thread that ends the interpreter, once it does


def enter() -> None:
    _inside.append(get_ident())
    if _ending and get_ident() not in _ending:
        leave()
        raise SystemExit  # which ends a thread without a word


def leave() -> None:
    _inside.remove(get_ident())


class _Gate:
    """An object that shuts daemon threads out when it is freed.

    `atexit` drops its arguments when every handler has run, and those may still need a daemon's help.
    """

    def __del__(self) -> None:
        _ending.append(get_ident())
        while {*_inside} - {*_ending}:  # Ctrl-C may have kept this thread from leaving
            time.sleep(0.001)


def _forget_others() -> None:
    _inside[:] = [thread for thread in _inside if thread == get_ident()]


atexit.register(id, _Gate())
forks.in_child(_forget_others)
