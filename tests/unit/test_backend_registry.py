"""Finding backends, also when a plug-in is broken or clashes with another."""

import json
import subprocess
import sys

import pytest
from cases import format1
from helpers.plugins import distribute, installed

import anychip
from anychip.cli import main
from anychip.targets import TARGETS, backend, backend_names, devices, parse_targets

PLUGIN = """
from anychip.extend import Backend, Target

class Chip(Backend):
    name, targets, priority = "npu2", (Target("npu2:small"), Target("npu2:large")), 45
    def build(self, program, target, options): raise NotImplementedError
    def discover(self): raise OSError("libnpu.so is missing")

class Unfinished(Backend):
    name, targets = "npu2", ()

class Thief(Chip):
    targets = (Target("cuda:sm_90"),)

class Auto(Chip):
    name, targets = "auto", ()
"""


@pytest.fixture
def install(tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    (tmp_path / "crashing.py").write_text("raise RuntimeError('no licence server')")
    with installed(tmp_path):
        yield lambda package, **backends: distribute(tmp_path, package, backends)


def listed(capsys):
    assert main(["devices", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_plugin_takes_its_place_among_the_backends(install, capsys):
    install("one", npu2="plugin:Chip")
    assert backend_names() == ["cuda", "npu2", "rocm", "metal", "vulkan", "cpu"]
    assert [target.name for target in parse_targets("NPU2")] == ["npu2:small", "npu2:large"]
    with pytest.raises(anychip.CompileError, match=r"Did you mean npu2:small\?"):
        parse_targets("npu2:smal")
    (row,) = (row for row in listed(capsys) if row["backend"] == "npu2")
    assert not row["usable"] and "OSError: libnpu.so is missing" in row["reason"]


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("npu2", "crashing:Chip", "RuntimeError: no licence server"),
        ("npu2", "absent:Chip", "No module named 'absent'"),
        ("npu2", "plugin:Target", "no subclass of anychip.extend.Backend"),
        ("npu2", "plugin:Unfinished", "abstract"),
        ("npu2", "plugin:Thief", "its target 'cuda:sm_90' is not called npu2"),
        ("npu", "plugin:Chip", "it calls itself 'npu2'"),
        ("auto", "plugin:Auto", "is none of auto"),
    ],
)
def test_a_broken_plugin_is_named_and_the_others_work(install, capsys, name, value, cause):
    install("faulty", **{name: value})
    with pytest.raises(anychip.CompileError, match=f"The backend {name} is broken: .*{cause}.* uninstall faulty"):
        parse_targets(name)
    rows = {row["backend"]: row for row in listed(capsys)}
    assert cause in rows[name]["reason"] and rows["cpu"]["usable"]
    assert dict(TARGETS)["cuda:sm_90"].triton


def test_our_own_plugin_is_named_where_it_is_absent(install):
    with pytest.raises(anychip.CompileError, match=r"No backend 'npu' is installed.* pip install \./plugins/hexagon$"):
        parse_targets("npu:hexagon-v73")


def test_two_plugins_of_one_name_are_both_refused(install):
    install("one", npu2="plugin:Chip")
    install("two", npu2="plugin:Chip")
    with pytest.raises(anychip.CompileError, match="one and two each have a backend npu2"):
        parse_targets("npu2")


def test_a_plugin_cannot_replace_a_built_in_backend(install, capsys):
    install("usurper", cpu="crashing:Chip")
    install("anychip", cuda="anychip.targets.cuda:CudaBackend")
    assert backend("cpu").on_host and devices.usable("cpu")
    (ignored,) = (row for row in listed(capsys) if "is ignored" in row.get("reason", ""))
    assert ignored["reason"].startswith("usurper has a backend cpu")


def test_built_in_code_loads_without_a_search_or_another_backends_devices():
    program = f"""import sys, anychip
anychip.load({str(format1.path("plain"))!r}, "cpu", check=False)
print(anychip.targets.registry._plugins.cache_info().misses, *sys.modules)"""
    searches, *modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert searches == "0" and not {"torch", "iree.compiler", "triton"} & {*modules}
    assert [name for name in modules if name.startswith("anychip.targets.") and name.endswith(".device")] == [
        "anychip.targets.cpu.device"
    ]
