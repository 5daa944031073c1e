"""Change a backend's targets, and install backends as pip would, but into a folder of the test's own."""

import importlib.metadata
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pytest

from anychip.targets import devices, registry

EXAMPLE = Path(__file__).parents[2] / "examples" / "numpy_backend"


def substitute(monkeypatch, target):
    """Put `target` in place of the one that has its name."""
    owner = registry.backend(target.backend)
    monkeypatch.setattr(owner, "targets", [target if old.name == target.name else old for old in owner.targets])


def distribute(folder, name, backends):
    """The metadata of a package `name`, whose entry points are `backends`."""
    info = folder / f"{name.replace('-', '_')}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    points = "".join(f"{backend} = {value}\n" for backend, value in backends.items())
    (info / "entry_points.txt").write_text(f"[{registry.GROUP}]\n{points}")


def distribute_example(folder):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    distribute(folder, project["name"], project["entry-points"][registry.GROUP])
    (folder / "anychip_numpy").symlink_to(EXAMPLE / "anychip_numpy")


@contextmanager
def installed(folder):
    """This process and its children find the packages in `folder`. This process finds no other backends."""
    everywhere = importlib.metadata.entry_points

    def entry_points(**wanted):
        found = everywhere(**wanted)
        return [x for x in found if x.dist.locate_file("") == folder] if wanted == {"group": registry.GROUP} else found

    def forget():
        for memory in (registry._plugins, registry._loaded, devices.find):
            memory.cache_clear()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(importlib.metadata, "entry_points", entry_points)
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", str(folder), prepend=":")
        forget()
        try:
            yield
        finally:
            forget()
            for name, module in list(sys.modules.items()):
                if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(folder)):
                    del sys.modules[name]
