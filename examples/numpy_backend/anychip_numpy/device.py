"""The device half: an interpreter for the instructions. Its buffers are NumPy arrays, which is the default."""

import json

import numpy as np

from anychip.extend import Device, Executable

from .functions import DTYPES, FUNCTIONS


class NumpyDevice(Device):
    survives_forks = True

    def load(self, memory, entry, module, code, weights):
        return Interpreter(json.loads(bytes(code)), weights)


class Interpreter(Executable):
    def __init__(self, code, weights):
        self.code, self.weights = code, weights

    def launch(self, operands, shapes):
        registers = list(operands)

        def decoded(argument):
            if isinstance(argument, dict):
                return self.weights[argument["weight"]] if "weight" in argument else registers[argument["register"]]
            return [decoded(item) for item in argument] if isinstance(argument, list) else argument

        with np.errstate(all="ignore"):  # as in PyTorch, an overflow is an infinity
            for name, arguments, dtype in self.code["instructions"]:
                result = FUNCTIONS[name](*decoded(arguments))
                registers.append(np.asarray(result, DTYPES[dtype]) if dtype else result)
        return decoded(self.code["results"])
