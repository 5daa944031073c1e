"""Writes that torch.export drops: through `.data`, and by assigning to a submodule's buffer or to any attribute."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from anychip.errors import RefusalError
from anychip.frontend.state.snapshot import Snapshot

_DATA = vars(torch._C.TensorBase)["data"]


def fits(old: Any, new: Any) -> bool:
    """Whether `old` can hold the value of `new`."""
    if not isinstance(old, Tensor) or not isinstance(new, Tensor) or old.ndim != new.ndim:
        return False
    alike = old.dtype == new.dtype or (old.is_floating_point() and new.is_floating_point())
    return alike and statically_known_true(sym_eq(tuple(old.shape), tuple(new.shape)))


def _is_followed(name: str, before: Snapshot, after: Snapshot) -> bool:
    """Whether `WriteTracker` makes the change to this slot a mutation in the graph."""
    old, new = before.slots.get(name), after.slots.get(name)
    return bool(old and new and old.is_registered and fits(old.value, new.value))


class WriteTracker(TorchFunctionMode):
    """A function mode that makes them writes in place where that means the same.

    `hidden` names the slots whose change is another.
    """

    def __init__(self) -> None:
        super().__init__()
        self.hidden: list[str] = []
        self._assigned: dict[int, tuple[Tensor, Tensor]] = {}  # a tensor, and its `.data` from now on
        self._before: Snapshot | None = None
        self._tied: list[tuple[list[str], Tensor, int]] = []  # a buffer's names, itself and its version

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        on_data = name in ("__get__", "__set__") and func.__self__ is _DATA
        if on_data and name == "__set__":
            self._assigned[id(args[0])] = args[0], self._current(args[1]).detach()
            return None
        if self._assigned:
            args, kwargs = pytree.tree_map_only(Tensor, self._current, (args, kwargs))
        if on_data:
            return args[0].detach()
        return func(*args, **kwargs or {})

    @contextmanager
    def watching(self, module: nn.Module) -> Iterator[None]:
        entry = module.register_forward_pre_hook(self._enter, prepend=True)
        with entry, module.register_forward_hook(self._leave, with_kwargs=True), self:
            yield

    def _current(self, tensor: Tensor) -> Tensor:
        return self._assigned.get(id(tensor), (tensor, tensor))[1]

    def _enter(self, module: nn.Module, args: Any) -> None:
        self._before, names = Snapshot(module), defaultdict[Tensor, list[str]](list)
        for name, tensor in module.named_buffers(remove_duplicate=False):
            names[tensor].append(name)
        self._tied = [(its, x, x._version) for x, its in names.items() if len(its) > 1 and not x.is_inference()]

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> Any:
        result = self._commit(module, args, kwargs, result)
        for names, tensor, version in self._tied:
            if tensor._version != version:
                raise RefusalError(
                    f"The model changes {names[0]}, which is the same tensor as {names[1]}.\nRegister it once."
                )
        return result

    def _commit(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> Any:
        before, after = self._before, Snapshot(module)
        assert before is not None
        # A recurrent layer lists its weights anew when export replaces them.
        changes = [name for name in before.changes(after) if "_flat_weight" not in name]
        followed = [name for name in changes if _is_followed(name, before, after)]
        self.hidden = [name for name in changes if name not in followed]
        if not followed and not self._assigned:
            return result
        # Each is read before any is written, since one may be another's old value.
        result = pytree.tree_map_only(Tensor, torch.clone, result)
        due = [(before.slots[name].value, after.slots[name].value.clone()) for name in followed]
        assigned, self._assigned = self._assigned, {}
        held = {name: slot.value for name, slot in before.slots.items()} | {"an input": (args, kwargs)}
        for name, value in held.items():
            for tensor in pytree.tree_leaves(value) if isinstance(value, Tensor | tuple) else ():
                if (pair := assigned.pop(id(tensor), None)) is None or name in followed:
                    continue
                if not fits(*pair):
                    raise RefusalError(
                        f"The model gives {name} another shape or type through .data, which a compiled model cannot"
                        " follow. Keep a tensor of a fixed shape, or pass it as an input and return its new value."
                    )
                due.append((tensor, pair[1].clone()))
                if name in before.slots and not before.slots[name].is_registered:
                    self.hidden.append(name)
        for old, new in due:
            old.detach().copy_(new)
        for name, (old, new) in zip(followed, due, strict=False):
            slot = after.slots[name]
            if slot.holder is module._buffers:
                # Export ends the graph by copying into such a buffer what was last assigned to it. That must not be
                # an input or another buffer, which may have changed by then.
                setattr(module, slot.key, new)
            slot.set(old)
        return result
