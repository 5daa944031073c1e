"""What a kernel family gives the fusion planner: its code generator, and the few numbers that planning needs."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from anychip.core.target import KernelFamily, Target
from anychip.kernels.launch import Launch
from anychip.kernels.loops.inlining import Host
from anychip.kernels.loops.nest import LoopNest


@dataclass(frozen=True)
class Generator:
    """The `GENERATOR` of a family's module `loop_nests`.

    A launch's inputs are named `in0`, `in1` and so on, and its `dims` say which size each argument is.
    """

    generate: Callable[[LoopNest, Any], Launch]  # gets the target's `KernelFamily` too
    serves: Callable[[Any], bool]
    tasks: int  # that keep the device busy
    task_elements: int  # that one task may read without being worth dividing
    lanes: int  # neighbouring rows that one task reduces side by side
    cheap: int  # instructions for each element that take no longer than moving it
    host: Host | None = None  # if the family's heavy kernels can call generated code


def find(target: Target) -> tuple[Generator, KernelFamily] | None:
    for family in () if target.plain else target.kernels:
        if find_spec(name := f"{family.package}.loop_nests"):
            generator: Generator = import_module(name).GENERATOR
            if generator.serves(family):
                return generator, family
    return None
