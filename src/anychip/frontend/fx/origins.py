"""The module and the source line in the user's model that a node or an exception comes from."""

import functools
import itertools
import re
import sys
import traceback
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

import anychip
from anychip.core.program import Origin
from anychip.support.paths import source_name

_LIBRARIES = tuple(str(Path(package.__file__ or "").parent) + "/" for package in (torch, anychip))
_EXPORT = str(Path(torch.export.__file__).parent)
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_source_name = functools.lru_cache(1024)(source_name)


class LineRecorder(TorchFunctionMode):
    """A function mode that records the source line of each op.

    Export records only the lines of `forward` methods, and not those of the functions that they call.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # for torch.cond, and it cannot follow us up the stack
            return func(*args, **kwargs or {})
        frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
        inside = itertools.takewhile(lambda frame: not frame[0].startswith(_EXPORT), frames)
        with fx.traceback.annotate({"line": next(filter(_is_the_models, inside), ("", 0))}):
            return func(*args, **kwargs or {})


def meta_of(node: fx.Node) -> dict[str, Any]:
    """The metadata that a node that is made for `node` needs, to have the same origin."""
    return {key: node.meta.get(key) for key in ("nn_module_stack", "stack_trace", "custom")}


def of_node(node: fx.Node) -> Origin:
    """A node's origin. The file's name has no absolute path, since a compiled model keeps it."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    frames = [(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]
    frames.append((node.meta.get("custom") or {}).get("line", ("", 0)))
    file, line = _innermost(frames)
    return Origin(stack[-1][0] if stack else "", _source_name(file), line)


def of_error(error: BaseException, module: nn.Module) -> Origin:
    paths = {id(child): path for path, child in module.named_modules()}
    path, frames = "", []
    for frame, line in traceback.walk_tb(error.__traceback__):
        path = paths.get(id(frame.f_locals.get("self")), path)
        frames.append((frame.f_code.co_filename, line))
    return Origin(path, *_innermost(frames))


def _is_the_models(frame: tuple[str, int]) -> bool:
    return frame[1] > 0 and not frame[0].startswith((*_LIBRARIES, "<")) and "contextlib" not in frame[0]


def _innermost(frames: list[tuple[str, int]]) -> tuple[str, int]:
    return next(filter(_is_the_models, reversed(frames)), ("", 0))
