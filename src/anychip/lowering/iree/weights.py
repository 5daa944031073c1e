"""List the weights that a module's calls read. It edits a module at IREE's stream level.

IREE computes what depends on weights alone as a module starts, and then frees a weight that nothing else reads. The
runtime shares only the others between modules, so that it keeps none that would be freed.
"""

import re
from typing import Any

from iree.compiler import ir

from anychip.core.program import KEPT_WEIGHTS

_GLOBAL = re.compile(r"__parameter_model_(w\d+)_")  # as IREE 3.14 names the global of a parameter


def list_kept(module: Any) -> None:
    names = (op.attributes["sym_name"].value for op in module.body.operations if op.operation.name == "util.global")
    keys = [found[1] for name in names if (found := _GLOBAL.match(name))]
    attributes = ir.SymbolTable(module.operation)["main"].attributes
    old = {each.name: each.attr for each in attributes["iree.reflection"]} if "iree.reflection" in attributes else {}
    attributes["iree.reflection"] = ir.DictAttr.get(old | {KEPT_WEIGHTS: ir.StringAttr.get(" ".join(keys))})
