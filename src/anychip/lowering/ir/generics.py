"""Write a `linalg.generic`, for work that torch's ops could only do through a large intermediate value."""

from collections.abc import Mapping, Sequence

from anychip.core.shapes import TensorType
from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Value
from anychip.lowering.ir.rewriter import Builder
from anychip.lowering.iree import native
from anychip.support.checksums import checksum
from anychip.weights.layouts import Layout


class Generic:
    """A `linalg.generic` under construction.

    Its loops are named. In the body, `%name` is a loop's counter, or the element of an input.
    """

    def __init__(self, b: Builder, parallel: Sequence[str], reduced: Sequence[str] = ()):
        self.b, self.parallel, self.reduced = b, list(parallel), list(reduced)
        self._tensors: list[Value] = []
        self._lines = [f"%{loop} = linalg.index {n} : index" for n, loop in enumerate([*parallel, *reduced])]

    def op(self, text: str) -> str:
        self._lines.append(f"%v{len(self._lines)} = {text}")
        return f"%v{len(self._lines) - 1}"

    def apply(self, name: str, kind: str, *operands: str | float) -> str:
        """An op of the arith dialect. Numbers become constants."""
        return self.op(f"arith.{name} {', '.join(self._value(x, kind) for x in operands)} : {kind}")

    def select(self, condition: str, kind: str, *sides: str | float) -> str:
        return self.apply("select", kind, condition, *sides)

    def cast(self, how: str, value: str, old: str, new: str) -> str:
        return value if old == new else self.op(f"arith.{how} {value} : {old} to {new}")

    def extract(self, tensor: Value, *indices: str) -> str:
        self._tensors.append(tensor)
        return self.op(f"tensor.extract %t{len(self._tensors) - 1}[{', '.join(indices)}] : {tensor.type.builtin()}")

    def _value(self, operand: str | float, kind: str) -> str:
        return operand if isinstance(operand, str) else self.op(f"arith.constant {operand} : {kind}")

    def finish(self, name: str, inputs: Mapping[str, tuple[Value, str]], result: TensorType, element: str) -> Value:
        """Create the op.

        Each input comes with the expressions that index it. With reduced loops, `element` is summed.
        """
        if self.reduced:
            element = self.apply("addf", result.dtype, "%sum", element)
        operands = {**inputs, "sum": (tensors.full(self.b, result, 0), ", ".join(self.parallel))}
        loops, values = ", ".join([*self.parallel, *self.reduced]), [value for value, _ in operands.values()]
        maps = ", ".join(f"affine_map<({loops}) -> ({indices})>" for _, indices in operands.values())
        kinds = ", ".join(['"parallel"'] * len(self.parallel) + ['"reduction"'] * len(self.reduced))
        arguments = [*self._tensors, *values]
        *read, written = (f"%t{n}" for n in range(len(self._tensors), len(arguments)))
        lines = "\n".join(self._lines)
        body = f"""({", ".join(f"%t{n}: {x.type.builtin()}" for n, x in enumerate(arguments))}) -> {result.builtin()} {{
          %result = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}
              ins({", ".join(read)} : {", ".join(x.type.builtin() for x in values[:-1])})
              outs({written} : {result.builtin()}) {{
            ^bb0({", ".join(f"%{name}: {x.dtype}" for name, (x, _) in operands.items())}):
              {lines}
              linalg.yield {element} : {result.dtype}
          }} -> {result.builtin()}
          return %result : {result.builtin()}
        }}"""
        symbol = f"{name}_{checksum(body.encode())[:8]}"
        return native.call(self.b, symbol, f"func.func private @{symbol}{body}", arguments, result)

    def read(self, matrix: Value, row: str, column: str) -> str:
        """One element of a weight. If a kernel reads it in panels, so does this, and it is held only once."""
        layout = matrix.module.in_panels.get(matrix.weight or "")
        if layout is None:
            return self.extract(matrix, row, column)
        width, group = layout.panel, layout.group
        lane = self.apply("muli", "index", self.apply("remui", "index", row, width), group)
        place = self.apply("addi", "index", lane, self.apply("remui", "index", column, group))
        panel, step = self.apply("divui", "index", row, width), self.apply("divui", "index", column, group)
        return self.extract(packed_weight(self.b, matrix, layout), panel, step, place)


def packed_weight(b: Builder, weight: Value, layout: Layout) -> Value:
    kind = weight.type.shaped(*layout.shape(tuple(size for size in weight.shape if isinstance(size, int))))
    return b.anychip("weight", result=kind, key=weight.weight, panel=layout.panel, group=layout.group)
