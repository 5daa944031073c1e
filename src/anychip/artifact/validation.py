"""Check that a manifest's parts fit together, before anything is sized or indexed by them."""

import keyword
import math
from collections.abc import Collection, Mapping, Sequence

from anychip.artifact.manifest import Case, Entry, Manifest
from anychip.core import lora, sizes
from anychip.core.dtypes import NUMPY
from anychip.core.program import STORED, Derivation, Dim, Program, Signature, TensorSpec, Tree
from anychip.weights.layouts import Layout

_MAX_ELEMENTS, _MAX_AXES, _MAX_PANEL = 1 << 40, 32, 1 << 12
_MAX_REFERENCE = 1 << 32  # bytes of an input, which is made whole in memory


def check(manifest: Manifest) -> None:
    """Check that the manifest is consistent. Raises `ValueError`."""
    kinds = [entry.kind for entry in manifest.entries.values()]
    require(kinds[:1] == ["method"], "its first entry is not a method")
    require((manifest.generation is not None) == ("step" in kinds), "it has only a part of what generating needs")
    weights: dict[str, Derivation] = {}
    state: dict[str, Derivation] = {}
    for name, entry in manifest.entries.items():
        require(entry.name == name and "/" not in name, f"the entry {name!r:.40} has an impossible name")
        source, sources = manifest.entries.get(entry.of or name), ["method", *["step"] * (entry.kind == "traced")]
        require(source and source.kind in sources, f"{name} is made from a missing method")
        outputs = {spec.name: spec.dtype for spec in entry.signature.outputs}
        require(all(outputs.get(probe.id) == probe.dtype for probe in entry.probes), f"{name} lacks a probe")
        _entry(entry)
        for weight, derivation in entry.file_weights.items():
            require(weights.setdefault(weight, derivation) == derivation, f"{weight} is made in two ways")
        for key in entry.signature.state:
            first = entry.program.weights[key]
            require(state.setdefault(key, first) == first, f"the state {key} has two types")
    for name, layout in manifest.layouts.items():
        _layout(name, layout, weights)
    require(manifest.quantization is None or manifest.quantization.float_bytes > 0, "its model has no bytes")
    for step in (entry for entry in manifest.entries.values() if entry.kind == "step"):
        _room(manifest.lora, step.signature, manifest.entries[step.of or step.name])


def _room(room: lora.AdapterRoom | None, step: Signature, method: Entry) -> None:
    layers = room.layers if room else ()
    pools = [(x.name, x.dtype, x.shape[1:]) for x in step.inputs if x.name.startswith(f"{lora.POOLS}.")]
    fits = pools == [(lora.pool_name(n), x.dtype, (x.pool_width,)) for n, x in enumerate(layers)]
    possible = all(min(x.inputs, *x.widths, len(x.parts)) > 0 for x in layers)
    require(fits and possible and (not room or 0 < room.max_rank <= lora.MAX_RANK), "its adapters do not fit its step")
    counts = {len(case.gains) for case in (*method.cases, *(method.seeded_cases or ())) if case.adapted}
    require(counts <= {len(room.modules if room else ())}, "its reference has other adapters")


def _entry(entry: Entry) -> None:
    program = entry.program
    _signature(program.signature, program)
    for name, source in program.sources.items():
        _tensor(name, source.dtype, source.shape)
        require(source.names[:1] == (name,), f"{name} has another name")
    for name, derivation in program.weights.items():
        _derivation(name, derivation, program)
    for binding in (binding for module in entry.modules for binding in module.bindings):
        _layout(binding.weight, binding.layout, program.weights)
    for case in (*entry.cases, *(entry.seeded_cases or ())):
        _case(case, program)


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def _tensor(name: str, dtype: str, shape: Sequence[Dim], maximum: int = _MAX_ELEMENTS) -> None:
    known = [size for size in shape if isinstance(size, int)]
    require(dtype in NUMPY, f"{name} has the type {dtype!r:.20}")
    possible = len(shape) <= _MAX_AXES and min(known, default=0) >= 0 and math.prod(filter(None, known)) <= maximum
    require(possible, f"{name} has an impossible shape")


def _size(size: object, symbols: Collection[str]) -> None:
    formula = isinstance(size, str) and sizes.is_expression(size) and {*sizes.symbols_in(size)} <= {*symbols}
    require(formula or isinstance(size, int), f"{size!r:.40} is not a size")


