"""A user's Triton kernel for their own `torch.library` op."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partialmethod
from typing import Any

from anychip.core.records import replace
from anychip.core.target import TritonChip
from anychip.errors import RefusalError
from anychip.kernels.launch import Declined, Launch, Sizes
from anychip.kernels.sites import Size
from anychip.kernels.triton.compiler import POINTERS, compile_plan
from anychip.kernels.triton.plan import Plan


@dataclass(frozen=True)
class Configuration:
    """How to launch a kernel for one use of its op."""

    grid: Callable[[Mapping[str, Any]], Sequence[Any]]  # gets `arguments`, and may use +, -, * and // on them
    arguments: Mapping[str, Any] = field(default_factory=dict)  # sizes and constants, by the kernel's names for them
    num_warps: int = 4
    num_stages: int = 2


@dataclass(frozen=True)
class Operator:
    """How to compile `op`, such as `torch.ops.mine.swish.default`."""

    op: Any
    fallback: Callable[..., Any]  # the same in other PyTorch ops, for where there is no kernel
    kernel: Any = None  # a `triton.jit` function. It takes the op's arguments by their names, and the result as `out`.
    # Gets the op's arguments, with a `TensorType` for each tensor. `None` declines.
    configure: Callable[..., Configuration | None] | None = None


class Formula:
    """Stands for a dynamic size in a grid, and writes down the arithmetic that is done on it."""

    def __init__(self, text: str):
        self._text = text

    def __str__(self) -> str:
        return self._text

    def _with(self, other: object, template: str) -> "Formula":
        return Formula(template.format(self, other)) if isinstance(other, int | Formula) else NotImplemented

    def _refuse(self, *_: object) -> Any:
        raise TypeError("a dynamic size cannot be compared")

    __add__ = __radd__ = partialmethod(_with, template="({0} + {1})")
    __mul__ = __rmul__ = partialmethod(_with, template="({0} * {1})")
    __sub__ = partialmethod(_with, template="({0} - {1})")
    __rsub__ = partialmethod(_with, template="({1} - {0})")
    __floordiv__ = partialmethod(_with, template="({0} // {1})")
    __rfloordiv__ = partialmethod(_with, template="({1} // {0})")
    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


def offer(
    operator: Operator, buffers: Mapping[str, str], sizes: Mapping[str, Size], constants: Mapping[str, Any],
    chosen: Configuration, chip: TritonChip,
) -> Launch | Declined:  # fmt: skip
    """`buffers` and `constants` may have names that the kernel does not take."""
    kernel, names = operator.kernel, operator.kernel.arg_names
    buffers = {name: dtype for name, dtype in buffers.items() if name in names}
    constants = {name: tuple(x) if isinstance(x, list) else x for name, x in constants.items() if name in names}
    if lacking := {*buffers.values()} - {*POINTERS}:
        return Declined(f"Triton has no {min(lacking)}")
    if missing := {*names, "out"} - {*buffers, *sizes, *constants} or {*chosen.arguments} - {*names}:
        raise RefusalError(
            f"{kernel.__name__}({', '.join(names)}) does not fit {operator.op}: {', '.join(sorted(missing))} is on one"
            " side only. A kernel takes `out`, the op's arguments by their names, and those of its Configuration."
        )

    def grid(known: Sizes) -> Any:
        return (*chosen.grid({**constants, **known}), 1, 1)[:3]

    try:
        counts = chosen.grid({**constants, **{name: Formula(name) for name in sizes}})
        if not 1 <= len(counts) <= 3 or not all(isinstance(count, int | Formula) for count in counts):
            raise TypeError(f"it returns {counts!r}")
    except Exception as error:
        raise RefusalError(
            f"The grid for {operator.op} failed: {error!r}\nIt is a function of the arguments that returns a tuple of"
            " up to three counts, made with +, -, * and //."
        ) from error
    options = chosen.num_warps, chosen.num_stages, lambda known: math.prod(grid(known))
    plan = Plan(kernel.__name__, f"{chosen.num_warps} warps", buffers, sizes, constants, *options, function=kernel)
    try:
        launch = compile_plan(plan, chip)
    except Exception as error:
        raise RefusalError(f"Triton cannot compile {kernel.__name__} for {operator.op}:\n{error}") from error
    if launch is None:
        return Declined(f"it does not fit in {chip.shared_memory} bytes of shared memory")
    return replace(launch, grid=grid)
