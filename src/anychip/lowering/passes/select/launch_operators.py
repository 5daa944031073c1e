"""`anychip.custom(result, tensors, call)` becomes a launch of the user's kernel, or else the `result` of its fallback.

`call` is JSON: the op's name, the names of the tensors, and its other arguments.
"""

import json

from anychip.artifact.manifest import SiteChoice
from anychip.kernels.launch import Declined
from anychip.kernels.sites import Call
from anychip.lowering import native
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, Pass
from anychip.lowering.iree import executables
from anychip.lowering.passes.select.select_kernels import Selection
from anychip.lowering.user_kernels import UserKernels


def launch_operators(selection: Selection, operators: UserKernels) -> Pass:
    def rule(op: Op, b: Builder) -> Value:
        _, given, call = op.args
        name, names, others = json.loads(call)
        buffers = dict(zip(names, given, strict=True))
        site = Call(name, {key: x.type for key, x in buffers.items()}, (op.result.type,), others)
        answer = operators.offer(site, selection.target)
        if isinstance(answer, Declined):
            selection.choices.append(SiteChoice(name, op.origin.module, None, answer.reason))
            return op.operands[0]
        selection.choices.append(SiteChoice(name, op.origin.module, answer.kernel, answer.config, answer.name))
        selection.launches[answer.name] = answer
        b.declare(answer.name, executables.declare(answer, True, selection.target.loops.translation))
        return native.launch(b, [(None, answer)], buffers, {}, site.results)[0][0]

    return Pass("launch_operators", frozenset({"anychip.custom"}), rule, once=True)
