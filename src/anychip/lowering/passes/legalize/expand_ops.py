"""An op that no kernel took becomes its fallback: its definition in PyTorch, traced."""

from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, rewrites
from anychip.lowering.ir.tracing import tracing, unwrap, wrap
from anychip.ops.base.registry import operators


@rewrites(*operators())
def expand_ops(op: Op, b: Builder) -> list[Value] | None:
    operator = operators()[op.name]
    with tracing(b):
        traced = operator.expand(op, *wrap(b, op.args), **operator.attributes(op))
    if traced is None:
        return None
    values = unwrap(traced if isinstance(traced, tuple) else [traced])
    return [b.retyped(value, result.type) for value, result in zip(values, op.results, strict=True)]
