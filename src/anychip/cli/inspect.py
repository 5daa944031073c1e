"""`anychip inspect`."""

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from msgspec import structs, to_builtins

import anychip
from anychip.cli.formatting import megabytes, signature_lines
from anychip.cli.options import add_entry, add_json
from anychip.support.progress import printable

if TYPE_CHECKING:
    from anychip.artifact import Artifact
    from anychip.artifact.manifest import Entry, Module

HELP = "Show each entry of a file: its signature, its targets, which were checked, and what runs each heavy op."
EXAMPLES = ("inspect model.anychip", "inspect model.anychip --entry generation-step --json")
_DERIVED = {"ops": "its isolated ops", "traced": "traced code"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    add_entry(parser)
    add_json(parser)


def run(options: argparse.Namespace) -> int:
    from anychip.artifact.selection import selected

    artifact = anychip.Artifact.open(options.file)
    entries = selected(artifact, options.entry)
    if options.json:
        print(json.dumps(_summary(artifact, entries), indent=2))
    else:
        print("\n".join(map(printable, _lines(artifact, entries))))
    return 0


def _summary(artifact: "Artifact", entries: "list[Entry]") -> dict[str, Any]:
    """The first entry's keys are also at the top, and the step's under "generation"."""
    from anychip.artifact.artifact import WEIGHT

    manifest, described = artifact.manifest, {entry.name: _entry(artifact, entry) for entry in entries}
    cost, step = manifest.quantization, next((entry for entry in entries if entry.kind == "step"), None)
    return {
        "name": manifest.name,
        "anychip": manifest.anychip,
        **{
            key: value
            for key, value in described[entries[0].name].items()
            if key not in ("kind", "of", "unbuilt", "derived")
        },
        "has_weights": artifact.has_weights,
        "weight_bytes": artifact.size(WEIGHT),
        "shared_weight_bytes": _shared_bytes(artifact),
        "buffers": _buffers(artifact),
        "quantization": cost and to_builtins(cost) | {"summary": str(cost)},
        "generation": step and {"targets": described[step.name]["targets"], **_generation(artifact, step)},
        "cannot_generate": manifest.cannot_generate or None,
        "entries": described,
    }


def _shared_bytes(artifact: "Artifact") -> int:
    """Of the weights in the file that more than one entry reads."""
    from anychip.artifact.artifact import WEIGHT
    from anychip.artifact.selection import selected

    readers = Counter(WEIGHT + name for entry in selected(artifact) for name in entry.file_weights)
    return sum(section.size for name, section in artifact.sections.items() if readers[name] > 1)


def _buffers(artifact: "Artifact") -> dict[str, dict[str, Any]]:
    """The state, by name, each with the methods that use it."""
    found: dict[str, dict[str, Any]] = {}
    for method in artifact.methods:
        for name in method.signature.state:
            first = method.program.weights[name]
            found.setdefault(name, {"dtype": first.dtype, "shape": list(first.shape), "entries": []})
            found[name]["entries"].append(method.name)
    return found


def _generation(artifact: "Artifact", step: "Entry") -> dict[str, Any]:
    from anychip.runtime.step_layout import StepLayout

    settings = artifact.manifest.generation
    assert settings is not None
    facts = {"longest": settings.max_length, "defaults": settings.defaults, "chat": bool(settings.chat_template)}
    images = {"images": settings.vision is not None, "no_images": settings.cannot_see}
    room = settings.lora
    lora = room and {"max_rank": room.max_rank, "bytes_per_rank": room.bytes_per_rank, "modules": room.modules}
    return facts | images | {"lora": lora} | {"kv_cache_bytes_per_token": StepLayout(artifact, step).bytes_per_token}


def _entry(artifact: "Artifact", entry: "Entry") -> dict[str, Any]:
    from anychip.artifact.artifact import REFERENCE

    signature = entry.signature
    optional = {parameter.name for parameter in signature.parameters if not parameter.required}
    return {
        "kind": entry.kind,
        "of": entry.of,
        "precision": entry.program.precision,
        "inputs": [structs.asdict(spec) | {"optional": spec.name in optional} for spec in signature.inputs],
        "outputs": [structs.asdict(spec) for spec in signature.outputs],
        "symbols": [{"name": each.name, "least": each.min_size, "most": each.max_size} for each in signature.symbols],
        "conditions": signature.conditions,
        "state": signature.state,
        "reference_bytes": artifact.size(entry.section(REFERENCE)),
        "targets": [_module(artifact, entry, module) for module in entry.modules],
        "unbuilt": entry.unbuilt,
        "derived": _derived(artifact, entry),
    }


def _derived(artifact: "Artifact", entry: "Entry") -> dict[str, list[str]]:
    """The targets of each kind of entry that only checks this one."""
    return {x.kind: x.targets for x in artifact.entries.values() if x.of == entry.name and x.kind in _DERIVED}


def _module(artifact: "Artifact", entry: "Entry", module: "Module") -> dict[str, Any]:
    from anychip.artifact import plan_section
    from anychip.artifact.artifact import MODULE, baked_section

    has_plan, words = plan_section.describe(artifact, entry, module)
    baked = artifact.sections.get(baked_section(entry, module.target))
    return {
        "target": module.target,
        "status": module.status,
        "checked": bool(module.checked_on),
        "checked_on": module.checked_on,
        "requires": module.requires,
        "toolchain": module.toolchain,
        "iree": module.toolchain.partition("IREE ")[2] or None,
        "code_bytes": artifact.read(entry.section(MODULE + module.target), verify=False).size,
        "baked_bytes": baked.size if baked else 0,
        "launch_plan": words if has_plan else None,
        "no_launch_plan": None if has_plan else words,
        "notes": module.notes,
        "sites": [structs.asdict(site) for site in module.sites],
    }


def _lines(artifact: "Artifact", entries: "list[Entry]") -> Iterator[str]:
    from anychip.artifact.artifact import WEIGHT

    manifest = artifact.manifest
    weights = f"{megabytes(artifact.size(WEIGHT))} of weights" if artifact.has_weights else "no weights"
    if shared := _shared_bytes(artifact):
        weights += f" ({megabytes(shared)} shared by several entries)"
    yield f"{manifest.name}: {artifact.main.program.precision}, {weights}, written by anychip {manifest.anychip}"
    if manifest.quantization:
        yield str(manifest.quantization)
    for name, buffer in _buffers(artifact).items():
        yield f"state {name}: {buffer['dtype']}{buffer['shape']}, used by {', '.join(buffer['entries'])}"
    if manifest.cannot_generate and any(spec.name == "input_ids" for spec in artifact.main.signature.inputs):
        yield f"cannot generate: {manifest.cannot_generate}"
    for entry in entries:
        yield from ("", entry.name)
        yield from (f"  {line}" for line in _entry_lines(artifact, entry))


def _entry_lines(artifact: "Artifact", entry: "Entry") -> Iterator[str]:
    if entry.kind == "step":
        facts = _generation(artifact, entry)
        yield f"KV cache: {facts['kv_cache_bytes_per_token']:,} bytes a token"
        yield f"longest sequence: {facts['longest'] or 'any'}; chat template: {'yes' if facts['chat'] else 'no'}"
        if facts["images"] or facts["no_images"]:
            yield "images: yes" if facts["images"] else f"no images: {facts['no_images']}"
        if room := facts["lora"]:
            yield f"LoRA adapters: up to rank {room['max_rank']}, {room['bytes_per_rank']:,} bytes a rank"
            yield f"  for {', '.join(dict.fromkeys(name.rpartition('.')[2] for name in room['modules']))}"
    else:
        yield from signature_lines(entry.signature)
    for kind, targets in _derived(artifact, entry).items():
        yield f"with {_DERIVED[kind]} for {', '.join(targets)}"
    for module in entry.modules:
        facts = _module(artifact, entry, module)
        baked = f", and {megabytes(facts['baked_bytes'])} compiled with the weights" if facts["baked_bytes"] else ""
        yield f"{module.target}: {module.status}; {megabytes(facts['code_bytes'])} of code{baked}"
        plan = facts["launch_plan"]
        yield f"  launch plan: {plan}" if plan else f"  no launch plan: {facts['no_launch_plan']}"
        yield from (f"  note: {note}" for note in module.notes)
        yield from _site_lines(module)
    yield from (f"{target}: not built. {reason}" for target, reason in entry.unbuilt.items())


def _site_lines(module: "Module") -> Iterator[str]:
    """The layers of a model repeat, so sites that differ only in a layer's number share a line."""
    from anychip.artifact.manifest import any_layer

    own = f"{module.compiler}'s code"
    sites = Counter((site.op, any_layer(site.module), site.kernel or own, site.detail) for site in module.sites)
    width = max((len(path) for _, path, _, _ in sites), default=0)
    for (op, path, kernel, detail), count in sites.items():
        yield f"  {count:3} x {op:11} {path:{width}}  {kernel} ({detail})"
