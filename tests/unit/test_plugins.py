"""The plug-ins of this repository use only what anychip makes public."""

import ast
from pathlib import Path

import anychip
from anychip import extend
from anychip.targets import registry

PLUGINS = Path(__file__).parents[2] / "plugins"


def test_they_import_only_public_names():
    public = {f"{module.__name__}.{name}" for module in (anychip, extend) for name in module.__all__}
    imported = set()
    for path in PLUGINS.glob("*/anychip_*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported |= {".".join(filter(None, [getattr(node, "module", ""), each.name])) for each in node.names}
    ours = {name for name in imported if name.startswith("anychip.")}
    assert ours and not ours - public


def test_the_registry_can_name_each():
    assert {*registry._OPTIONAL.values()} == {path.parent.name for path in PLUGINS.glob("*/pyproject.toml")}
