"""Find the layers of a step that adapters can change, and give a program the inputs and the ops for those."""

from collections import defaultdict
from collections.abc import Mapping

from anychip.core import lora
from anychip.core.lora import AdaptedLayer, AdapterRoom, Part
from anychip.core.program import STORED, Derivation, Parameter, Program, Signature, Symbol, TensorSpec, Tree
from anychip.core.records import replace
from anychip.core.shapes import TensorType, parse_dim, product
from anychip.lowering.ir import rewriter
from anychip.lowering.ir.graph import Module, Op, Value
from anychip.lowering.passes.adapt.add_lora import add_lora, weight_name
from anychip.ops.dequantize import DEQUANTIZE

_QUANTIZED = ("quantize", STORED)


def find_layers(step: Program, transposed: Mapping[str, bool]) -> tuple[AdaptedLayer, ...]:
    """The layers with a part that one of these modules gives. `transposed` is by the name of a module's weight.

    A module is left out unless its weight is read in one form, and only by linear layers with a row for each token.
    """
    module, forms, unfit = Module(step.mlir), defaultdict[str, set[str]](set), set[str]()
    matrices: dict[str, tuple[Derivation, str]] = {}
    for op in module.ops():
        if op.name not in ("anychip.weight", DEQUANTIZE.name):
            continue
        derivation = step.weights[name := str(weight_name(op.result))]
        if op.name == DEQUANTIZE.name:
            (derivation,) = derivation.inputs
        elif derivation.transform in _QUANTIZED:
            continue
        for source in derivation.source_names():
            forms[source].add(name)
        if all(_multiplies_tokens(user, op.result) for user in op.result.users):
            matrices[name] = derivation, op.result.dtype
        else:
            unfit.update(derivation.source_names())

    def part(derivation: Derivation) -> Part:
        made, swapped = _without(derivation, "swap_halves")
        source, is_transposed = _without(made, "transpose")
        name = source.options.get("name", "") if source.transform == "source" else ""
        if name in unfit or len(forms[name]) != 1 or transposed.get(name) != is_transposed:
            return Part(derivation.shape[0])
        names = (each.removesuffix(".weight") for each in step.sources[name].names if each.endswith(".weight"))
        return Part(derivation.shape[0], tuple(names), swapped)

    layers = (
        AdaptedLayer(name, dtype, x.shape[-1], tuple(map(part, x.inputs if x.transform == "concatenate" else [x])))
        for name, (x, dtype) in matrices.items()
    )
    return tuple(layer for layer in layers if any(each.modules for each in layer.parts))


def _without(derivation: Derivation, transform: str) -> tuple[Derivation, bool]:
    return (derivation.inputs[0], True) if derivation.transform == transform else (derivation, False)


def _multiplies_tokens(op: Op, weight: Value) -> bool:
    if op.name != "anychip.linear" or op.operands.count(weight) != 1 or op.operands[1] != weight:
        return False
    return op.block == op.module.main and product(op.operands[0].shape[:-1]) == parse_dim("tokens")


def with_room(program: Program, room: AdapterRoom) -> Program:
    """The program with the inputs that `core.lora` lists, which come before any that are donated."""
    specs = [
        TensorSpec(lora.RANKS, "i32", ("tokens", 2)),
        TensorSpec(lora.TILES, "i32", (lora.TILES, lora.HEAD + lora.TILE)),
    ]
    specs += [TensorSpec(lora.pool_name(n), x.dtype, (f"ranks{n}", x.pool_width)) for n, x in enumerate(room.layers)]
    module, first = Module(program.mlir, program.weights), len(program.signature.inputs) - program.signature.donated
    kinds = [TensorType(tuple(parse_dim(str(size)) for size in spec.shape), spec.dtype) for spec in specs]
    rewriter.insert_inputs(module, first, kinds)
    rewriter.apply(module, add_lora(room.layers, room.max_rank, first))
    return replace(program, mlir=module.text(), signature=_with_inputs(program.signature, first, specs))


def _with_inputs(signature: Signature, first: int, specs: list[TensorSpec]) -> Signature:
    def moved(tree: Tree) -> Tree:
        is_later = tree.kind == "tensor" and tree.value >= first
        return replace(
            tree, value=tree.value + len(specs) if is_later else tree.value, children=tuple(map(moved, tree.children))
        )

    parameters = [replace(each, tree=moved(each.tree)) for each in signature.parameters]
    parameters += [Parameter(spec.name, Tree("tensor", n), positional=False) for n, spec in enumerate(specs, first)]
    symbols = (*signature.symbols, *(Symbol(str(spec.shape[0])) for spec in specs[1:]))  # a step has `tokens`
    inputs = (*signature.inputs[:first], *specs, *signature.inputs[first:])
    return replace(signature, parameters=tuple(parameters), inputs=inputs, symbols=symbols)
