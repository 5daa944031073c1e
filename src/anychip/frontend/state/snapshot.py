"""All that a model's Python code can remember between calls: attributes, containers, closures and globals."""

import argparse
import functools
import itertools
import sys
import types
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

NUMBERS = (bool, int, float)
_PLAIN = (*NUMBERS, str, bytes, type(None))
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"_forward_hooks", "_forward_pre_hooks"}
_OURS = ("torch", "anychip")
_SMALL = 1 << 16  # elements of an array whose values are compared


@dataclass(frozen=True)
class Slot:
    """A place that holds a value. A tuple is one value."""

    holder: Any  # a dict, a list, a deque, or an object such as a closure's cell or a class
    key: Any
    value: Any
    is_registered: bool = False  # as a parameter or a buffer

    def get(self) -> Any:
        if not isinstance(self.holder, dict | list | deque):
            return getattr(self.holder, self.key, None)
        return self.holder.get(self.key) if isinstance(self.holder, dict) else self.holder[self.key]

    def set(self, value: Any) -> None:
        if not isinstance(self.holder, dict | list | deque):
            setattr(self.holder, self.key, value)
        else:
            self.holder[self.key] = value


class Snapshot:
    """The values of a model's Python state at one moment.

    `slots` are named as the model's code would name them, such as `cell.hidden` or `history[0]`.
    """

    def __init__(self, module: nn.Module):
        self.slots: dict[str, Slot] = {}
        self._marks: dict[str, Any] = {}
        self._contents: list[tuple[Any, Any]] = []
        self._shared: list[Slot] = []  # their holders have much else that is not the model's
        modules = list(module.named_modules())
        self._packages = {_package(type(child).__module__) for _, child in modules} - {*_OURS}
        self._seen = {id(child) for _, child in modules}
        self._pending: deque[tuple[str, Any]] = deque()
        for name, child in modules:
            self._module(name, child)
        while self._pending:
            self._open(*self._pending.popleft())

    def changes(self, later: "Snapshot") -> list[str]:
        """The slots that were added, removed, assigned or written to. Export follows writes to registered tensors."""
        names = {**self._marks, **later._marks}
        return [name for name in names if self._marks.get(name, "absent") != later._marks.get(name, "absent")]

    def restore(self) -> None:
        """Puts back what each slot held. That does not undo writes to a tensor."""
        for holder, contents in self._contents:
            if not _holds(holder, contents):
                holder.clear()
                (holder.update if isinstance(holder, dict | set) else holder.extend)(contents)
        for slot in self._shared:
            if slot.get() is not slot.value:
                slot.set(slot.value)

    def _add(self, name: str, slot: Slot) -> None:
        self.slots[name], self._marks[name] = slot, self._mark(name, slot.value, slot.is_registered)

    def _mark(self, name: str, value: Any, is_registered: bool) -> Any:
        """Something that differs once `value` has changed. Other objects are compared by their own slots."""
        if type(value) in (*_PLAIN, itertools.count):
            return repr(value)
        if isinstance(value, Tensor):
            return id(value), 0 if is_registered or value.is_inference() else value._version
        if isinstance(value, tuple):
            return [self._mark(f"{name}[{n}]", item, False) for n, item in enumerate(value)]
        if isinstance(value, np.ndarray | np.generic):
            return value.tobytes() if value.size <= _SMALL else id(value)
        if id(value) not in self._seen:
            self._seen.add(id(value))
            self._pending.append((name, value))
        return len(value) if isinstance(value, set) else type(value).__name__

    def _module(self, name: str, module: nn.Module) -> None:
        prefix = f"{name}." if name else ""
        for registry in (module._parameters, module._buffers):
            if isinstance(registry, dict):
                self._contents.append((registry, dict(registry)))
                for key, tensor in registry.items():
                    self._add(prefix + key, Slot(registry, key, tensor, True))
        self._attributes(prefix, module)

    def _attributes(self, prefix: str, value: Any) -> None:
        attributes = vars(value)
        self._contents.append((attributes, dict(attributes)))
        for key, item in attributes.items():
            if key in ("_forward_hooks", "_forward_pre_hooks"):
                for hook in item.values() if isinstance(item, dict) else ():
                    self._mark(prefix + key, hook, False)
            elif key not in _BOOKKEEPING:
                self._add(f"{prefix}{key}", Slot(attributes, key, item))
        for kind in type(value).__mro__:
            self._mark(kind.__name__, kind, False)

    def _open(self, name: str, value: Any) -> None:
        if isinstance(value, dict):
            self._contents.append((value, dict(value)))
            for key, item in dict.items(value):  # which runs no code of a subclass
                self._add(f"{name}[{key!r}]" if type(key) in _PLAIN else f"{name}[{id(key)}]", Slot(value, key, item))
        elif isinstance(value, list | deque | set):
            self._contents.append((value, items := elements(value)))
            for position, item in enumerate(() if isinstance(value, set) else items):
                self._add(f"{name}[{position}]", Slot(value, position, item))
        elif isinstance(value, nn.Module):
            self._module(name, value)
            for key, child in value.named_children():
                self._mark(f"{name}.{key}", child, False)
        elif isinstance(value, types.MethodType):
            self._mark(name, value.__self__, False)
            self._mark(name, value.__func__, False)
        elif isinstance(value, functools.partial):
            self._mark(name, (value.func, *value.args, *value.keywords.values()), False)
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, type):
            for key, item in list(vars(value).items()) if self._is_models_code(value.__module__) else ():
                if isinstance(item, types.FunctionType | staticmethod | classmethod):
                    self._mark(name, getattr(item, "__func__", item), False)
                elif not key.startswith(("__", "_abc_")) and not hasattr(type(item), "__get__"):
                    self._add_shared(f"{value.__name__}.{key}", Slot(value, key, item))
        elif isinstance(value, types.SimpleNamespace | argparse.Namespace) or self._is_models(type(value).__module__):
            self._fields(f"{name}.", value)

    def _fields(self, prefix: str, value: Any) -> None:
        if isinstance(getattr(value, "__dict__", None), dict):
            self._attributes(prefix, value)
        for kind in type(value).__mro__:
            for key, member in vars(kind).items() if "__slots__" in vars(kind) else ():
                if isinstance(member, types.MemberDescriptorType) and hasattr(value, key):
                    self._add_shared(prefix + key, Slot(value, key, getattr(value, key)))

    def _function(self, function: types.FunctionType) -> None:
        if (wrapped := getattr(function, "__wrapped__", None)) is not None:
            self._mark(function.__name__, wrapped, False)
        scope, code = function.__globals__, function.__code__
        if not self._is_models_code(str(scope.get("__name__"))):
            return
        self._mark(f"the defaults of {function.__name__}", function.__defaults__, False)
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen and is_filled(cell):
                self._seen.add(id(cell))
                self._add_shared(variable, Slot(cell, "cell_contents", cell.cell_contents))
        for variable in _names_in(code):
            item = scope.get(variable, sys)
            imported = callable(item) and getattr(item, "__module__", None) != scope.get("__name__")
            if not isinstance(item, types.ModuleType) and not imported:
                self._add_shared(variable, Slot(scope, variable, item))

    def _add_shared(self, name: str, slot: Slot) -> None:
        while (other := self.slots.get(name)) is not None:
            if other.holder is slot.holder:
                return
            name += "'"
        if not isinstance(slot.holder, type) or not getattr(slot.holder, "_member_map_", None):  # an enum is fixed
            self._shared.append(slot)
            self._add(name, slot)

    def _is_models(self, module: str) -> bool:
        return _package(module) in self._packages or not _is_library(_package(module))

    def _is_models_code(self, module: str) -> bool:
        """Whether a module's globals are the model's state.

        transformers' globals are registries, which fill as they are used.
        """
        return self._is_models(module) and _package(module) != "transformers"


def elements(container: Any) -> list[Any]:
    """Read without running a subclass's code."""
    base: Any = next(kind for kind in (list, deque, set) if isinstance(container, kind))
    return list(base.__iter__(container))


def _package(module: str) -> str:
    return str(module).partition(".")[0]


@functools.cache
def _is_library(package: str) -> bool:
    if package in _OURS or package in sys.stdlib_module_names:
        return True
    file = str(getattr(sys.modules.get(package), "__file__", ""))
    return "site-packages" in file or "dist-packages" in file


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()  # an empty cell is compared without its contents


def _holds(holder: Any, contents: Any) -> bool:
    now, then = ([*x, *x.values()] if isinstance(x, dict) else list(x) for x in (holder, contents))
    return len(now) == len(then) and all(a is b for a, b in zip(now, then, strict=True))
