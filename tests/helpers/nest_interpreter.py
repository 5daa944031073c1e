"""Run the Triton kernels that fusion generates for a program in Triton's interpreter. It needs TRITON_INTERPRET=1."""

import math
from functools import partial
from unittest import mock

import torch

from anychip.core.dtypes import torch_dtype
from anychip.core.shapes import value_of
from anychip.kernels.loops.nest import size_arguments
from anychip.kernels.triton import loop_nests
from anychip.lowering import pipeline
from anychip.lowering.fusion.planner import Planner
from anychip.lowering.fusion.reading import Reader
from anychip.lowering.fusion.sizes import Sizes
from helpers.harness import without_code

_GUARD = 64  # elements on both sides of a buffer


class Plan:
    """The kernels of a program that has only fusable ops, and the buffers of its results."""

    def __init__(self, program, generator=loop_nests.GENERATOR):
        self.module = module = pipeline.expand(program)
        self.sizes = Sizes(module)
        with mock.patch.object(Reader, "_is_computed_at_load", return_value=False):
            reader = Reader(module.main, self.sizes)
        planner = Planner(reader.algebra, self.sizes, generator, (demand.node for demand in reader.demands))
        made = [planner.memory_of(demand.node) for demand in reader.demands]
        self.results = [buffer for buffer, _ in made]
        self.kernels = [kernel for _, kernels in made for kernel in kernels]

    @staticmethod
    def of(case, **options):
        artifact = without_code(case.module, case.args, None, case.dynamic_shapes)
        return Plan(artifact.program(artifact.main), **options)

    def run(self, inputs):
        given, known = dict(zip(self.module.main.arguments, inputs, strict=True)), {}
        for value, x in given.items():
            known |= {dim.names[0]: n for dim, n in zip(value.shape, x.shape, strict=True) if not isinstance(dim, int)}

        size = partial(value_of, sizes=known)
        for (dim, length), count in self.sizes._chunks.items():
            known[count.names[0]] = -(-size(dim) // length)
        held = {}
        for kernel in self.kernels:
            blocks = [poisoned([*map(size, buffer.kind.shape)], buffer.kind.dtype) for buffer in kernel.results]
            held |= {buffer: inside for buffer, (_, inside) in zip(kernel.results, blocks, strict=True)}
            buffers = [held[x] if x in held else given[x.value].contiguous() for x in (*kernel.inputs, *kernel.results)]
            plan = loop_nests.plan(kernel.nest)
            sizes = {argument: known[name] for name, argument in size_arguments(kernel.nest).items()}
            buffers = [x.view(torch.uint8) if x.dtype == torch.bool else x for x in buffers]
            plan.function[(plan.count_programs(sizes),)](*buffers, *sizes.values())
            assert all(untouched(whole) for whole, _ in blocks)
        return [held[buffer] for buffer in self.results]


def untouched(whole):
    return (torch.cat([whole[:_GUARD], whole[-_GUARD:]]).view(torch.uint8) == 255).all()


def poisoned(shape, dtype):
    count, kind = math.prod(shape), torch_dtype(dtype)
    whole = torch.full(((count + 2 * _GUARD) * kind.itemsize,), 255, dtype=torch.uint8).view(kind)
    return whole, whole[_GUARD:-_GUARD].view(shape)
