"""A fused loop nest as a Triton kernel."""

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
from anychip.kernels.triton import inlining, jit, nest_blocks
from anychip.kernels.triton.fitting import first_fit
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
        function=jit.function(kernel, Source(nest, blocks, names).text(kernel)),
        generated=True,
        results=tuple(results),
    )


def generate(nest: LoopNest, chip: TritonChip) -> Launch:
    launch = first_fit([plan(nest)], chip)
    assert launch is not None, "its blocks are too small to fill shared memory"
    dims = {argument: Product(1, (name,)) for name, argument in size_arguments(nest).items()}
    return replace(launch, dims=dims)


def _serves(chip: TritonChip) -> bool:
    return (chip.is_amd or int(chip.arch) >= 80) and find_spec("triton") is not None


GENERATOR = Generator(
    generate, _serves, tasks=nest_blocks.PROGRAMS, task_elements=8192, lanes=64, cheap=12, host=inlining.HOST
)
