"""A user's Triton kernel for their own `torch.library` op."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from anychip.core.records import replace
from anychip.core.shapes import Product
from anychip.core.target import TritonChip
from anychip.errors import CompileError, RefusalError
from anychip.kernels.launch import Declined, Launch, Sizes
from anychip.kernels.registry import Kernel
from anychip.kernels.sites import Call, Size
from anychip.kernels.triton.compiler import POINTERS, compile_plan
from anychip.kernels.triton.plan import KernelPlan


@dataclass(frozen=True)
class Configuration:
    """How to launch a kernel for one use of its op."""

    grid: Callable[[Mapping[str, Any]], Sequence[Any]]  # gets `arguments`, and may use +, -, * and // on them
    arguments: Mapping[str, Any] = field(default_factory=dict)  # sizes and constants, by the kernel's names for them
    num_warps: int = 4
    num_stages: int = 2


def triton_kernel(function: Any, configure: Callable[..., Configuration | None]) -> Kernel:
    """A `triton.jit` function as the kernel for a user's op.

    It takes the op's arguments by their names, and its result as `out`, or several as `out0`, `out1` and so on.
    `configure` gets the op's arguments, with a `TensorType` for each tensor, and returns `None` to decline.
    """
    if type(function).__name__ not in ("JITFunction", "InterpretedFunction"):
        raise CompileError("A Triton kernel must be a plain triton.jit function, without autotune or heuristics.")
    return Kernel("triton", partial(_offer, function, configure), supports=None)


def _offer(function: Any, configure: Callable[..., Any], site: Call, chip: TritonChip) -> Launch | Declined:
    try:
        chosen = configure(**site.inputs, **site.attributes)
        if not isinstance(chosen, Configuration | None):
            raise TypeError(f"it returns a {type(chosen).__name__}, not a Configuration")
    except Exception as error:
        raise RefusalError(f"The configure function of {site.name} failed: {error!r}") from error
    if chosen is None:
        return Declined("its configure function declined")

    names = function.arg_names
    results = ("out",) if len(site.results) == 1 else tuple(f"out{n}" for n in range(len(site.results)))
    tensors = {**site.inputs, **dict(zip(results, site.results, strict=True))}
    buffers = {name: tensor.dtype for name, tensor in tensors.items() if name in names}
    dims = {name: size for name, size in chosen.arguments.items() if isinstance(size, Product)}
    constants = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in {**site.attributes, **chosen.arguments}.items()
        if name in names and name not in dims
    }
    if lacking := {*buffers.values()} - {*POINTERS}:
        return Declined(f"Triton has no {min(lacking)}")
    if missing := {*names, *results} - {*buffers, *dims, *constants} or {*chosen.arguments} - {*names}:
        raise RefusalError(
            f"{function.__name__}({', '.join(names)}) does not fit {site.name}: {', '.join(sorted(missing))} is on one"
            f" side only. A kernel takes {', '.join(results)}, the op's arguments by their names, and those of its"
            " Configuration."
        )

    def grid(known: Sizes) -> Any:
        counts = chosen.grid({**constants, **known})
        if not isinstance(counts, Sequence) or not 1 <= len(counts) <= 3:
            raise TypeError(f"it returns {counts!r}, where a grid returns a tuple of up to three counts")
        return (*counts, 1, 1)[:3]

    plan = KernelPlan(
        kernel=function.__name__,
        config=f"{chosen.num_warps} warps",
        buffers=buffers,
        sizes={name: Size(None, size.factor) for name, size in dims.items()},
        constants=constants,
        warps=chosen.num_warps,
        stages=chosen.num_stages,
        programs=lambda known: math.prod(grid(known)),
        function=function,
        results=results,
    )
    try:
        launch = compile_plan(plan, chip)
    except Exception as error:
        raise RefusalError(f"Triton cannot compile {function.__name__} for {site.name}:\n{error}") from error
    if launch is None:
        return Declined(f"it does not fit in {chip.shared_memory} bytes of shared memory")
    return replace(launch, grid=grid, dims=dims)
