"""Export each method of a model from a private copy. If that shows state outside the buffers, export it with that."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from anychip.core.methods import FORWARD, in_method
from anychip.core.records import replace
from anychip.errors import CompileError, RefusalError
from anychip.frontend.decompositions.axes import NARROW
from anychip.frontend.exporting import examples, export
from anychip.frontend.exporting.examples import Examples
from anychip.frontend.module.copying import named_tensors, on_cpu, private_copy
from anychip.frontend.module.methods import calling
from anychip.frontend.precision.autocast import fine_epsilons
from anychip.frontend.state import lifting, shared_state
from anychip.frontend.state.dry_run import refusal
from anychip.frontend.subject import Subject


class ExportedMethod(NamedTuple):
    """One method's exported program, with the module and the example that it came from."""

    subject: Subject  # a call of its model runs the method, and all of its state is in buffers
    module: nn.Module  # the copy that was traced
    example: Examples
    program: ExportedProgram


def export_methods(subjects: Sequence[Subject], dtype: torch.dtype | None) -> list[ExportedMethod]:
    model, first = subjects[0].model, subjects[0].method
    if isinstance(model, ExportedProgram):
        return [_as_exported(subjects[0], model, dtype)]
    if len(subjects) > 1 or first != FORWARD:
        model = calling(model, first)
    traces, changed = dict[str, ExportedMethod](), dict[str, list[str]]()
    for subject in subjects:
        with in_method(name := subject.method):
            try:
                traces[name], changed[name] = _traced(subject, model, dtype, len(subjects) > 1)
            except CompileError as error:
                if slots := [slot for its in changed.values() for slot in its]:
                    advice = f"If it reads {' or '.join(slots[:3])}, which another method sets, start that as a tensor."
                    error.args = (f"{error}\n{advice}",)
                raise
    if not (state := shared_state.find(model, {name: each.example for name, each in traces.items()}, changed)):
        return list(traces.values())
    model = lifting.lifted(model, state)
    for subject in subjects:
        with in_method(subject.method):
            try:
                traces[subject.method], _ = _traced(subject, model, dtype, len(subjects) > 1)
            except RefusalError:
                raise
            except CompileError as error:
                raise refusal(state, f"as a buffer, {str(error).splitlines()[0].rstrip('.')}") from error
    return list(traces.values())


def _as_exported(subject: Subject, program: ExportedProgram, dtype: torch.dtype | None) -> ExportedMethod:
    if dtype or subject.dynamic_shapes is not None:
        raise CompileError("An ExportedProgram has its dtypes and shapes fixed. Pass the module, or export it again.")
    args, kwargs = pytree.tree_map(lambda x: examples.own_tensor(x, None), (subject.args, dict(subject.kwargs)))
    module = private_copy(program.module(check_guards=False), lambda _, tensor: on_cpu(tensor))
    return ExportedMethod(subject, module, Examples(args, kwargs, None, [], (args, kwargs)), program)


def _traced(
    subject: Subject, model: nn.Module, dtype: torch.dtype | None, turns: bool
) -> tuple[ExportedMethod, list[str]]:
    """Export one method, and also give the slots that the call changed in Python.

    `turns` says that `model` may be running another method.
    """

    def convert(_: str, tensor: Tensor) -> Tensor:
        return on_cpu(tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor)

    model = calling(model, subject.method) if turns else model
    module, narrow = private_copy(model, convert), dtype if dtype in NARROW else None
    example = examples.prepare(subject, module, dtype)
    given = [*dict(named_tensors(model)).values(), *pytree.tree_leaves(example.unrounded)]
    narrowed = narrow and all(getattr(each, "dtype", None) != narrow for each in given)
    with fine_epsilons(narrow) if narrow and narrowed else nullcontext():
        program, changed = export.export(module, example, narrow, subject.decompositions)
    return ExportedMethod(replace(subject, model=model), module, example, program), changed
