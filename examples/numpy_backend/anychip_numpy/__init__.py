"""A backend that uses no IREE: its code is a list of NumPy calls. See docs/extending.md."""

import numpy as np

from anychip.extend import Backend, Build, Target

from .device import NumpyDevice


class NumpyBackend(Backend):
    name = "numpy"
    targets = (Target("numpy"),)
    toolchain = "anychip-numpy 1"  # a file that names another is built again

    def build(self, program, target, options):
        from .codegen import generate  # it needs the compiler, which loading a file does not

        code, weights = generate(program, options.dump)
        return Build(lambda: self.built(target, code, weights))

    def discover(self):
        return [NumpyDevice(self.name, 0, f"NumPy {np.__version__}")]
