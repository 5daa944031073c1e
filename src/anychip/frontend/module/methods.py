"""Make a module's call run one of its methods or submodules, so that export and the hooks around a call see that."""

import inspect
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from anychip.core.methods import FORWARD
from anychip.errors import CompileError
from anychip.frontend.module.copying import OWN_CALL, private_copy

_HOOKS = (
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
)


def function_of(module: nn.Module, name: str) -> Callable[..., Any]:
    """The function whose parameters the method has. `name` may be a path, and may end at a submodule."""
    found = _find(module, name)
    function: Callable[..., Any] = found.forward if isinstance(found, nn.Module) else found
    return function


def _find(module: nn.Module, name: str) -> Any:
    found: Any = module
    for part in name.split(".") if name != FORWARD else ():
        owner, found = found, getattr(found, part, None)
        if not callable(found):
            names = [*dict(owner.named_children())] if isinstance(owner, nn.Module) else []
            names += [each for each, value in vars(type(owner)).items() if inspect.isfunction(value) and each[0] != "_"]
            raise CompileError(
                f"{type(owner).__name__} has no method or submodule {part!r}. It has {', '.join(names[:12]) or 'none'}."
            )
    return found


def calling(module: nn.Module, name: str) -> nn.Module:
    """A private copy whose call runs the method `name`. Its tensors keep their names."""
    turn_to(twin := private_copy(module), name)
    return twin


def turn_to(module: nn.Module, name: str) -> None:
    """From now on, a call of this private copy runs the method `name`.

    The module's own `forward` and hooks are put aside, and are back for as long as the method runs: it may call them.
    """
    attributes = vars(module)
    if OWN_CALL not in attributes:
        attributes[OWN_CALL] = {key: attributes.pop(key) for key in (*_HOOKS, FORWARD) if key in attributes}
        attributes |= {key: OrderedDict() for key in _HOOKS}
        kind: Any = type(module)
    else:
        kind = type(module).__base__

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with _as_given(self, kind):
            return _find(self, name)(*args, **kwargs)

    with _as_given(module, kind):
        parameters = inspect.signature(function_of(module, name)).parameters
    own = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
    vars(forward)["__signature__"] = inspect.Signature([own, *parameters.values()])
    identity = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    module.__class__ = type(kind)(kind.__name__, (kind,), {FORWARD: forward, **identity})


@contextmanager
def _as_given(module: nn.Module, kind: Any) -> Iterator[None]:
    attributes = vars(module)
    ours = {key: attributes[key] for key in _HOOKS}
    attributes |= {FORWARD: types.MethodType(kind.forward, module), **attributes[OWN_CALL]}
    try:
        yield
    finally:
        attributes |= ours
        del attributes[FORWARD]
