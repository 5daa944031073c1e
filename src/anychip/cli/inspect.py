import argparse
import json
from collections import Counter
from typing import TYPE_CHECKING, Any

from msgspec import structs, to_builtins

import anychip
from anychip.cli.options import add_json, megabytes

if TYPE_CHECKING:
    from anychip.artifact.manifest import Entry, Generation

HELP = "Show a file's signature, its targets, which were checked, and what runs each heavy op."
EXAMPLES = ("inspect model.anychip", "inspect model.anychip --json")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    add_json(parser)


def run(options: argparse.Namespace) -> int:
    summary = _summary(anychip.Artifact.open(options.file))
    print(json.dumps(summary, indent=2) if options.json else "\n".join(_lines(summary)))
    return 0


def _summary(artifact: "anychip.Artifact") -> dict[str, Any]:
    from anychip.artifact.artifact import REFERENCE, WEIGHT

    manifest, signature = artifact.manifest, artifact.main.signature
    cost = manifest.quantization
    optional = {parameter.name for parameter in signature.parameters if not parameter.required}
    return {
        "name": manifest.name,
        "anychip": manifest.anychip,
        "precision": artifact.main.program.precision,
        "inputs": [structs.asdict(spec) | {"optional": spec.name in optional} for spec in signature.inputs],
        "outputs": [structs.asdict(spec) for spec in signature.outputs],
        "symbols": [structs.asdict(symbol) for symbol in signature.symbols],
        "conditions": signature.conditions,
        "state": signature.state,
        "has_weights": artifact.has_weights,
        "weight_bytes": artifact.size(WEIGHT),
        "reference_bytes": artifact.size(artifact.main.section(REFERENCE)),
        "quantization": cost and to_builtins(cost) | {"summary": str(cost)},
        "targets": _targets(artifact, artifact.main),
        "generation": manifest.generation
        and {"targets": _targets(artifact, artifact.step()), **_facts(manifest.generation)},
        "cannot_generate": manifest.cannot_generate or None,
    }


def _facts(generation: "Generation") -> dict[str, Any]:
    return {"longest": generation.longest, "defaults": generation.defaults, "chat": bool(generation.chat_template)}


def _targets(artifact: "anychip.Artifact", entry: "Entry") -> list[dict[str, Any]]:
    from anychip.artifact.artifact import MODULE

    return [
        {
            "target": module.target,
            "status": module.status,
            "checked": bool(module.checked_on),
            "checked_on": module.checked_on,
            "requires": module.requires,
            "toolchain": module.toolchain,
            "code_bytes": artifact.read(entry.section(MODULE + module.target), verify=False).size,
            "notes": module.notes,
            "sites": [structs.asdict(site) for site in module.sites],
        }
        for module in entry.modules
    ]


def _lines(summary: dict[str, Any]) -> list[str]:
    from anychip.artifact.manifest import any_layer

    weights = megabytes(summary["weight_bytes"]) + " of weights" if summary["has_weights"] else "no weights"
    lines = [f"{summary['name']}: {summary['precision']}, {weights}, written by anychip {summary['anychip']}"]
    lines += [summary["quantization"]["summary"]] if summary["quantization"] else []
    for title in ("inputs", "outputs"):
        lines.append(f"{title}:")
        for spec in summary[title]:
            optional = ", optional" if spec.get("optional") else ""
            lines.append(f"  {spec['name']}: {spec['dtype']}[{', '.join(map(str, spec['shape']))}]{optional}")
    ranges = [f"{symbol['name']} in {symbol['least']}..{symbol['most'] or ''}" for symbol in summary["symbols"]]
    for title, items in {"sizes": [*ranges, *summary["conditions"]], "state": summary["state"]}.items():
        lines += [f"{title}: {', '.join(items)}"] if items else []
    if summary["cannot_generate"] and any(spec["name"] == "input_ids" for spec in summary["inputs"]):
        lines.append(f"cannot generate: {summary['cannot_generate']}")
    steps = summary["generation"]["targets"] if summary["generation"] else []
    for target in [*summary["targets"], *(step | {"target": f"generation on {step['target']}"} for step in steps)]:
        lines += ["", f"{target['target']}: {target['status']}; {megabytes(target['code_bytes'])} of code"]
        lines += [f"  note: {note}" for note in target["notes"]]
        # The layers of a model repeat, so sites that differ only in a layer's number share a line.
        sites = Counter(
            (
                site["op"],
                any_layer(site["module"]),
                site["kernel"] or "IREE's code",
                site["detail"],
            )
            for site in target["sites"]
        )
        width = max((len(module) for _, module, _, _ in sites), default=0)
        for (op, module, kernel, detail), count in sites.items():
            lines.append(f"  {count:3} x {op:11} {module:{width}}  {kernel} ({detail})")
    return lines
