"""Make a program also return the value that leaves each PyTorch module, without changing which kernels run.

A value inside a branch, a loop or a called function cannot be returned. Their results stand for all that they run.
"""

from collections import Counter
from collections.abc import Iterable

from anychip.artifact.manifest import Probe, SiteIndex
from anychip.artifact.traced_code import with_probes
from anychip.core.program import Origin, Program
from anychip.core.records import replace
from anychip.lowering.ir import rewriter
from anychip.lowering.ir.graph import Module, Op, Value
from anychip.ops.base.registry import operators
from anychip.ops.dequantize import DEQUANTIZE

_DTYPES = frozenset({"bool", "i8", "i16", "i32", "i64", "u8", "f16", "bf16", "f32", "f64"})
# They compute nothing on their own, and can be as large as the weights.
_GIVEN = frozenset({"anychip.weight", "vtensor.literal", "aten.full", "aten.expand"})
_GIVEN |= {name for name, operator in operators().items() if operator.fused_into_reader}


def instrument(program: Program, heavy: frozenset[str]) -> tuple[Program, tuple[Probe, ...]]:
    """The program with its probes as further results.

    `heavy` names the ops that are offered to kernels. The probes are in the order in which they are computed.
    """
    module = Module(program.mlir, program.weights)
    rewriter.remove_dead_ops(module)
    chosen = _choose(module, heavy)
    signature, results = program.signature, module.main.terminator.operands
    first, count = len(signature.outputs) - signature.donated, len(signature.result_names)
    state = dict(zip(signature.state, results[count - len(signature.state) : count], strict=True))
    in_place = [*results[first : len(signature.outputs)], *(state[name] for name in signature.in_place)]
    for value in (*in_place, *results[count : count + bool(signature.faults)]):  # the flags are ours, not the model's
        chosen.pop(value, None)
    probes: dict[Value, Probe] = {}
    behind: dict[Value, tuple[tuple[str, ...], tuple[SiteIndex, ...]]] = {}  # the nearest probes, and the sites since
    seen: Counter[str] = Counter()
    for number, op in enumerate(module.main.ops()):
        parts = [op, *op.reached()]
        sources = [behind[x] for part in parts for x in part.operands if x in behind and part.name != "aten.size.int"]
        feeds = tuple(dict.fromkeys(feed for its_feeds, _ in sources for feed in its_feeds))
        sites = tuple(dict.fromkeys(site for _, its_sites in sources for site in its_sites))
        for place in (part.origin.module for part in parts if part.name in heavy):
            sites += (SiteIndex(place, seen[place]),)
            seen[place] += 1
        for position, result in enumerate(op.results):
            behind[result] = feeds, sites
            if result in chosen:
                name, origin = chosen[result]
                probes[result] = Probe(f"{number}.{position}", name, origin, result.dtype, feeds, sites)
                behind[result] = (probes[result].id,), ()
    rewriter.add_results(module, first, list(probes))
    signature = with_probes(signature, tuple(probes.values()))
    return replace(program, mlir=module.text(), signature=signature), tuple(probes.values())


def _choose(module: Module, heavy: frozenset[str]) -> dict[Value, tuple[str, Origin]]:
    """The values to return, each with the op and the place that it is reported under."""
    chosen: dict[Value, tuple[str, Origin]] = {}
    for op in module.main.ops():
        for result in op.results:
            if not result.is_tensor or result.dtype not in _DTYPES or op.name in _GIVEN or 0 in result.shape:
                continue
            users = result.users
            if any(user.block != module.main for user in users) or op.has_blocks or op.callee:
                chosen.setdefault(result, (op.name, op.origin))
            elif op.name in heavy and _are_written(users, operators()[op.name].layout(op)):
                # The kernel writes the permuted form, but only as long as nothing reads the other.
                chosen |= {user.result: (op.name, op.origin) for user in users}
            elif _is_joined(op) and _all_are(users, "aten.slice.Tensor"):
                # It does the work of several modules, and each slice names its own.
                chosen |= {user.result: (op.name, user.origin) for user in users}
            elif op.name in heavy or _leaves_module(op, users):
                chosen.setdefault(result, (op.name, op.origin))
    return chosen


def _all_are(ops: Iterable[Op], name: str) -> bool:
    return all(op.name == name for op in ops)


def _are_written(users: Iterable[Op], layout: tuple[int, ...]) -> bool:
    return all(user.name == "aten.permute" and tuple(user.args[1]) == layout for user in users)


def _is_joined(op: Op) -> bool:
    if op.name != "anychip.linear":
        return False
    packed = op.operands[1].made_by(DEQUANTIZE.name)
    derivation = op.module.weights.get((packed.operands[0] if packed else op.operands[1]).weight or "")
    return derivation is not None and (derivation.inputs[0] if packed else derivation).transform == "concatenate"


def _leaves_module(op: Op, users: Iterable[Op]) -> bool:
    return any(user.name == "func.return" or user.origin.module != op.origin.module for user in users)
