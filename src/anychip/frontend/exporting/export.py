"""Run torch.export and our decompositions, and put their failures into a few lines."""

import io
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr
from functools import partial
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo.exc import TorchRuntimeError, UncapturedHigherOrderOpError
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, PendingUnbackedSymbolNotFound

from anychip.errors import AnychipError, CompileError
from anychip.frontend.decompositions import decomposition_table
from anychip.frontend.decompositions.registry import Unsupported
from anychip.frontend.exporting import control_flow, custom_ops, experts, packed_sequences, recurrent, substitutes
from anychip.frontend.exporting.examples import Examples
from anychip.frontend.exporting.gathered_weights import GatheredWeightsMode
from anychip.frontend.exporting.idioms import IdiomMode
from anychip.frontend.fx import origins, questions
from anychip.frontend.precision.autocast import Autocast
from anychip.frontend.state.counters import following
from anychip.frontend.state.snapshot import Snapshot
from anychip.frontend.state.writes import WriteTracker
from anychip.support.progress import log

_BY_VALUES = (
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
    DataDependentOutputException,
    DynamicOutputShapeException,
)
_WITH_COND = (
    "For an `if`, write y = torch.cond(condition, lambda x: if_true(x), lambda x: if_false(x), (x,)).\n"
    "For a `while`, use torch.while_loop. If the condition always holds, say so with torch._check(condition)."
)


def export(
    module: nn.Module, examples: Examples, narrow: torch.dtype | None, more: Mapping[str, Callable[..., Any]]
) -> tuple[ExportedProgram, list[str]]:
    """The program, and the slots that the call changed without the program doing so. `more` is as for `decompose`."""
    return substitutes.keeping_sizes_dynamic(partial(_trace, module, examples, narrow, more))


def _trace(
    module: nn.Module, examples: Examples, narrow: torch.dtype | None, more: Mapping[str, Callable[..., Any]]
) -> tuple[ExportedProgram, list[str]]:
    before, writes = Snapshot(module), WriteTracker()
    with ExitStack() as modes:
        modes.callback(before.restore)  # a closure's list would keep fake tensors
        for mode in (_explained(module), torch.no_grad(), fx.traceback.preserve_node_meta(), origins.LineRecorder()):
            modes.enter_context(mode)
        with (
            questions.watching(is_first_trace=True),
            IdiomMode(),
            recurrent.RecurrentMode(),
            experts.GroupedMode(),
            GatheredWeightsMode(),
            packed_sequences.tracing(),
            substitutes.in_place_for(module),
            following(module),
            Autocast(narrow) if narrow else nullcontext(),
            writes.watching(module),
            custom_ops.ExpansionMode(more) if more else nullcontext(),
        ):
            traced = torch.export.export(module, examples.args, examples.kwargs, dynamic_shapes=examples.dynamic_shapes)
    packed_sequences.refuse_other_uses(traced)
    traced._guards_code = []  # the signature has them. Tracing them again would tie each `min` to the example's side
    control_flow.spell_out_constants(traced)
    return traced, writes.hidden


def decompose(exported: ExportedProgram, more: Mapping[str, Callable[..., Any]]) -> ExportedProgram:
    """A new program, free of mutation, in the ops that lower correctly. `more` has rules for ops by their names."""
    ops = {custom_ops.named(name) for name in more}
    while True:
        with _explained(exported.graph_module), questions.watching(is_first_trace=False):
            table = decomposition_table() | recurrent.DECOMPOSITIONS | experts.DECOMPOSITIONS
            table |= {op: more[op.name()] for op in ops}
            decomposed: ExportedProgram = exported.run_decompositions(table)
        # Once an op has been defined twice, PyTorch may trace it as another object than `torch.ops` gives.
        missed = {op for op in custom_ops.called(decomposed) if op.name() in more} - ops
        if not missed:
            control_flow.convert(decomposed.graph)
            return decomposed
        ops |= missed


@contextmanager
def _explained(module: nn.Module) -> Iterator[None]:
    chatter = io.StringIO()  # a failed export prints its whole partial graph
    logger = logging.getLogger("torch")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with redirect_stderr(chatter), warnings.catch_warnings(action="ignore"):
            yield
    except AnychipError:
        raise
    except Unsupported as error:
        cause = str(error).partition("\n\nWhile executing")[0]
        raise CompileError(f"Cannot compile an op of the model: it {cause}") from error
    except _BY_VALUES as error:
        raise CompileError(
            f"The model decides in Python by a tensor's values {origins.of_error(error, module)}.\n{_WITH_COND}"
        ) from error
    except Exception as error:
        lines = [line.strip()[:300] for line in str(error).splitlines() if line.strip()]
        if fault := _fault_of_body(error):
            raise CompileError(
                f"PyTorch cannot trace the body of a branch or a loop {origins.of_error(error, module)}: {fault}"
            ) from error
        about_shapes = "onstraint" in str(error) or "dynamic_shapes" in str(error)
        way_out = (
            "Give dynamic_shapes or --shape to match." if about_shapes else "Check that the model runs on these inputs."
        )
        raise CompileError(
            f"torch.export failed {origins.of_error(error, module)}: {type(error).__name__}: "
            + "\n".join([*lines[: 4 if about_shapes else 2], way_out])
        ) from error
    finally:
        logger.setLevel(level)
        if chatter.getvalue():
            log.debug("%s", chatter.getvalue())


def _fault_of_body(error: Exception) -> str | None:
    """What is wrong with a body and a way out, from Dynamo's long report."""
    report = str(error)
    if "might be aliasing the input" in report or "do not support aliasing" in report:
        return "it returns one of its operands, or two of those share memory.\nPass or return a clone()."
    if "'aten.copy_.default' is not functional" in report or "register_buffer_assignment_hook" in report:
        return "it changes a buffer.\nReturn the new value, and assign it to the buffer afterwards."
    if isinstance(error, TorchRuntimeError) and (found := re.search(r"got \w+\(.(.*).\)", report)):
        return f"{found[1][:300]}\nUnder dtype=, give the tensors that a body makes the dtype of its operands."
    if isinstance(error, UncapturedHigherOrderOpError) and (found := re.search(r"Explanation: (.*)", report)):
        return f"{found[1][:300]}\nWrite the body with tensor ops alone."
    return None
