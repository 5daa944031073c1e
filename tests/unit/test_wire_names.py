"""The names in files of format 2. They are pinned by where they stand in a file, so a class may be renamed freely.

A name may be added, with a default, and then gets its place in wire_names.txt. None may be changed or removed.
"""

import ast
import functools
import inspect
import operator
from pathlib import Path

import pytest
from msgspec import Struct, field
from msgspec import inspect as schema

from anychip.artifact.launch_plan import LaunchPlan
from anychip.artifact.storage import container
from anychip.comparison.results import Results
from anychip.kernels import sites, tuning_table
from anychip.lowering.custom.customization import Customization

ROOTS = {"table": container._Table, "plan": LaunchPlan, "customization": Customization, "results": Results}
ROOTS |= {"tuning": tuning_table._File}
ROOTS["site"] = functools.reduce(operator.or_, sites.Site.__subclasses__())


def records(kind, path, above=()):
    """Each record or choice of words within `kind`, with its path."""
    if isinstance(kind, schema.LiteralType):
        yield path, kind
    elif hasattr(kind, "fields") and kind.cls not in above:
        if getattr(kind, "tag", None):
            path += f"({kind.tag_field}={kind.tag})"
        yield path, kind
        for each in kind.fields:
            yield from records(each.type, f"{path}.{each.encode_name}", (*above, kind.cls))
    else:
        parts = [getattr(kind, name) for name in ("type", "item_type", "value_type") if hasattr(kind, name)]
        for part in (*parts, *getattr(kind, "types", ()), *getattr(kind, "item_types", ())):
            yield from records(part, path, above)


def everything():
    return [record for name, root in ROOTS.items() for record in records(schema.type_info(root), name)]


def listing():
    """A field that a file must have ends in "!"."""
    lines = []
    for path, kind in everything():
        if isinstance(kind, schema.LiteralType):
            lines.append(f"{path} = {' | '.join(sorted(map(str, kind.values)))}")
        else:
            lines.append(f"{path}: {' '.join(sorted(each.encode_name + '!' * each.required for each in kind.fields))}")
    return sorted(lines)


def unnamed(kind):
    """The fields of a class that are not declared as `field(name="...")`."""
    (definition,) = ast.parse(inspect.cleandoc("\n" + inspect.getsource(kind))).body
    named = {
        line.target.id
        for line in definition.body
        if isinstance(line, ast.AnnAssign) and isinstance(line.value, ast.Call)
        if any(each.arg == "name" and isinstance(each.value, ast.Constant) for each in line.value.keywords)
    }
    return [
        each.name for each in schema.type_info(kind).fields if each.name in inspect.get_annotations(kind).keys() - named
    ]


def test_every_wire_name_is_as_pinned():
    assert listing() == Path(__file__).with_name("wire_names.txt").read_text().splitlines()


@pytest.mark.parametrize(
    "kind",
    dict.fromkeys([sites.Site, *(kind.cls for _, kind in everything() if hasattr(kind, "cls"))]),
    ids=lambda kind: kind.__name__,
)
def test_every_field_has_an_explicit_wire_name(kind):
    assert issubclass(kind, Struct) and not unnamed(kind)


def test_a_field_without_a_wire_name_is_found():
    class Record(Struct):
        named: int = field(name="named")
        bare: int
        with_default: int = field(default=0)

    assert unnamed(Record) == ["bare", "with_default"]
