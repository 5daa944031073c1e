"""Run a program's Triton kernels, with their prologues and epilogues, in Triton's interpreter. None is compiled."""

import operator
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import torch

from anychip.core.dtypes import to_numpy, to_torch
from anychip.core.shapes import value_of
from anychip.kernels import sites
from anychip.kernels.loops.nest import size_arguments
from anychip.kernels.triton import inlining, loop_nests
from anychip.kernels.triton.plan import source
from anychip.lowering import pipeline
from anychip.lowering.fusion import Fusion
from anychip.lowering.placeholders import PLACEHOLDER, Heavy
from anychip.targets import TARGETS
from anychip.weights.derivations import WeightBuilder
from anychip.weights.layouts import Layout
from helpers.harness import without_code
from helpers.nest_interpreter import poisoned, untouched

_OPS = {
    "aten.view": lambda x, shape: x.reshape(shape),
    "aten.size.int": lambda x, axis: x.shape[axis],
    "aten.mul.int": operator.mul,
}


class _Planned(BaseException):
    pass


def _uncompiled(plan, chip):
    return SimpleNamespace(kernel=plan.kernel, config=plan.config, name="", layouts=plan.layouts, code=None)


class Launches:
    """A case as it is just before its kernels are launched."""

    def __init__(self, case, target="cuda:sm_80", **options):
        self.artifact, self.chip = (
            without_code(case.module, case.args, None, case.dynamic_shapes, **options),
            TARGETS[target].triton,
        )

        self._held = {name: to_numpy(x) for name, x in case.module.state_dict().items()}

        def stop(fusion, op, b):
            self.module, self.placeholders = op.module, fusion.placeholders
            raise _Planned

        with (
            mock.patch("anychip.kernels.triton.planner.compile_plan", _uncompiled),
            mock.patch("anychip.lowering.fusion.reading.Reader._is_computed_at_load", return_value=False),
            mock.patch.object(Fusion, "_launch", stop),
            suppress(_Planned),
        ):
            pipeline.lower(self.artifact.program(self.artifact.main), TARGETS[target])

    @property
    def works(self):
        return [self.placeholders.read(op).work for op in self.module.ops() if op.name == PLACEHOLDER]

    def run(self, inputs):
        values = dict(zip(self.module.main.arguments, (x.contiguous() for x in inputs), strict=True))

        def given(arg):
            return list(map(given, arg)) if isinstance(arg, list) else values.get(arg, arg)

        for op in self.module.main.ops():
            if op.name == PLACEHOLDER:
                values |= zip(op.results, self._launch(op, values), strict=True)
            elif op.name == "anychip.weight":
                values[op.result] = self._weight(op)
            elif op.name.startswith("aten."):
                function = _OPS.get(op.name) or operator.attrgetter(op.name)(torch.ops)
                values[op.result] = function(*given(op.args))
        return [values[x] for x in self.module.main.terminator.operands[: -len(inputs)]]

    def _source(self, name):
        return self._held[name] if name in self._held else self.artifact.constant(self.artifact.main, name)

    def _weight(self, op):
        array = WeightBuilder(self._source)(self.module.weights[op.attribute("key")])
        return to_torch(Layout(op.attribute("panel")).pack(array) if op.attribute("panel") else array).clone()

    def _launch(self, op, values):
        waiting = self.placeholders.read(op)
        known, work = {name: values[x] for name, x in waiting.sizes.items()}, waiting.work
        if isinstance(work, Heavy):
            sizes = {name: value_of(dim, known) for name, dim in work.sizes.items()}
            sizes |= {argument: known[name] for each in work.inlined for name, argument in each.sizes.items()}
            ((site, launch),) = (each for each in work.kernels if sites.serves(each[0], sizes))
            plan = inlining.hosts(site, launch.config, work.inlined, self.chip)[0]
            plan = inlining.wrapped(plan, work.inlined) if work.inlined else plan
        else:
            plan, sizes = loop_nests.plan(work), {arg: known[name] for name, arg in size_arguments(work).items()}
        blocks = [poisoned([value_of(dim, known) for dim in x.shape], x.dtype) for x in op.results]
        tensors = {name: values[x].contiguous() for name, x in waiting.buffers.items()}
        tensors |= {name: inside for name, (_, inside) in zip(plan.results, blocks, strict=True)}
        tensors = {name: x.view(torch.uint8) if x.dtype == torch.bool else x for name, x in tensors.items()}
        arguments = {name: kind and tensors[name] for name, kind in plan.buffers.items()}
        arguments |= {name: size.value or sizes[name] for name, size in plan.sizes.items()}
        (plan.function or source(plan.kernel))[(plan.count_programs(sizes),)](**arguments, **plan.constants)
        assert all(untouched(whole) for whole, _ in blocks)
        return [inside for _, inside in blocks]
