"""Dry runs: call a copy of a model eagerly, and watch what each call changes in Python and where that flows."""

import warnings
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from anychip.errors import AnychipError, CompileError, RefusalError
from anychip.frontend.exporting.examples import Examples
from anychip.frontend.fx import origins
from anychip.frontend.module.copying import named_tensors, private_copy
from anychip.frontend.module.methods import turn_to
from anychip.frontend.state.counters import as_number, following
from anychip.frontend.state.lifting import as_tensor
from anychip.frontend.state.snapshot import NUMBERS, Snapshot
from anychip.frontend.state.taint import Taint
from anychip.frontend.state.writes import WriteTracker

INPUT, RESULT = "(an input)", "(a result)"
_MAX_CALLS = 64
_LOOKS = ("__len__", "__iter__", "__reversed__", "__getitem__", "__contains__", "__add__")
_DICT_LOOKS = ("__len__", "__getitem__", "__contains__", "get", "keys", "values", "items")


def refusal(names: Collection[str], reason: str) -> RefusalError:
    return RefusalError(
        f"The model keeps state in {', '.join(list(names)[:4])}: {reason}.\nKeep it in a tensor of a fixed shape that"
        " only tensor ops read, or pass it as an input and return its new value."
    )


@dataclass(frozen=True)
class CallEffects:
    """The results of one call, and the slots that it changed."""

    results: Any
    changed: list[str]
    added: list[str]
    written: list[str]  # in place, which export takes only for a buffer
    values: dict[str, Any]  # of the slots that were watched or changed, afterwards
    sources: dict[str, frozenset[str]]  # the slots whose old values each of those, and `RESULT`, is computed from

    def value(self, name: str) -> Any:
        return self.values.get(name)


def changed_in(calls: list[CallEffects]) -> list[str]:
    return [*dict.fromkeys(name for call in calls for name in call.changed)]


class DryRun:
    """A copy of a model, whose calls are watched for changes to Python state."""

    def __init__(self, module: nn.Module, example: Examples):
        self.has_weights = not any(tensor.is_meta for _, tensor in named_tensors(module))
        self.module = private_copy(module, lambda _, tensor: _stand_in(tensor))
        self.start, self.taint, self._example = Snapshot(self.module), Taint(), example.unrounded
        self._written: list[Tensor] = []  # the buffers that the last call wrote to, which may hold earlier inputs

    def turn_to(self, method: str, example: Examples) -> None:
        """Later calls run that method."""
        turn_to(self.module, method)
        self._example = example.unrounded

    def forget(self, kept: Collection[str]) -> None:
        """Puts back what each slot held at first, but for those that are `kept`."""
        slots = Snapshot(self.module).slots
        self.start.restore()
        for name in slots.keys() & set(kept):
            slots[name].set(slots[name].value)

    def until_settled(self, suspects: Collection[str]) -> list[CallEffects]:
        """Make two calls or more, until one changes no further slot. In a delay line, each call reaches one more."""
        try:
            calls = [self.call(suspects)]
        except AnychipError:
            raise
        except Exception as error:
            raise CompileError(
                f"The model fails in PyTorch on the example inputs {origins.of_error(error, self.module)}: {error}"
            ) from error
        for _ in range(_MAX_CALLS):
            changed = changed_in(calls)
            try:
                calls.append(last := self.call(changed))
            except Exception as error:
                raise refusal(changed, f"a later call fails with {error!r:.100}") from error
            if {*last.changed} <= {*changed, *last.added}:
                return calls
        raise refusal(changed, "each call changes a further part of it")

    def call(self, watched: Collection[str]) -> CallEffects:
        before, writes, taint = Snapshot(self.module), WriteTracker(), self.taint
        random = torch.Generator().manual_seed(0)
        args, kwargs = pytree.tree_map_only(Tensor, lambda x: nonzero_copy(x, random), self._example)
        registered = [slot.value for slot in before.slots.values() if slot.is_registered]
        versions = [_version(tensor) for tensor in registered]
        taint.forget()
        taint.add((args, kwargs, self._written), [INPUT])
        for name in before.slots.keys() & set(watched):
            taint.add(before.slots[name].value, [name])
        inputs = pytree.tree_leaves((args, kwargs))
        with torch.no_grad(), torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
            torch.default_generator.manual_seed(0)
            with following(self.module), writes.watching(self.module), taint:
                results = pytree.tree_leaves(self.module(*args, **kwargs))
        after = Snapshot(self.module)
        changed = before.changes(after)
        added = [name for name in changed if name not in before.slots]
        kept = [name for name in changed if name in before.slots and name in after.slots]
        in_place = [name for name in kept if before.slots[name].value is after.slots[name].value]
        in_place = [name for name in in_place if isinstance(after.slots[name].value, Tensor | tuple)]
        self._written = written = [x for x, old in zip(registered, versions, strict=True) if _version(x) != old]
        values = {name: after.slots[name].value for name in {*watched, *changed} if name in after.slots}
        sources = {name: taint.of(value) for name, value in values.items() if isinstance(value, Tensor | tuple)}
        sources[RESULT] = taint.of((results, inputs, written))
        values = {name: _copy(value) for name, value in values.items()}
        return CallEffects(_copy([*results, *inputs]), changed, added, in_place, values, sources)

    def call_within(self, mode: AbstractContextManager[Any]) -> None:
        """A call as PyTorch makes it, in which an assignment copies nothing."""
        args, kwargs = pytree.tree_map_only(Tensor, torch.clone, self._example)
        with torch.no_grad(), torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"), self.taint, mode:
            self.module(*args, **kwargs)

    def flows(self, changed: list[str], moving: list[str], calls: list[CallEffects]) -> set[tuple[str, str]]:
        """Each slot with one computed from it. Counters become tensors for a call, and growing containers spies."""
        slots, read, last = Snapshot(self.module).slots, list[str](), calls[-1]
        counters = [name for name in moving if name in slots and type(slots[name].value) in NUMBERS]
        added = [slots[name].holder for name in last.added]
        growing = [
            name
            for name, slot in slots.items()
            if type(slot.value) in (list, deque, dict) and any(slot.value is holder for holder in added)
        ]
        if arrays := [name for name in moving if isinstance(last.value(name), np.ndarray | np.generic)]:
            raise refusal(arrays, "NumPy changes it from call to call")
        if counts := [name for name in last.changed if isinstance(last.value(name), count)]:
            raise refusal(counts, "Python counts with it")
        seen = [{name: labels & {INPUT} for name, labels in calls[0].sources.items()}, last.sources]
        if counters or growing:
            for name in counters:
                slots[name].set(as_number(as_tensor(slots[name].value)))
            for name in growing:
                slots[name].set(_spy(slots[name].value, name, read))
            try:
                seen.append(self.call(changed).sources)
            except Exception as error:
                raise refusal([*counters, *growing], "Python computes with it, and it changes at each call") from error
        if read:
            raise refusal(dict.fromkeys(read), "it grows with each call")
        if decisive := [name for name in moving if name in self.taint.read_by_python]:
            raise refusal(decisive, "Python decides or slices by its value, which changes from call to call")
        return {(source, name) for sources in seen for name, labels in sources.items() for source in labels}


