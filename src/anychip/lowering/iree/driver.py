"""Run iree-compile in a process of its own, and put its failures into a few lines."""

import re
import subprocess
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool
from msgspec import to_builtins

from anychip.artifact import plan_section
from anychip.artifact.iree_module import IreeModule
from anychip.artifact.launch_plan import NO_RECORDER, PLAIN_PATH, PLAN_VERSION, LaunchPlan
from anychip.artifact.manifest import BuiltModule, Module
from anychip.core.records import replace
from anychip.core.target import IreeTarget
from anychip.errors import CompileError
from anychip.kernels.launch import Launch, Ptx
from anychip.lowering.codegen import PHASE, rewrite_dispatches
from anychip.lowering.iree import (
    aliasing,
    branches,
    empty_ranges,
    executables,
    launch_plan,
    queueing,
    spirv,
    standalone,
    subnormals,
    weights,
)
from anychip.lowering.pipeline import OPS_FILE, LoweredProgram
from anychip.support import processes
from anychip.support.progress import log

VERSION = metadata.version("iree-base-compiler")

# The optimisation level stays at its default: in IREE 3.14, O3 silently miscompiles BERT in f16 for CUDA.
_FLAGS = (
    "--iree-input-type=torch",
    "--iree-opt-const-eval=false",
    "--iree-hal-memoization=false",  # kept commands go on using a freed buffer if a result depends on no input
    "--iree-vm-bytecode-module-strip-source-map",
    "--iree-llvmcpu-debug-symbols=false",
    "--iree-hal-executable-debug-level=1",
    "--mlir-print-op-on-diagnostic=false",
    "--mlir-print-debuginfo",  # so that a failure in a later run still names its op
)
_PATIENCE = 900, 1e-3  # seconds for a run, and more for each character of its input


def compile_module(lowered: LoweredProgram, dump: Path | None = None) -> BuiltModule:
    try:
        return _built(lowered, dump)
    except CompileError as error:
        # On a CPU, IREE 3.14 cannot always place a softmax's row or a sliced value. Our own loops are slower, but can.
        if "stack allocation" in str(error) and not (loops := lowered.target.loops).softmaxes:
            return compile_module(
                replace(lowered, target=replace(lowered.target, loops=replace(loops, softmaxes=True))), dump
            )
        if not lowered.workspace or isinstance(error.__cause__, subprocess.TimeoutExpired):
            raise
    # IREE 3.14 cannot place every program in a workspace. Each call then allocates its own.
    return _built(replace(lowered, workspace=False), dump)


def depends_on(lowered: LoweredProgram) -> list[object]:
    """All that `compile_module` reads, as plain values."""
    target, kernels = lowered.target, [(name, repr(each.code)) for name, each in lowered.launches.items()]
    options = lowered.workspace, lowered.results, lowered.donated, lowered.overwritten
    described = to_builtins((lowered.bindings, lowered.sites, lowered.kernel_sites, lowered.costs))
    return [target.name, target.plain, target.flags, lowered.flags, options, lowered.mlir, kernels, described]


def _built(lowered: LoweredProgram, dump: Path | None) -> BuiltModule:
    target, (code, plan) = lowered.target, _generate(lowered, dump)
    module = Module(
        target=target.name,
        requires=tuple(sorted(target.requires | spirv.features(code, target))),
        rank=target.rank,
        toolchain=f"IREE {VERSION}",
        bindings=lowered.bindings,
        sites=lowered.sites,
        plain=target.plain,
        workspace=lowered.workspace,
        kernel_sites=lowered.kernel_sites,
        costs=lowered.costs,
    )
    if isinstance(plan, str):
        return BuiltModule(replace(module, no_plan=plan), code)
    section = plan_section.encode(IreeModule(code).link(plan))
    return BuiltModule(replace(module, plan_version=PLAN_VERSION, no_plan=""), code, section)


def compile_alone(launch: Launch, target: IreeTarget) -> bytes:
    """A module whose `main` is `executables.alone`."""
    return _run(LoweredProgram(target, executables.alone(launch), (), (), (), [], False, ()), executables.alone(launch))


