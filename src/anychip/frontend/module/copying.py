"""Work on a copy of the user's module, so that nothing we do can change it."""

import copy
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from anychip.frontend.state.snapshot import is_filled
from anychip.frontend.state.taint import written_by

OWN_CALL = "_own_call"  # the attribute in which a copy that runs another method keeps its `forward` and its hooks
_MODES = ("train", "eval")


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, buffers and plain tensor attributes, under every name that each has."""
    for prefix, child in module.named_modules(remove_duplicate=False):
        for name, value in {**child._parameters, **child._buffers, **vars(child)}.items():
            if isinstance(value, Tensor):
                yield f"{prefix}.{name}" if prefix else name, value


def private_copy(module: nn.Module, convert: Callable[[str, Tensor], Tensor] = lambda _, tensor: tensor) -> nn.Module:
    """A copy whose tensors are `convert` of the original's. Parameters share storage where they can.

    If `module` is in training mode, all flags are cleared. Otherwise a part that is in training mode stays so.
    """
    twin = _twin(module, convert)
    for child in twin.modules() if module.training else ():
        child.training = False
    return twin


def in_eval_mode(module: nn.Module) -> nn.Module:
    """`module`, or a copy that has had `eval()` if that does more than clear flags, such as merging an adapter."""
    if not module.training or not any(map(_overrides_mode, module.modules())):
        return module
    twin = _twin(module, lambda _, tensor: tensor)
    try:
        with _ReadOnly(module):
            _evaluate(twin)
    except _WriteDetected:
        twin = _twin(module, lambda _, tensor: tensor.clone())
        _evaluate(twin)
    twin.training = False
    return twin


def _overrides_mode(module: nn.Module) -> bool:
    return any(getattr(getattr(module, name), "__func__", None) is not getattr(nn.Module, name) for name in _MODES)


def _evaluate(module: nn.Module) -> None:
    try:
        with torch.no_grad():
            module.eval()
    except Exception:  # an exported module has no modes, and some classes have a training loop named `train`
        module.training = False
        for child in module.children():
            _evaluate(child)


class _WriteDetected(BaseException):
    """A write to a parameter was about to happen. It passes the model's own `except` clauses."""


class _ReadOnly(TorchDispatchMode):
    """Stops before an op writes to the memory of a module's parameters."""

    def __init__(self, module: nn.Module):
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages = {parameter.untyped_storage()._cdata for parameter in module.parameters()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(x.untyped_storage()._cdata in self._storages for x in written_by(func, args, kwargs or {})):
            raise _WriteDetected
        return func(*args, **kwargs or {})


def _twin(module: nn.Module, convert: Callable[[str, Tensor], Tensor]) -> nn.Module:
    memo: dict[int, Any] = {id(child): object.__new__(type(child)) for child in module.modules()}
    for name, tensor in named_tensors(module):
        if id(tensor) not in memo:
            converted = convert(name, tensor.detach())
            is_parameter = isinstance(tensor, nn.Parameter)
            memo[id(tensor)] = nn.Parameter(converted, requires_grad=False) if is_parameter else converted.clone()
    cells = _rebind_closures(module, memo)
    for child in module.modules():
        vars(memo[id(child)]).update({name: _copy(value, memo) for name, value in vars(child).items()})
    for cell, original in cells:
        cell.cell_contents = _copy(original, memo)
    twin: nn.Module = memo[id(module)]
    return twin


def _rebind_closures(module: nn.Module, memo: dict[int, Any]) -> list[tuple[types.CellType, Any]]:
    """A hook or a lambda that refers to a part of the module gets a copy, whose cells are to hold that part's copy."""
    values = [value for child in module.modules() for value in vars(child).values()]
    parts = {*memo, *(id(value) for value in values if isinstance(value, list | dict))}
    tables = [table for child in module.modules() for table in (child._forward_pre_hooks, child._forward_hooks)]
    tables += [each if isinstance(each, dict) else {0: each} for each in vars(module).get(OWN_CALL, {}).values()]
    values += [hook for table in tables for hook in table.values()]
    cells = []

    def rebound(cell: types.CellType) -> types.CellType:
        held = cell.cell_contents if is_filled(cell) else None
        if id(held.__self__ if isinstance(held, types.MethodType) else held) not in parts:
            return cell
        cells.append((types.CellType(), held))
        return cells[-1][0]

    for old in values:
        if isinstance(old, types.FunctionType) and old.__closure__ and id(old) not in memo:
            closure = tuple(map(rebound, old.__closure__))
            new = memo[id(old)] = types.FunctionType(
                old.__code__, old.__globals__, old.__name__, old.__defaults__, closure
            )
            new.__kwdefaults__ = old.__kwdefaults__
            vars(new).update(vars(old))
    return cells


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns of its own deprecated types as they are copied
            return copy.deepcopy(value, memo)
    except Exception:  # a lock, an open file or a Python module: shared, since it cannot be copied
        return value


def on_cpu(tensor: Tensor) -> Tensor:
    """The tensor on the CPU. Export reads no values, so a meta tensor becomes memory that is never touched."""
    return torch.empty(tensor.shape, dtype=tensor.dtype) if tensor.is_meta else tensor.cpu()
