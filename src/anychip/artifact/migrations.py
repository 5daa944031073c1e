"""Read the table of an older format as today's. Nothing else knows how an older file is laid out.

A migration takes and gives the table's plain JSON values. The bytes of the sections stay as they are.
"""

from typing import Any

from anychip.support import codec

Table = dict[str, Any]


def migrated(table: Table, version: int) -> Table:
    """Raises `ValueError` if `table` is not one of that format."""
    try:
        return _from_format_1(table) if version == 1 else table
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"it is not laid out as format 1 is: {error!r}") from error


def _from_format_1(table: Table) -> Table:
    """Format 1 has one function at the top of its manifest, and a second manifest inside that for generation."""
    old = table["manifest"]
    entries = {"forward": _entry(old, name="forward", kind="method")}
    if generation := old.get("generation"):
        step = _entry(generation["step"], name="generation-step", kind="step", of="forward")
        entries[step["name"]] = step
        generation["max_length"] = generation.get("longest")
    sections = {_section_name(name): extent for name, extent in table["sections"].items()}
    manifest = old | {"entries": entries, "metadata": _metadata(old.get("metadata", {}))}
    return {"manifest": manifest, "sections": sections}


def _entry(manifest: Table, **identity: str) -> Table:
    program = manifest["program"]
    signature = program["signatures"]["main"]
    symbols = [
        {"name": symbol["name"], "min": symbol.get("least", 1), "max": symbol.get("most")}
        for symbol in signature.get("symbols", ())
    ]
    return manifest | identity | {"program": program | {"signature": signature | {"symbols": symbols}}}


def _metadata(notes: Table) -> Table:
    """Format 1 has strings, most of which hold JSON."""

    def parsed(name: str, default: Any = None) -> Any:
        return codec.parse(notes[name].encode()) if name in notes else default

    head = {"task": notes.get("task"), "labels": parsed("labels", {})}
    head |= {"activation": notes.get("scores", "softmax"), "mask_token": notes.get("mask", "")}
    pooling = {"modes": notes.get("pooling", "mean").split(" and "), "normalize": parsed("normalize", False)}
    text = {"max_length": parsed("longest"), "max_seq_length": parsed("truncate")}
    text["token_types"] = parsed("token_types", False)
    if image := parsed("image"):
        image["std"] = image["deviation"]
    return {"head": head, "pooling": pooling, "text": text, "image": image}


def _section_name(name: str) -> str:
    entry, own = ("generation-step", name.removeprefix("step/")) if name.startswith("step/") else ("forward", name)
    if own.startswith(("program/", "module/", "constant/", "reference/")):
        return f"entry/{entry}/{own}"
    return name
