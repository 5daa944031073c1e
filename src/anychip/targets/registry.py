"""Find backends by name: anychip's own folders first, and then the entry points of installed packages.

The installed packages are searched only for a name that is not one of ours, or for a list of every backend.
"""

import functools
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from anychip.core.target import Target
from anychip.errors import AnychipError, CompileError
from anychip.support.checksums import checksum
from anychip.targets.backend import Backend

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "anychip.backends"
NAME = r"[a-z][a-z0-9_]*"
_RESERVED = ("auto", "all", "none")  # which options use in place of a device
_OPTIONAL = {"npu": "hexagon"}  # the backends in this repository's plugins/, each with its folder


class BackendError(AnychipError):
    """A backend is not installed, or cannot be used as it is installed."""


@functools.cache
def _own() -> dict[str, str]:
    """Our folders' entry points. They are read off the folders, so that a source tree needs no installing."""
    folders = sorted(path.parent.name for path in Path(__file__).parent.glob("*/__init__.py"))
    return {name: f"{__package__}.{name}:{name.capitalize()}Backend" for name in folders}


@functools.cache
def _plugins() -> dict[str, list["EntryPoint"]]:
    from importlib.metadata import entry_points

    found: dict[str, list[EntryPoint]] = {}
    for point in entry_points(group=GROUP):
        if point.value != _own().get(point.name):
            found.setdefault(point.name, []).append(point)
    return found


def _origin(point: "EntryPoint") -> str:
    return point.dist.name if point.dist else point.value


@functools.cache
def _loaded(name: str) -> Backend | str:
    """The backend, or why it cannot be used."""
    if name in _own():
        module, _, kind = _own()[name].partition(":")
        return _checked(name, getattr(import_module(module), kind))
    if not (points := _plugins().get(name)):
        return f"No backend {name!r} is installed. {how_to_install(name) or 'Install the package that provides it.'}"
    if len(points) > 1:
        return f"The packages {' and '.join(sorted(map(_origin, points)))} each have a backend {name}. Uninstall one."
    try:
        return _checked(name, points[0].load())
    except Exception as error:  # a plug-in may fail in any way, and the others must still work
        return f"The backend {name} is broken: {summary(error)}. Upgrade or uninstall {_origin(points[0])}."


def how_to_install(name: str) -> str | None:
    """A sentence, if `name` is one of our own plug-ins and is absent."""
    if name not in _OPTIONAL or is_installed(name):
        return None
    return f"For anychip-{_OPTIONAL[name]}, run this in anychip's folder: pip install ./plugins/{_OPTIONAL[name]}"


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")


@contextmanager
def building(name: str) -> Iterator[None]:
    """The context of a backend's build. A plug-in's own exception becomes a `CompileError` that names its package."""
    try:
        yield
    except Exception as error:
        if isinstance(error, AnychipError) or name in _own():
            raise
        package = _origin(_plugins()[name][0])
        raise CompileError(
            f"The backend {name} failed with {summary(error)}.\nThis is a bug in {package}. Leave that target out."
        ) from error


def _checked(name: str, kind: object) -> Backend:
    if not re.fullmatch(NAME, name) or name in _RESERVED:
        raise ValueError(f"a name has only lower-case letters, digits and _, and is none of {', '.join(_RESERVED)}")
    if not (isinstance(kind, type) and issubclass(kind, Backend)):
        raise TypeError(f"its entry point names {kind!r}, which is no subclass of anychip.extend.Backend")
    made = kind()
    if made.name != name:
        raise ValueError(f"it calls itself {made.name!r}")
    for target in made.targets:
        if not re.fullmatch(rf"{name}(:[a-z0-9_.+-]+)?", target.name):
            raise ValueError(f"its target {target.name!r} is not called {name} or {name}:chip, in lower case")
    return made


def find_backend(name: str) -> Backend | None:
    return found if isinstance(found := _loaded(name), Backend) else None


def backend(name: str) -> Backend:
    """The backend of that name. Raises `BackendError`."""
    if isinstance(found := _loaded(name), str):
        raise BackendError(found)
    return found


def is_installed(name: str) -> bool:
    """Whether something claims the name, even if it is broken."""
    return name in _own() or name in _plugins()


def backend_names() -> list[str]:
    """The names of all that are installed, in the order that "auto" tries them, and then those that are broken."""
    return by_priority({*_own(), *_plugins()})


def by_priority(names: set[str]) -> list[str]:
    def place(name: str) -> tuple[float, str]:
        return -found.priority if (found := find_backend(name)) else float("inf"), name

    return sorted(names, key=place)


def backends() -> list[Backend]:
    """All that work, in the order that "auto" tries them."""
    return [found for name in backend_names() if (found := find_backend(name))]


def identity(name: str) -> str:
    """A value for caches, which changes with the backend's toolchain and with a plug-in's source."""
    found = backend(name)
    if name in _own():  # our own source is in every key
        return found.toolchain
    module = sys.modules[type(found).__module__]
    home = Path(module.__file__ or "")
    files = sorted(home.parent.rglob("*.py")) if module.__package__ else [home]
    return f"{found.toolchain} {checksum(b''.join(file.read_bytes() for file in files))}"


def ignored_plugins() -> list[tuple[str, str]]:
    """Each of our own backends' names that a plug-in claims too, with a sentence that says so."""
    return [
        (name, f"{_origin(point)} has a backend {name}, which is ignored because anychip has its own. Uninstall it.")
        for name, points in _plugins().items()
        if name in _own()
        for point in points
    ]


class _Targets(Mapping[str, Target]):
    """Every target, by name. Looking one up imports only its own backend."""

    def __getitem__(self, name: str) -> Target:
        found = find_backend(name.partition(":")[0])
        for target in found.targets if found else ():
            if target.name == name:
                return target
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return (target.name for each in sorted(backends(), key=lambda each: each.name) for target in each.targets)

    def __len__(self) -> int:
        return sum(len(each.targets) for each in backends())


TARGETS: Mapping[str, Target] = _Targets()
