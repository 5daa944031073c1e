"""The API for passes, operators and backends from outside the package. See docs/extending.md.

Each name is imported on first use, since a backend also loads on machines that have no compiler.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anychip.artifact.manifest import SiteChoice
    from anychip.core.program import Program
    from anychip.core.shapes import TensorType, product
    from anychip.core.target import Target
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
    from anychip.runtime.device import Device, Executable, Memory
    from anychip.targets.backend import Backend, Build, BuildOptions

__all__ = [
    "Backend",
    "Build",
    "BuildOptions",
    "Builder",
    "Configuration",
    "Declined",
    "Device",
    "Executable",
    "Function",
    "Memory",
    "Op",
    "Operator",
    "Pass",
    "Program",
    "Shader",
    "SiteChoice",
    "Target",
    "TensorType",
    "Value",
    "at_least",
    "at_most",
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
    "artifact.manifest": ("SiteChoice",),
    "core.program": ("Program",),
    "core.shapes": ("TensorType", "product"),
    "core.target": ("Target",),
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
    "runtime.device": ("Device", "Executable", "Memory"),
    "targets.backend": ("Backend", "Build", "BuildOptions"),
}


def __getattr__(name: str) -> Any:
    if (home := next((home for home, names in _HOMES.items() if name in names), None)) is None:
        raise AttributeError(f"module 'anychip.extend' has no attribute {name!r}")
    return getattr(import_module(f"anychip.{home}"), name, None) or import_module(f"anychip.{home}.{name}")


def __dir__() -> list[str]:
    return __all__
