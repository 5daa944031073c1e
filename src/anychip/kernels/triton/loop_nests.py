"""A fused loop nest as a Triton kernel."""

import functools
import hashlib
import linecache
from importlib.util import find_spec
from typing import Any

from anychip.core.records import replace
from anychip.core.shapes import Product, value_of
from anychip.core.sizes import ceil_div
from anychip.core.target import TritonChip
from anychip.kernels.launch import Launch, Sizes
from anychip.kernels.loops.generators import Generator
from anychip.kernels.loops.nest import LoopNest, describe, size_arguments
from anychip.kernels.sites import Size
from anychip.kernels.triton import nest_blocks
from anychip.kernels.triton.compiler import compile_plan
from anychip.kernels.triton.nest_source import Source
from anychip.kernels.triton.plan import KernelPlan


def plan(nest: LoopNest) -> KernelPlan:
    names = size_arguments(nest)
    blocks, kernel = nest_blocks.choose(nest), f"fused_{describe(nest)}"
    results = {f"out{n}": store.dtype for n, store in enumerate(nest.stores)}

    def programs(sizes: Sizes) -> Any:
        known = {name: sizes[argument] for name, argument in names.items()}
        down, across = (value_of(span.count, known) for span in (blocks.down, blocks.across))
        return ceil_div(down, blocks.height) * ceil_div(across, blocks.width)

    return KernelPlan(
        kernel=kernel,
        config=str(blocks),
        buffers={f"in{n}": dtype for n, dtype in enumerate(nest.inputs)} | results,
        sizes=dict.fromkeys(names.values(), Size()),
        constants={},
        warps=blocks.warps,
        stages=1,
        programs=programs,
        function=_function(kernel, Source(nest, blocks, names).text(kernel)),
        generated=True,
        results=tuple(results),
    )


def generate(nest: LoopNest, chip: TritonChip) -> Launch:
    launch = compile_plan(plan(nest), chip)
    assert launch is not None, "its blocks are too small to fill shared memory"
    dims = {argument: Product(1, (name,)) for name, argument in size_arguments(nest).items()}
    return replace(launch, dims=dims)


@functools.cache
def _function(name: str, text: str) -> Any:
    """Triton reads a function's source, so the text is registered as a file's."""
    import triton

    from anychip.kernels.triton.sources import elementary, sums, tiles

    file = f"<anychip {hashlib.sha256(text.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    scope = {"__name__": __name__, "tl": triton.language, "elementary": elementary}
    scope |= {"carry": sums.carry, "activate": tiles.activate}
    exec(compile(text, file, "exec"), scope)
    return triton.jit(scope[name])


def _serves(chip: TritonChip) -> bool:
    return (chip.is_amd or int(chip.arch) >= 80) and find_spec("triton") is not None


GENERATOR = Generator(generate, _serves, tasks=nest_blocks.PROGRAMS, task_elements=8192, lanes=64, cheap=12)
