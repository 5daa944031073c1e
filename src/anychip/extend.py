"""The API for passes, operators and backends from outside the package. See docs/extending.md.

Each name is imported on first use, since a backend also loads on machines that have no compiler.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anychip.artifact.manifest import BuiltModule, Entry, Module, SiteChoice
    from anychip.core.program import Program
    from anychip.core.shapes import TensorType, product
    from anychip.core.target import Target
    from anychip.errors import RefusalError
    from anychip.kernels.extend import (
        Configuration,
        Declined,
        Function,
        Shader,
        at_least,
        at_most,
        ceil_div,
        erf,
        exp,
        kernel,
        log,
        sqrt,
        tanh,
        triton_kernel,
        where,
    )
    from anychip.lowering.ir import tensors
    from anychip.lowering.ir.graph import Op, Value
    from anychip.lowering.ir.matching import sole_producer, uniform
    from anychip.lowering.ir.rewriter import Builder, Pass, rewrites
    from anychip.lowering.pipeline import expand
    from anychip.ops.base.operator import Operator
    from anychip.ops.base.registry import attributes_of
    from anychip.runtime.device import Device, Executable, Memory
    from anychip.runtime.weight_store import BAKED
    from anychip.targets.backend import Backend, Build, BuildOptions

__all__ = [
    "BAKED",
    "Backend",
    "Build",
    "BuildOptions",
    "Builder",
    "BuiltModule",
    "Configuration",
    "Declined",
    "Device",
    "Entry",
    "Executable",
    "Function",
    "Memory",
    "Module",
    "Op",
    "Operator",
    "Pass",
    "Program",
    "RefusalError",
    "Shader",
    "SiteChoice",
    "Target",
    "TensorType",
    "Value",
    "at_least",
    "at_most",
    "attributes_of",
    "ceil_div",
    "erf",
    "exp",
    "expand",
    "kernel",
    "log",
    "product",
    "rewrites",
    "sole_producer",
    "sqrt",
    "tanh",
    "tensors",
    "triton_kernel",
    "uniform",
    "where",
]

_HOMES = {
    "artifact.manifest": ("BuiltModule", "Entry", "Module", "SiteChoice"),
    "core.program": ("Program",),
    "core.shapes": ("TensorType", "product"),
    "core.target": ("Target",),
    "errors": ("RefusalError",),
    "kernels.extend": (
        *("Configuration", "Declined", "Function", "Shader", "kernel", "triton_kernel"),
        *("at_least", "at_most", "ceil_div", "erf", "exp", "log", "sqrt", "tanh", "where"),
    ),
    "lowering.ir": ("tensors",),
    "lowering.ir.graph": ("Op", "Value"),
    "lowering.ir.matching": ("sole_producer", "uniform"),
    "lowering.ir.rewriter": ("Builder", "Pass", "rewrites"),
    "lowering.pipeline": ("expand",),
    "ops.base.operator": ("Operator",),
    "ops.base.registry": ("attributes_of",),
    "runtime.device": ("Device", "Executable", "Memory"),
    "runtime.weight_store": ("BAKED",),
    "targets.backend": ("Backend", "Build", "BuildOptions"),
}


def __getattr__(name: str) -> Any:
    if (home := next((home for home, names in _HOMES.items() if name in names), None)) is None:
        raise AttributeError(f"module 'anychip.extend' has no attribute {name!r}")
    return getattr(import_module(f"anychip.{home}"), name, None) or import_module(f"anychip.{home}.{name}")


def __dir__() -> list[str]:
    return __all__
