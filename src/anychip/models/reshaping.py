"""`--shape`: give example inputs other sizes, and say which of those are dynamic."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from anychip.core.records import replace
from anychip.errors import CompileError
from anychip.frontend.examples import bind, own_tensor
from anychip.frontend.subject import Axis, Subject

# For each input, its sizes: a number, or the least and the greatest, which may be `None`.
Shapes = Mapping[str, Sequence[int | tuple[int, int | None]]]


def reshape(subject: Subject, shapes: Shapes) -> Subject:
    names = list(bind(subject).arguments) if subject.args else []
    example = {**dict(zip(names, subject.args, strict=False)), **subject.kwargs}
    given = subject.dynamic_shapes or {}
    axes = dict(given) if isinstance(given, Mapping) else dict(zip(example, given, strict=False))
    for name, sizes in shapes.items():
        tensor = own_tensor(example.get(name), None)
        if not isinstance(tensor, torch.Tensor):
            raise CompileError(f"A shape is given for {name}, but the inputs are {', '.join(example)}.")
        if len(sizes) != tensor.ndim:
            raise CompileError(
                f"{name} has {tensor.ndim} axes, as in {list(tensor.shape)}, but its shape has {len(sizes)}."
            )
        axes[name] = {}
        for axis, size in enumerate(sizes):
            least, most = (size, size) if isinstance(size, int) else size
            if least < 1 or (most is not None and most < least):
                raise CompileError(f"{name} cannot have the size {least}..{most}. Sizes start at 1, and ranges go up.")
            length = min(max(tensor.shape[axis], least), most or 1 << 62)
            tensor = tensor.index_select(axis, torch.arange(length) % tensor.shape[axis])
            if least != most:
                axes[name][axis] = Axis(None, least, most)
        example[name] = tensor
    args: tuple[Any, ...] = tuple(example.pop(name) for name in names[: len(subject.args)])
    return replace(subject, args=args + subject.args[len(args) :], kwargs=example, dynamic_shapes=axes)
