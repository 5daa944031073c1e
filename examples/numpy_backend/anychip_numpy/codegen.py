"""The compile half: a program becomes JSON, with an instruction for each op."""

import json

from anychip import CompileError
from anychip.extend import Value, expand

from .functions import DTYPES, FUNCTIONS


def generate(program, dump):
    """The code, and the names of the weights that it reads."""
    module = expand(program, dump=dump)
    registers = {value: number for number, value in enumerate(module.arguments)}
    instructions, weights = [], []

    def encoded(argument):
        if isinstance(argument, Value):
            return {"weight": argument.weight} if argument.weight else {"register": registers[argument]}
        return [encoded(item) for item in argument] if isinstance(argument, list) else argument

    for op in module.main.ops():
        if op == module.main.terminator or op.name.startswith(("constant.", "prim.ListConstruct")):
            continue  # `args` has constants and lists as Python values
        if op.name == "anychip.weight":
            weights.append(op.result.weight)
            continue
        dtype = op.result.dtype if op.name in FUNCTIONS and op.result.is_tensor else None
        if op.name not in FUNCTIONS or dtype not in (None, *DTYPES):
            what = f"{op.name} in {dtype}" if dtype else op.name
            raise CompileError(f"Cannot compile {what} for numpy, {op.origin}.\nLeave that target out.")
        instructions.append([op.name, encoded(op.args), dtype])
        registers[op.result] = len(registers)
    code = {"instructions": instructions, "results": encoded(module.main.terminator.operands)}
    return json.dumps(code).encode(), weights
