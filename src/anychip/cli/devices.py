import argparse
import json
from typing import Any

from anychip.cli.options import add_json

HELP = "List this machine's devices, the targets that each can run, and why a backend is unusable."
EXAMPLES = ("devices", "devices --json")


def configure(parser: argparse.ArgumentParser) -> None:
    add_json(parser)


def run(options: argparse.Namespace) -> int:
    from anychip.targets import devices, registry

    rows: list[dict[str, Any]] = []
    for name in registry.backend_names():
        found = devices.find(name)
        if isinstance(found, str):
            rows.append(_unusable(name, found))
            continue
        for device in found:
            targets = [target.name for target in registry.backend(name).targets if device.runs(target)]
            details = {"description": device.description, "emulated": device.emulated, "targets": targets}
            rows.append({"backend": name, "device": device.name, "usable": True, **details})
    rows += [_unusable(name, reason) for name, reason in registry.ignored_plugins()]
    if options.json:
        print(json.dumps(rows, indent=2))
        return 0
    for row in sorted(rows, key=lambda row: not row["usable"]):
        if row["usable"]:
            note = ", emulated on the CPU" if row["emulated"] else ""
            print(f"{row['device']:9} {row['description']}{note}; runs {', '.join(row['targets']) or 'no target'}")
        else:
            print(f"{row['device']:9} unusable: {row['reason']}")
    return 0


def _unusable(backend: str, reason: str) -> dict[str, Any]:
    return {"backend": backend, "device": backend, "usable": False, "reason": reason}