def _signature(signature: Signature, program: Program) -> None:
    symbols, inputs = [symbol.name for symbol in signature.symbols], len(signature.inputs)
    for spec in (*signature.inputs, *signature.outputs):
        _tensor(spec.name, spec.dtype, spec.shape)
    for size in (*(size for spec in signature.inputs for size in spec.shape), *signature.conditions):
        _size(size, symbols)
    for size in (size for spec in signature.outputs for size in spec.shape if size != "?"):
        _size(size, symbols)
    given = [position for parameter in signature.parameters for position in _leaves(parameter.tree, symbols)]
    require(sorted(given) == list(range(inputs)), "its parameters are not its inputs")
    require(all(each.fill is None or each.tree.kind == "tensor" for each in signature.parameters), "a fill is stray")
    require({*_leaves(signature.result, symbols)} <= {*range(len(signature.outputs))}, "it returns a missing output")
    require({*signature.mutated_inputs} <= {*range(inputs)}, "it changes a missing input")
    require({*signature.state} <= program.weights.keys(), "its state is not among its weights")
    require({*signature.read_only, *signature.in_place} <= {*signature.state}, "it uses state that it does not have")
    require(0 <= signature.donated <= min(inputs, len(signature.outputs)), "it keeps more inputs than it has")


def _leaves(tree: Tree, symbols: Collection[str]) -> list[int]:
    if tree.kind == "tensor":
        require(type(tree.value) is int, "a tensor has no position")
        return [tree.value]
    if tree.kind == "size":
        _size(tree.value, symbols)
    if tree.kind in ("dict", "namedtuple"):
        require(len({*tree.keys}) == len(tree.keys) == len(tree.children), f"a {tree.kind} lacks keys")
    if tree.kind == "namedtuple":
        names = tree.value, *tree.keys
        require(all(isinstance(n, str) and n.isidentifier() and not keyword.iskeyword(n) for n in names), "bad names")
    return [position for child in tree.children for position in _leaves(child, symbols)]


def _derivation(name: str, derivation: Derivation, program: Program) -> None:
    _tensor(name, derivation.dtype, derivation.shape)
    if derivation.transform == "source":
        source = derivation.options.get("name")
        require(isinstance(source, str) and source in program.sources, f"{name} is made from a missing tensor")
    else:
        require(
            derivation.inputs and (derivation.transform != STORED or "why" in derivation.options),
            f"{name} is made from nothing",
        )
    for part in derivation.inputs:
        _derivation(name, part, program)


def _layout(name: str, layout: Layout, weights: Mapping[str, Derivation]) -> None:
    require(name in weights, f"{name} is not a weight")
    shape = weights[name].shape
    require(0 <= layout.panel <= _MAX_PANEL and layout.group > 0, f"{name} has an impossible layout")
    fits = not layout.panel or (len(shape) > 1 and math.prod(shape[1:]) % layout.group == 0)
    require(fits, f"{name} does not fit its layout")


def _case(case: Case, program: Program) -> None:
    signature, weights = program.signature, program.weights
    state = tuple(TensorSpec(name, weights[name].dtype, weights[name].shape) for name in signature.state)
    require(case.state in ((), state), "its reference has other state")
    require(len(case.inputs) == len(signature.inputs), "its reference has other inputs")
    for stored, spec in zip(case.inputs, signature.inputs, strict=True):
        _tensor(stored.name, stored.dtype, stored.shape, _MAX_REFERENCE // NUMPY[spec.dtype].itemsize)
        fixed = [isinstance(b, str) or a == b for a, b in zip(stored.shape, spec.shape, strict=True)]
        known = all(isinstance(size, int) for size in stored.shape)
        require(stored.dtype == spec.dtype and all(fixed) and known, f"its reference does not fit {spec.name}")
    require(case.outputs is None or len(case.outputs) == len(signature.result_names), "its reference lacks outputs")
    for output in filter(None, (*(case.outputs or ()), case.adapted)):
        _tensor(output.spec.name, output.spec.dtype, shape := output.spec.shape)
        known = all(isinstance(size, int) for size in shape) and 0 <= output.outliers < 1
        require(known and 0 <= output.samples <= math.prod(map(int, shape)), "its reference has impossible samples")
