"""Read an older format as today's. Nothing else knows how an older file is laid out.

The table is migrated when the file is opened, as plain JSON values, and the bytes of the sections stay as they are.
A launch plan is migrated when it is needed.
"""

from collections.abc import Callable
from typing import Any

from anychip.artifact.iree_module import IreeModule
from anychip.artifact.launch_plan import NO_RECORDER, PLAIN_PATH, LaunchPlan
from anychip.core.dtypes import Array
from anychip.core.paging import HOST_SAMPLING, ZEROED_CACHE
from anychip.core.program import Signature
from anychip.core.records import replace
from anychip.support import codec

Table = dict[str, Any]
Reader = Callable[[Table], bytes]  # gives the section at an extent
_TRACED = "forward-traced"
PLAN_IN_CODE = 0  # the `plan_version` of a module of format 1, whose code holds its launch plan if it has one


def migrated(table: Table, version: int, read: Reader) -> Table:
    """A file's table in the current format. Raises `ValueError` if `table` is not one of that format."""
    try:
        return _from_format_1(table, read) if version == 1 else table
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"it is not laid out as format 1 is: {error!r}") from error


def _from_format_1(table: Table, read: Reader) -> Table:
    """Convert a table.

    Format 1 has one function at the top of its manifest, and a second manifest inside that for generation.
    """
    old = table["manifest"]
    entries = {"forward": _entry(old, name="forward", kind="method")}
    if generation := old.get("generation"):
        step = _entry(generation["step"], name="generation-step", kind="step", of="forward")
        for site in (site for module in step["modules"] for site in module["sites"] if site["kernel"] is None):
            site["needs"] = {"sampling": [HOST_SAMPLING], "attention": [ZEROED_CACHE]}.get(site["op"], [])
        entries[step["name"]] = step
        generation["max_length"] = generation.get("longest")
    sections = {_section_name(name): extent for name, extent in table["sections"].items()}
    if extent := sections.pop("traced-table", None):
        entries[_TRACED] = _traced(entries["forward"], codec.parse(read(extent)))
        constants = [name.removeprefix("constant/") for name in table["sections"] if name.startswith("constant/")]
        sections |= {f"entry/{_TRACED}/constant/{name}": table["sections"][f"constant/{name}"] for name in constants}
    manifest = old | {"entries": entries, "metadata": _metadata(old.get("metadata", {}))}
    return {"manifest": manifest, "sections": sections}


def _entry(manifest: Table, **identity: str) -> Table:
    program = manifest["program"]
    signature = program["signatures"]["main"]
    symbols = [
        {"name": symbol["name"], "min": symbol.get("least", 1), "max": symbol.get("most")}
        for symbol in signature.get("symbols", ())
    ]
    program = program | {"signature": signature | {"symbols": symbols}}
    modules = list(map(_module, manifest.get("modules", ())))
    return manifest | identity | {"program": program, "modules": modules}


def _module(table: Table) -> Table:
    """A `Module`. In format 1, IREE built every one, and its kernels' sites are JSON inside a string."""
    sites = [{"site": site, "sizes": sizes} for site, sizes in codec.parse(table.get("kernel_sites", "[]").encode())]
    return table | {"toolchain": f"IREE {table['iree']}", "plan_version": PLAN_IN_CODE, "kernel_sites": sites}


def _traced(forward: Table, side_table: Table) -> Table:
    """The traced entry of a file of format 1. Format 1 keeps the probes and the modules of traced code in a section."""
    probes, program = side_table["probes"], forward["program"]
    outputs = [{"name": probe["id"], "dtype": probe["dtype"], "shape": []} for probe in probes]
    signature = program["signature"] | {"outputs": program["signature"]["outputs"] + outputs}
    modules = list(map(_module, side_table["modules"]))
    identity = {"name": _TRACED, "kind": "traced", "of": "forward"}
    return identity | {"program": program | {"signature": signature}, "modules": modules, "probes": probes}


def _metadata(notes: Table) -> Table:
    """Convert the metadata. Format 1 has strings, most of which hold JSON."""

    def parsed(name: str, default: Any = None) -> Any:
        return codec.parse(notes[name].encode()) if name in notes else default

    head = {"task": notes.get("task"), "labels": parsed("labels", {})}
    head |= {"activation": notes.get("scores", "softmax"), "mask_token": notes.get("mask", "")}
    pooling = {"modes": notes.get("pooling", "mean").split(" and "), "normalize": parsed("normalize", False)}
    text = {"max_length": parsed("longest"), "max_seq_length": parsed("truncate")}
    text["token_types"] = parsed("token_types", False)
    text["padding_matters"] = head["task"] is not None  # it has no padding token, by which a head may find a text's end
    if image := parsed("image"):
        image["std"] = image["deviation"]
    return {"head": head, "pooling": pooling, "text": text, "image": image}


def _section_name(name: str) -> str:
    if name.startswith("traced/"):
        return f"entry/{_TRACED}/module/{name.removeprefix('traced/')}"
    entry, own = ("generation-step", name.removeprefix("step/")) if name.startswith("step/") else ("forward", name)
    if own.startswith(("program/", "module/", "constant/", "reference/")):
        return f"entry/{entry}/{own}"
    return name


def launch_plan(code: Array, signature: Signature, plain: bool) -> LaunchPlan | str:
    """The plan of a module of format 1, or why it has none. Raises `ValueError`.

    It is JSON, in an attribute of the function that computes its numbers.
    """
    built = IreeModule(code)
    if text := built.reflection("schedule$numbers").get("anychip.schedule"):
        try:
            return built.link(_plan(codec.parse(text.encode())))
        except (KeyError, TypeError) as error:
            raise ValueError(f"it is not laid out as format 1 is: {error!r}") from error
    if not built.kernels():
        return NO_RECORDER
    if plain:
        return PLAIN_PATH
    why = "format 1 has none for a model with state" if signature.state else "format 1 does not say why"
    return f"{why}. Rebuild its code with `anychip compile FILE -t TARGET`"


def _plan(schedule: Table) -> LaunchPlan:
    functions = {"numbers_function": "schedule$numbers", "globals_function": "schedule$globals"}
    commands = list(map(_command, schedule["steps"]))
    plan = codec.convert(LaunchPlan, schedule | functions | {"commands": commands, "numbers": 0, "globals": 0})
    buffers = 1 + max((place.buffer for place in plan.places), default=0)
    count = max(buffers - plan.arguments - len(plan.allocations), 0)
    return replace(plan, numbers=1 + max(plan.used_numbers, default=-1), globals=count)


def _command(step: Table) -> Table:
    places, constants = step["places"], step["constants"]
    if step["kernel"] == "copy":
        return dict(zip(("op", "source", "target", "size"), ("copy", *places, *constants), strict=True))
    if step["kernel"] == "fill":
        return dict(zip(("op", "target", "size", "pattern"), ("fill", *places, *constants), strict=True))
    return step | {"op": "launch", "buffers": places, "early": step.get("waits", False)}
