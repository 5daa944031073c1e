"""The methods that a compile is asked for: their names, and the example inputs of each."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from anychip.errors import AnychipError, CompileError

FORWARD = "forward"
# A method of one of these names could not be reached as an attribute: of a loaded model, or of another method.
MODEL_ATTRIBUTES = frozenset(
    {
        "artifact",
        "close",
        "closing",
        "load_options",
        "device",
        "load_state_dict",
        "methods",
        "reset",
        "run",
        "signature",
        "state_dict",
        "status",
        "to_device",
    }
    | {"target"}
)
METHOD_ATTRIBUTES = frozenset({"device", "entry", "run", "signature", "status", "target", "to_device"})
_FORMS = "(args,), (args, kwargs) or (args, kwargs, dynamic_shapes)"


class Example(NamedTuple):
    """The inputs that a method is traced with, as `torch.export` takes them."""

    args: Any = None
    kwargs: Mapping[str, Any] | None = None
    dynamic_shapes: Any = None

    @property
    def is_given(self) -> bool:
        return any(part is not None for part in self)


def parse_methods(methods: Any, forward: Example) -> dict[str, Example]:
    """Each method's example, from `compile`'s `methods=`.

    A name alone is for a method with no inputs, or with inputs that are inferred.
    """
    methods = {} if methods is None else [methods] if isinstance(methods, str) else methods
    if isinstance(methods, list | tuple) and all(isinstance(name, str) for name in methods):
        methods = dict.fromkeys(methods)
    if not isinstance(methods, Mapping):
        raise CompileError(
            f'methods takes a dict such as {{"encode": ((x,),)}}, or a list of names, not a {type(methods).__name__}.'
        )
    examples = {_checked_name(name): _example(name, given) for name, given in methods.items()}
    if forward.is_given and examples.get(FORWARD, Example()).is_given:
        raise CompileError("forward has example inputs in args and in methods. Give them once.")
    return examples | {FORWARD: forward} if forward.is_given else examples


def _checked_name(name: Any) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"(?!\d)\w+(\.\w+)*", name):
        raise CompileError(f'{name!r} is not the name of a method, such as "encode" or "encoder.embed".')
    first, *others = parts = name.split(".")
    hidden = first in MODEL_ATTRIBUTES or METHOD_ATTRIBUTES.intersection(others)
    if hidden or any(part.startswith("_") for part in parts):
        cause = "a loaded model has an attribute of that name" if hidden else "its name is private"
        raise CompileError(f"Cannot compile the method {name}: {cause}. Give the module another name for it.")
    return name


def _example(name: str, given: Any) -> Example:
    if given is None:
        return Example()
    if not isinstance(given, tuple | list):
        raise CompileError(f"methods[{name!r}] must be {_FORMS}, not a {type(given).__name__}.")
    if len(given) > 3 or not isinstance(Example(*given).kwargs, Mapping | None):
        raise CompileError(f"methods[{name!r}] must be {_FORMS}. For two positional inputs, that is ((x, y),).")
    return Example(*given)


@contextmanager
def in_method(name: str) -> Iterator[None]:
    """Makes an error say which method it is about, unless that is `forward`."""
    try:
        yield
    except AnychipError as error:
        if failed_method(error) is None:
            vars(error)["method"] = name
            error.args = error.args if name == FORWARD else (f"In {name}: {error}",)
        raise


def failed_method(error: AnychipError) -> str | None:
    return vars(error).get("method")


def alternations(names: Sequence[str]) -> list[list[str]]:
    """Series of calls, each from the first state, in which every method comes right before and after every other."""
    return [[first, *(each for other in names if other != first for each in (other, first))] for first in names]
