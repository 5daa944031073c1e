"""Where in the user's model a node or an exception comes from."""

import re
import traceback
from pathlib import Path

import torch
from torch import fx, nn

import anychip
from anychip.program import Origin

_LIBRARIES = tuple(str(Path(package.__file__ or "").parent) + "/" for package in (torch, anychip))
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


def of_node(node: fx.Node) -> Origin:
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    frames = [(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]
    return Origin(stack[-1][0] if stack else "", *_innermost(frames))


def of_error(error: BaseException, module: nn.Module) -> Origin:
    paths = {id(child): path for path, child in module.named_modules()}
    path, frames = "", []
    for frame, line in traceback.walk_tb(error.__traceback__):
        path = paths.get(id(frame.f_locals.get("self")), path)
        frames.append((frame.f_code.co_filename, line))
    return Origin(path, *_innermost(frames))


def _innermost(frames: list[tuple[str, int]]) -> tuple[str, int]:
    ours = [frame for frame in frames if not frame[0].startswith((*_LIBRARIES, "<")) and "contextlib" not in frame[0]]
    return ours[-1] if ours else ("", 0)
