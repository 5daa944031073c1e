"""`anychip.custom(result, tensors, call)` becomes a launch of the user's kernel, or else the `result` of its fallback.

`call` is JSON: the op's name, the names of the tensors, and its other arguments.
"""

import json
from collections.abc import Mapping
from typing import Any

from anychip.artifact.manifest import SiteChoice
from anychip.core.shapes import Dim, Product
from anychip.core.target import TritonChip
from anychip.errors import RefusalError
from anychip.kernels.launch import Declined, Launch
from anychip.kernels.sites import Size
from anychip.kernels.triton import custom
from anychip.lowering import native
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, Pass
from anychip.lowering.iree import executables
from anychip.lowering.passes.select.select_kernels import Selection
from anychip.lowering.user_kernels import CompiledKernel, UserKernels


def launch_operators(selection: Selection, operators: UserKernels) -> Pass:
    def rule(op: Op, b: Builder) -> Value:
        fallback, given, call = op.args
        name, names, others = json.loads(call)
        buffers = dict(zip(names, given, strict=True))
        chip = None if selection.target.plain else selection.target.triton
        types = [[x.dtype, *map(str, x.shape)] for x in (*given, fallback)]
        key = json.dumps([selection.target.name, call, types])
        answer: Launch | Declined
        if chip and name not in operators.given and (kept := operators.compiled.get(key)):
            answer, dims = kept.launch(), kept.dims
        else:
            answer, dims = _offer(name, operators.given.get(name), chip, buffers, others, fallback.dtype)
        if isinstance(answer, Declined):
            selection.choices.append(SiteChoice(name, op.origin.module, None, answer.reason))
            return op.operands[0]
        selection.choices.append(SiteChoice(name, op.origin.module, answer.kernel, answer.config, answer.name))
        operators.compiled[key] = CompiledKernel.of(answer, dims)
        selection.launches[answer.name] = answer
        b.declare(answer.name, executables.declare(answer))
        return native.launch(b, [(None, answer)], buffers, dims, op.result.type)[0]

    return Pass("launch_operators", frozenset({"anychip.custom"}), rule, once=True)


def _offer(
    name: str, operator: custom.Operator | None, chip: TritonChip | None, buffers: Mapping[str, Value],
    others: Mapping[str, Any], dtype: str,
) -> tuple[Launch | Declined, dict[str, Dim]]:  # fmt: skip
    """With the sizes that the launch takes at run time."""
    if chip is None:
        return Declined("this build has no Triton"), {}
    if operator is None or operator.configure is None:
        return Declined("its kernel was not given"), {}
    try:
        chosen = operator.configure(**{key: x.type for key, x in buffers.items()}, **others)
        if not isinstance(chosen, custom.Configuration | None):
            raise TypeError(f"it returns a {type(chosen).__name__}, not a Configuration")
    except Exception as error:
        raise RefusalError(f"The configure function of {name} failed: {error!r}") from error
    if chosen is None:
        return Declined("its configure function declined"), {}
    dims = {key: size for key, size in chosen.arguments.items() if isinstance(size, Product)}
    types = {key: x.dtype for key, x in buffers.items()} | {"out": dtype}
    constants = {key: x for key, x in {**others, **chosen.arguments}.items() if key not in dims}
    sizes = {key: Size(None, size.factor) for key, size in dims.items()}
    return custom.offer(operator, types, sizes, constants, chosen, chip), dict(dims)
