"""A module's launch plan as a section of the file: JSON, compressed with zlib."""

import zlib

import msgspec

from anychip.artifact import migrations
from anychip.artifact.artifact import MODULE, PLAN, Artifact
from anychip.artifact.launch_plan import PLAN_VERSION, Launch, LaunchPlan, Part, Weight
from anychip.artifact.manifest import Entry, Module
from anychip.artifact.storage import container
from anychip.artifact.validation import require


def encode(plan: LaunchPlan) -> bytes:
    return zlib.compress(msgspec.json.encode(plan))


def read(artifact: Artifact, entry: Entry, module: Module) -> LaunchPlan | str:
    """The module's plan, or why it has none that this release can use. Raises `ArtifactError` if it is damaged."""
    if module.plan_version is None:
        return module.no_plan
    if module.plan_version > PLAN_VERSION:
        return (
            f"its plan has version {module.plan_version}, and this release reads up to {PLAN_VERSION}. Upgrade anychip"
        )
    try:
        if module.plan_version == migrations.PLAN_IN_CODE:
            plan = migrations.launch_plan(artifact.code(entry, module.target), entry.signature, module.plain)
        else:
            plan = msgspec.json.decode(artifact.text(entry.section(PLAN + module.target)), type=LaunchPlan)
        if not isinstance(plan, str):
            _check(plan, entry, module, artifact.sections.get(entry.section(MODULE + module.target)))
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise container.damaged(artifact, f"the launch plan for {module.target} is malformed: {error}") from error
    if not isinstance(plan, str) and (needy := [site.op for site in module.sites if site.needs]):
        return f"no kernel of ours took its {needy[0]}, so the host has a part in each step"
    return plan


def describe(artifact: Artifact, entry: Entry, module: Module) -> tuple[bool, str]:
    """Whether the module has a plan, and words for it or for why it has none."""
    if isinstance(plan := read(artifact, entry, module), str):
        return False, plan
    parts = f" in {count + 1} parts" if (count := sum(bool(part.commands) for part in plan.parts)) else ""
    return True, f"{len(plan.all_commands)} commands{parts}, with {len(plan.kernels)} kernels"


def _check(plan: LaunchPlan, entry: Entry, module: Module, code: container.Section | None) -> None:
    if code is None or code.checksum != plan.code_checksum:
        raise ValueError("it belongs to other code")
    signature = entry.signature
    ranks = [len(spec.shape) for spec in signature.inputs]
    ranks += [len(entry.program.weights[name].shape) for name in signature.state]
    require(plan.arguments == len(ranks) + module.workspace, "it takes other arguments")
    results = len(signature.result_names) + bool(signature.faults) - signature.donated
    require(len(plan.results) == results, "it gives other results")
    returned = [result.place.buffer for result in plan.results if result.shape is None]
    require(max(returned, default=-1) < len(ranks), "a result has no shape")
    buffers = plan.arguments + plan.variables + len(plan.allocations) + plan.globals
    parts: list[Part | LaunchPlan] = [*plan.parts, plan]
    for part in parts:
        require(all(n < len(ranks) and axis < ranks[n] for n, axis in part.sizes), "it reads a missing size")
        require(all(place.buffer < buffers for place in part.places), "it uses a missing buffer")
        require(max(part.used_numbers, default=-1) < part.numbers, "it uses a missing number")
    for part in plan.parts:
        require(bool(part.jumps) and part.jumps[-1].condition is None, "a part has no way out")
        require(all(jump.part < len(parts) for jump in part.jumps), "it jumps to a missing part")
    commands = plan.all_commands
    if plan.standalone:
        initializer, keys = plan.standalone.initializer, {binding.key for binding in module.bindings}
        commands += initializer.commands
        require(len(initializer.globals) == plan.globals, "it initialises other globals")
        require(all(place.buffer < len(initializer.buffers) for place in initializer.places), "it lacks a buffer")
        require(max(initializer.used_numbers, default=-1) < initializer.numbers, "it lacks a number")
        require(all(x.key in keys for x in initializer.buffers if isinstance(x, Weight)), "it reads a missing weight")
    launched = {command.kernel for command in commands if isinstance(command, Launch)}
    require(launched <= plan.kernels.keys(), "it launches a missing kernel")
    ends = [kernel.image_offset + kernel.image_size for kernel in plan.kernels.values()]
    require(max(ends, default=0) <= code.size, "a kernel lies outside the code")
