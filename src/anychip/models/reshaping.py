"""`--shape`: give example inputs other sizes, and say which of those are dynamic."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from anychip.core.records import replace
from anychip.errors import CompileError
from anychip.frontend.exporting.examples import bind, own_tensor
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
            minimum, maximum = (size, size) if isinstance(size, int) else size
            if minimum < 1 or (maximum is not None and maximum < minimum):
                raise CompileError(
                    f"{name} cannot have the size {minimum}..{maximum}. Sizes start at 1, and ranges go up."
                )
            length = min(max(tensor.shape[axis], minimum), maximum or 1 << 62)
            tensor = tensor.index_select(axis, torch.arange(length) % tensor.shape[axis])
            if minimum != maximum:
                axes[name][axis] = Axis(None, minimum, maximum)
        example[name] = tensor
    args: tuple[Any, ...] = tuple(example.pop(name) for name in names[: len(subject.args)])
    return replace(subject, args=args + subject.args[len(args) :], kwargs=example, dynamic_shapes=axes)
