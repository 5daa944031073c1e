"""A `Program` and a `Target` to an IREE module: passes, kernel choice, iree-compile."""

import sys
from importlib.util import find_spec
from types import ModuleType

# MLIR's bindings in IREE 3.14 try to import a dialect's Python module for every op that they hand out, and do not
# remember a failure. An empty module in its place makes walking the IR forty times faster.
for _dialect in ("torch", "torch_c", "iree_tensor_ext", "iree_linalg_ext", "complex", "cf"):
    if (_name := f"iree.compiler.dialects.{_dialect}") not in sys.modules and find_spec(_name) is None:
        sys.modules[_name] = ModuleType(_name)