def _generate(lowered: LoweredProgram, dump: Path | None) -> tuple[bytes, LaunchPlan | str]:
    """The code, and its launch plan or why it has none."""
    last = [f"--iree-hal-dump-executable-intermediates-to={dump / 'iree'}"] if dump else []
    source = _with_safe_writes(_run(lowered, lowered.mlir, f"--compile-to={aliasing.PHASE}").decode(), lowered)
    source = _run(lowered, source, f"--compile-from={aliasing.PHASE}", f"--compile-to={PHASE}").decode()
    source, plan = _between_halves(source, lowered)
    if not lowered.target.matrix_units:
        source = re.sub(r"\bmma = \[[^\]]*\]", "mma = []", source)
    if dump:
        (dump / "loops.mlir").write_text(source)
    if not lowered.target.shaders:
        return _run(lowered, source, f"--compile-from={PHASE}", *last), plan
    source = _run(lowered, source, f"--compile-from={PHASE}", f"--compile-to={spirv.PHASE}").decode()
    source = spirv.complete_declarations(source) if lowered.target.shaders.integer_dot else source
    source = spirv.preserve_special_values(source) if lowered.target.relaxed_floats else source
    source = spirv.preserve_updates(spirv.preserve_differences(source))
    return _run(lowered, source, f"--compile-from={spirv.PHASE}", *last), plan


def _with_safe_writes(source: str, lowered: LoweredProgram) -> str:
    with ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)
        module = ir.Module.parse(source)
        if not aliasing.separate_writes(module, lowered.overwritten):
            return source
        return str(module.operation.get_asm(enable_debug_info=True))


def _between_halves(source: str, lowered: LoweredProgram) -> tuple[str, LaunchPlan | str]:
    target = lowered.target
    with ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)
        module = ir.Module.parse(source)
        rewrite_dispatches(module, target.loops, lowered.launches)
        if not target.loops.relaxed:
            subnormals.extend_functions(module)
        executables.fill(module, lowered.launches)
        weights.list_kept(module)
        if target.flushing:
            subnormals.stop_flushing(module, target.flushing, lowered.launches)
        plan = _plan(module, lowered)
        if not target.queued_allocations:
            queueing.allocate_at_once(module)
        else:
            queueing.keep_passed_buffers(module)
        branches.widen_arguments(module)
        if not target.empty_bindings:
            empty_ranges.widen(module)
        if not (target.queue_waits and lowered.workspace):  # code with a workspace has no loop
            queueing.wait_on_host(module, only_in_loops=target.queue_waits)
        source = str(module.operation.get_asm(enable_debug_info=True))
        return source if target.queue_waits else queueing.on_first_queue(source), plan


def _plan(module: Any, lowered: LoweredProgram) -> LaunchPlan | str:
    if not lowered.target.replays:
        return NO_RECORDER
    if lowered.target.plain:
        return PLAIN_PATH
    if lowered.donated and not lowered.workspace:
        return "IREE could not place the step's intermediate values in a workspace"
    if lowered.target.standalone:
        return standalone.plan_of(module, lowered.results, lowered.donated, partial(_compile_for_host, lowered))
    early = {name for name, each in lowered.launches.items() if isinstance(each.code, Ptx) and each.code.waits}
    return launch_plan.add_plan(module, lowered.results, lowered.donated, early)


def _compile_for_host(lowered: LoweredProgram, source: str) -> bytes:
    """A module that uses no device."""
    plain = replace(lowered, target=replace(lowered.target, flags=()), flags=(), workspace=False)
    return _run(plain, source, "--iree-execution-model=host-only")


def _run(lowered: LoweredProgram, source: str, *flags: str) -> bytes:
    command = [find_tool("iree-compile"), "-", *_FLAGS, *lowered.target.flags, *lowered.flags, *flags]
    command += ["--iree-torch-externalize-transients"] if lowered.workspace else []
    try:
        process = processes.run(command, source.encode(), seconds=_PATIENCE[0] + _PATIENCE[1] * len(source))
    except subprocess.TimeoutExpired as error:
        raise CompileError(
            f"Cannot compile for {lowered.target.name}: iree-compile had not ended after {error.timeout:.0f} s.\n"
            "Leave that target out, or compile the model in parts."
        ) from error
    if process.returncode:
        report = process.stderr.decode(errors="replace")
        log.debug("%s", report[:20_000])
        raise CompileError(_explain(lowered, report, process.returncode))
    return process.stdout


def _explain(lowered: LoweredProgram, report: str, status: int) -> str:
    target = lowered.target.name
    first = re.search(r"error: (.*)", report)
    cause = re.split(r": %| : \(", first[1])[0][:200] if first else f"iree-compile crashed with status {status}"
    cause += ", as it does when memory runs out" * (status == -9)
    line = re.search(rf"{OPS_FILE}:(\d+)", report)
    if line is None:
        return (
            f"Cannot compile for {target}: {cause}\nLeave that target out, or run with --verbose for the full report."
        )
    name, origin = lowered.ops[int(line[1])]
    way_out = "Write that step with other PyTorch ops, give it static shapes, or leave that target out."
    if "'torch.operator'" in cause and not name.startswith(("aten.", "prims.", "anychip.")):
        way_out = "Give an anychip.extend.Operator for it, with extensions= (--extension)."
    return f"Cannot compile {name} for {target}, {origin}.\n{cause}\n{way_out}"
