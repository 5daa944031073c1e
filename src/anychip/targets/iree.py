"""The base of the backends whose code IREE generates and runs."""

import functools

from anychip.core.program import Program
from anychip.core.target import IreeTarget, Target
from anychip.targets.backend import Backend, Build, BuildOptions


class IreeBackend(Backend):
    """A backend that IREE compiles for.

    Its targets are `IreeTarget`s, whose flags and capabilities choose the passes and the linking.
    """

    @functools.cached_property
    def toolchain(self) -> str:
        from anychip.runtime.iree.api import RELEASE

        return f"IREE {RELEASE}"

    def build(self, program: Program, target: Target, options: BuildOptions) -> Build:
        from anychip.lowering import pipeline
        from anychip.lowering.iree import driver

        assert isinstance(target, IreeTarget)
        lowered = pipeline.lower(program, target, options.dump, options.tuning, options.operators, options.layouts)
        return Build(functools.partial(driver.compile_module, lowered, options.dump), driver.depends_on(lowered))
