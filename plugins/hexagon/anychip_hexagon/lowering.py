"""From a program to a `Listing`. This is the only step that needs anychip's compiler."""

import math
from pathlib import Path
from typing import Any

from anychip.extend import (
    Builder,
    Op,
    Program,
    SiteChoice,
    Value,
    attributes_of,
    expand,
    rewrites,
    sole_producer,
    tensors,
)
from anychip_hexagon.listing import NUMPY, Instruction, Listing, Type, refusal
from anychip_hexagon.rules import RULES

# The heavy ops, as `anychip inspect` calls them, and the nodes that run them.
_SITES = {
    "anychip.attention": ("attention", "MatMul and Softmax"),
    "anychip.convolution": ("convolution", "Conv"),
    "anychip.linear": ("linear", "Gemm"),
    "anychip.norm": ("norm", "Normalization"),
}


def lower(program: Program, target: str, dump: Path | None) -> tuple[Listing, list[SiteChoice]]:
    """The listing, and its heavy ops. Raises `RefusalError` for what no weights could make the NPU run."""
    _check_program(program, target)
    module = expand(program, [_fuse_mean], dump, keep=RULES)
    registers = {value: number for number, value in enumerate(module.arguments)}
    inputs = [
        _type(value, f"the input {spec.name}", target)
        for value, spec in zip(module.arguments, program.signature.inputs, strict=True)
    ]
    weights, instructions, sites = {}, [], []

    def encoded(argument: Any) -> Any:
        if isinstance(argument, Value):
            return {"register": registers[argument]}
        return [encoded(item) for item in argument] if isinstance(argument, list) else argument

    *ops, terminator = module.main.ops()
    for op in ops:
        if op.name.startswith(("constant.", "prim.ListConstruct")):
            continue  # `args` has constants and lists as Python values
        what = f"{op.name} {op.origin}"
        if op.has_blocks:
            raise refusal(what, target, "the NPU has no branches or loops")
        if len(op.results) != 1 or not (op.result.is_tensor or op.name == "aten.Int.bool"):
            raise refusal(what, target, "the NPU has no such op")
        result = _type(op.result, what, target) if op.result.is_tensor else Type("i64", ())
        register = registers[op.result] = len(registers)
        if name := op.result.weight:
            weights[register] = name
            continue
        args = [op.literal()] if op.name == "vtensor.literal" else encoded(op.args)
        instructions.append(Instruction(op.name, args, attributes_of(op), register, result, str(op.origin)))
        if op.name in _SITES:
            label, nodes = _SITES[op.name]
            sites.append(SiteChoice(label, op.origin.module, "QNN", nodes))
    count = len(program.signature.result_names) + bool(program.signature.faults)
    return Listing(inputs, weights, instructions, [registers[each] for each in terminator.operands[:count]]), sites


def _check_program(program: Program, target: str) -> None:
    signature = program.signature
    for spec in signature.inputs:
        if not all(isinstance(size, int) for size in spec.shape):
            advice = "Give each input fixed sizes with shapes= (--shape), or leave that target out"
            raise refusal(f"the input {spec.name}, {spec},", target, "the NPU has no dynamic sizes", advice)
    if signature.state:
        raise refusal(f"the state {signature.state[0]}", target, "the NPU keeps nothing between calls")
    if "anychip.dequantize" in program.mlir:
        raise refusal("a quantized model", target, "this backend reads only weights of floats")
    if '"anychip.recurrence"' in program.mlir:
        advice = "Step through the sequence with nn.LSTMCell, nn.GRUCell or nn.RNNCell, or leave that target out"
        raise refusal("an LSTM, GRU or RNN layer", target, "the NPU has no loops", advice)
    dtypes = {spec.dtype for spec in (*signature.inputs, *signature.outputs)}
    dtypes |= {weight.dtype for weight in program.weights.values()}
    if program.precision != "f16" and dtypes & {"bf16", "f32", "f64"}:
        advice = 'Compile with dtype="f16" (--dtype f16), or leave that target out'
        raise refusal(f"a model in {program.precision}", target, "the NPU's only float type is f16", advice)
    for spec in signature.inputs:
        if spec.dtype == "f32":
            raise refusal(f"the input {spec.name}", target, "the model needs it in f32, and the NPU has only f16")


def _type(value: Value, what: str, target: str) -> Type:
    if value.dtype not in NUMPY:
        raise refusal(what, target, f"the NPU has no {value.dtype}")
    shape = tuple(size for size in value.shape if isinstance(size, int))
    if len(shape) != value.rank:
        raise refusal(what, target, "its size depends on a tensor's values")
    return Type(value.dtype, shape)


@rewrites("aten.div.Scalar")
def _fuse_mean(op: Op, b: Builder) -> Value | None:
    """A sum that is divided by its count becomes a mean, since the sum alone may not fit in f16."""
    total = sole_producer(op.args[0], "aten.sum.dim_IntList")
    if total is None or not (x := total.operands[0]).type.is_static or op.result.dtype != total.result.dtype:
        return None
    if math.prod(total.result.shape) * op.args[1] != math.prod(x.shape):
        return None
    return b.aten("mean.dim", tensors.cast(b, x, op.result.dtype), *total.args[1:3], None, result=op.result.type)