@contextmanager
def dry_running(module: nn.Module, example: Examples) -> Iterator[DryRun]:
    """A `DryRun` that is undone afterwards, since closures, globals and the parameters' memory are the user's."""
    dry = DryRun(module, example)
    try:
        yield dry
    finally:
        dry.start.restore()
        dry.taint.undo_writes()


def _spy(container: Any, name: str, read: list[str]) -> Any:
    """A copy that adds `name` to `read` at each look at its length or its contents."""
    base = type(container)

    def reporting(method: str) -> Any:
        def look(*args: Any) -> Any:
            read.append(name)
            return getattr(base, method)(*args)

        return look

    looks = _DICT_LOOKS if base is dict else _LOOKS
    kind = type(base.__name__, (base,), {method: reporting(method) for method in looks})
    return kind(container, container.maxlen) if base is deque else kind(container)


def _stand_in(tensor: Tensor) -> Tensor:
    """The tensor on the CPU. A meta tensor becomes one number, repeated."""
    return torch.full((), 0.01).to(tensor.dtype).expand(tensor.shape) if tensor.is_meta else tensor.cpu()


def nonzero_copy(x: Tensor, random: torch.Generator) -> Tensor:
    """A copy of an input. Zeros would hide whether state starts as zeros or as the first input."""
    return torch.rand(x.shape, generator=random).to(x.dtype) if x.is_floating_point() and not x.any() else x.clone()


def _version(tensor: Tensor | None) -> int:
    return 0 if tensor is None or tensor.is_inference() else tensor._version


def kind_of(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.dtype, leaf.shape
    return type(leaf) if type(leaf) in NUMBERS else None


def _copy(value: Any) -> Any:
    return pytree.tree_map_only(np.ndarray, np.copy, pytree.tree_map_only(Tensor, torch.clone, value))


def same_values(first: Any, second: Any) -> bool:
    """Whether two values are equal.

    Other objects than tensors, arrays, numbers and strings are compared by their own slots.
    """

    def same(a: Any, b: Any) -> bool:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            if kind_of(a) != kind_of(b) or not a.numel():
                return bool(kind_of(a) == kind_of(b))
            noise = 1e-5 * float(a.nan_to_num(0, 0, 0).abs().double().mean()) if a.is_floating_point() else 0
            return torch.allclose(a, b, 1e-5 if noise else 0, noise, equal_nan=True)
        if isinstance(a, (np.ndarray, np.generic, str, *NUMBERS)):
            return type(a) is type(b) and np.array_equal(a, b)
        return type(a) is type(b)

    ours, theirs = pytree.tree_leaves(first), pytree.tree_leaves(second)
    return len(ours) == len(theirs) and all(map(same, ours, theirs))
