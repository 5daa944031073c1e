"""Each `anychip.weight` becomes a named IREE parameter, which the runtime supplies."""

from dataclasses import dataclass, field

from anychip.artifact.manifest import Binding
from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, Pass, Text
from anychip.lowering.iree import native
from anychip.weights.layouts import Layout


@dataclass
class Binder:
    """The pass, and the parameters that it declared."""

    bindings: dict[tuple[str, Layout], Binding] = field(default_factory=dict)

    def as_pass(self) -> Pass:
        return Pass("bind_weights", frozenset({"anychip.weight"}), self._bind)

    def _bind(self, op: Op, b: Builder) -> Value:
        kind = op.result.type
        if 0 in kind.shape:
            return tensors.full(b, kind, 0)
        weight, layout = op.attribute("key"), Layout(op.attribute("panel") or 0, op.attribute("group") or 1)
        key = self.bindings.setdefault((weight, layout), Binding(f"w{len(self.bindings)}", weight, layout)).key
        stored = kind.of("i8") if kind.dtype == "bool" else kind  # IREE would expect packed bits
        b.declare(key, f'util.global private @{key} = #flow.parameter.named<"model"::"{key}"> : {stored.builtin()}')
        (loaded,) = b.create("util.global.load", [], [stored.builtin()], **{"global": Text(f"@{key}")})
        value = native.from_builtin(b, loaded, stored)
        return tensors.elementwise(b, "ne.Scalar", value, 0, dtype="bool") if kind.dtype == "bool" else value
