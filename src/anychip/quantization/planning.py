"""Decide which weights are quantized, and by which scheme."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass

from anychip.core.program import Derivation, Program
from anychip.core.records import replace
from anychip.errors import CompileError
from anychip.lowering.ir.graph import Module, Op, Value
from anychip.lowering.passes.precision.quantize_weights import READERS
from anychip.ops.route import ROUTE
from anychip.support.checksums import checksum
from anychip.weights.packing import PackedWeight
from anychip.weights.schemes import FLOAT, Quantization

_FLOATS = ("f32", "f16", "bf16")
Programs = Collection[Program]  # the methods of one model, which are quantized alike


def joined(programs: Programs) -> Program:
    """The first, with the weights and the sources of all."""
    weights = {name: each for program in programs for name, each in program.weights.items()}
    sources = {name: each for program in programs for name, each in program.sources.items()}
    return replace(next(iter(programs)), weights=weights, sources=sources)


@dataclass(frozen=True)
class QuantizationPlan:
    """A recipe and a checkpoint's own codes, which decide each weight's scheme."""

    recipe: Quantization | None
    given: Mapping[str, PackedWeight]  # a checkpoint's own codes, by source

    @staticmethod
    def of(recipe: Quantization | None, exported: Programs, packed: Mapping[str, PackedWeight]) -> "QuantizationPlan":
        sources = joined(exported).sources.items()
        if recipe:
            recipe.check_patterns([name for _, source in sources if len(source.shape) > 1 for name in source.names])
        return QuantizationPlan(
            recipe, {key: packed[name] for key, source in sources for name in source.names if name in packed}
        )

    def kinds(self, exported: Programs) -> dict[str, Hashable]:
        """Each source's kind. Sources of different kinds must not be joined."""
        sources = joined(exported).sources.items()
        named = {key: self.recipe and self.recipe.named_scheme(source.names) for key, source in sources}
        return named | {key: (p.packing, p.order is not None and checksum(p.order)) for key, p in self.given.items()}

    def schemes(self, programs: Programs) -> dict[str, str]:
        """The scheme of each weight that is to be quantized here, in the order of their first use."""
        schemes, program = {}, joined(programs)
        for name, layers in _layers(programs).items() if self.recipe else ():
            source = program.weights[name].source_names()[0]
            if source not in self.given and (scheme := self._scheme(layers, program.sources[source].names)) != FLOAT:
                schemes[name] = scheme
        return schemes

    def _scheme(self, layers: list[Op], names: tuple[str, ...]) -> str:
        assert self.recipe is not None
        named, kinds = self.recipe.named_scheme(names), {layer.name for layer in layers}
        if "aten.embedding" in kinds:
            return "int8" if named in ("w8a8", "fp8", "mxfp4") else named or self.recipe.embeddings
        if any(_routes(layer.result) for layer in layers):  # a small error there would choose other experts
            return named or FLOAT
        if "anychip.convolution" not in kinds:
            return named or self.recipe.scheme
        dense = all(layer.attribute("groups") == 1 for layer in layers) and layers[0].operands[1].shape[1] != 1
        wanted = named in ("w8a8", "int8") or (named is None and self.recipe.scheme == "w8a8")
        return (named or "w8a8") if dense and wanted else FLOAT

    def taken_over(self, programs: Programs) -> dict[str, PackedWeight]:
        """The checkpoint's codes, by weight."""
        layers, taken = _layers(programs), {}
        for name, derivation in joined(programs).weights.items():
            if not self.given.keys().isdisjoint(derivation.source_names()):
                if name not in layers:
                    raise CompileError(f"{name} is quantized in the checkpoint, but not only linear layers read it.")
                pieces = [self.given[source] for source in _stacked(derivation)]
                taken[name] = replace(PackedWeight.joined(pieces), order=pieces[0].order) if pieces[1:] else pieces[0]
        return taken


def _routes(value: Value, reach: int = 4) -> bool:
    """Whether a router reads it, within so many light ops."""
    light = (user for user in value.users if user.name.startswith("aten.") and reach)
    return any(user.name == ROUTE.name for user in value.users) or any(
        _routes(user.result, reach - 1) for user in light
    )


def _stacked(derivation: Derivation) -> list[str]:
    """The sources whose rows make up a weight.

    Codes have a row for each output whichever way their source is stored, and nothing is folded into them.
    """
    assert derivation.transform in ("source", "transpose", "reshape", "concatenate"), derivation.transform
    return [name for part in derivation.inputs for name in _stacked(part)] or derivation.source_names()


def _layers(programs: Programs) -> dict[str, list[Op]]:
    """The float weights that are read only as the weight of a layer, and those layers."""
    layers, others = dict[str, list[Op]](), {name for each in programs for name in each.signature.state}
    for op in (op for program in programs for op in Module(program.mlir).ops()):
        for position, operand in enumerate(op.operands):
            if name := operand.weight:
                fits = READERS.get(op.name) == position and operand.dtype in _FLOATS and 0 not in operand.shape
                layers.setdefault(name, []).append(op) if fits else others.add(name)
    return {name: ops for name, ops in layers.items() if name not in others}
