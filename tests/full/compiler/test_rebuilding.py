"""A rebuild keeps a file's tuning and its users' kernels, and no file names a folder of the machine that built it."""

import zlib
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from helpers.harness import CPU, assert_same

import anychip
from anychip import kernels, loading
from anychip.artifact.artifact import PROGRAM
from anychip.artifact.storage.sections import Section
from anychip.compiler.anonymizing import anonymized
from anychip.core import sizes
from anychip.core.records import replace
from anychip.kernels import registry, sites, tuning_table
from anychip.kernels.formulas import Formula
from anychip.lowering.custom.customization import SECTION
from anychip.support.paths import without_folders
from anychip.targets import TARGETS, devices
from anychip.targets.cuda.device import CudaDevice

GPUS = ("cuda:sm_90", "rocm:gfx942")
INDEXED = """
class Indexed(torch.nn.Module):
    def forward(self, x, rows):
        return torch.ops.example.softcap(x[rows])

def indexed():
    return Indexed(), (torch.randn(5, 8), torch.tensor([1, 3])), None, (None, {0: torch.export.Dim("rows")})
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("home") / "secret project").mkdir()
    (folder / "m.py").write_text((Path(__file__).parents[3] / "examples/extensions.py").read_text() + INDEXED)
    return folder


@pytest.fixture(scope="module")
def extended(home):
    script = home / "m.py"
    made = anychip.compile(f"{script}:indexed", targets=[CPU, *GPUS], extensions=[script], dump=home / "dump")
    made.save(home / "m.anychip")
    return anychip.Artifact.open(home / "m.anychip")


def outdated(artifact):
    modules = tuple(replace(module, toolchain="IREE 1.2.3") for module in artifact.main.modules)
    return artifact.with_entry(replace(artifact.main, modules=modules))


def test_users_kernels_are_kept_without_their_python(extended, monkeypatch):
    monkeypatch.setattr("anychip.kernels.triton.custom.compile_plan", None)
    rebuilt = anychip.compile(extended, targets=GPUS, cache=False)
    for name in GPUS:
        assert [site.kernel for site in rebuilt.main.module(name).sites] == ["triton.softcap_kernel"]
        assert rebuilt.code(rebuilt.main, name).tobytes() == extended.code(extended.main, name).tobytes()
    assert rebuilt.text(SECTION) == extended.text(SECTION)


def test_a_kernel_that_the_file_has_not_kept_is_asked_for(extended, monkeypatch):
    bare = replace(extended, sections={name: part for name, part in extended.sections.items() if name != SECTION})
    card = CudaDevice("cuda", 0, "a card", frozenset(extended.main.module(GPUS[0]).requires))
    monkeypatch.setattr(devices, "usable", lambda backend: (card,) if backend == "cuda" else ())
    monkeypatch.setattr("anychip.compiler.targets._checked", lambda artifact, entry, built, *_: built)
    with pytest.raises(anychip.ArtifactError, match="cuda:sm_90 would lose the kernel for example::softcap"):
        loading.opened(outdated(bare))


def test_tuning_is_kept_or_asked_for(monkeypatch):
    layer, x, target, name = torch.nn.Linear(600, 200), torch.randn(40, 600), TARGETS[CPU], "slabs of 128"
    usual = anychip.compile(layer, x, targets=CPU)
    site = sites.decode(usual.main.module(CPU).kernel_sites[0].site)
    tuned = anychip.compile(usual, tuning=tuning_table.TuningTable([tuning_table.TuningRecord.of(site, target, name)]))
    assert tuned.main.module(CPU).sites != usual.main.module(CPU).sites
    monkeypatch.setitem(registry._KERNELS, key := ("Linear", "vector"), replace(registry._KERNELS[key], version=2))
    for rebuilt in (
        anychip.compile(tuned, targets=CPU),
        anychip.compile(outdated(tuned)),
        loading.opened(outdated(tuned)),
    ):
        assert rebuilt.main.module(CPU).sites == tuned.main.module(CPU).sites and SECTION in rebuilt.sections
    assert_same(anychip.load(rebuilt)(x), layer(x).detach())
    undone = anychip.compile(
        tuned, tuning=tuning_table.TuningTable([tuning_table.TuningRecord.of(site, target, tuning_table.USUAL)])
    )
    assert undone.main.module(CPU).sites == usual.main.module(CPU).sites
    monkeypatch.setattr(kernels, "candidates", lambda *_: {})
    with pytest.raises(anychip.CompileError, match=f"would lose the tuned configuration '{name}'"):
        anychip.compile(tuned, targets=CPU)


def everything_in(path):
    artifact, parts = anychip.Artifact.open(path), [path.read_bytes()]
    for name in artifact.sections:
        with suppress(zlib.error):
            parts.append(zlib.decompress(artifact.read(name)))
    return b"".join(parts)


def test_nothing_that_is_written_holds_an_absolute_path(home, extended):
    with pytest.raises(anychip.InputError, match=r"\(m\.py:\d+\)"):
        anychip.load(extended, "cpu")(torch.ones(5, 8), torch.tensor([1, 5]))
    anychip.compare(extended, "cpu", save=home / "cpu.results")
    page = anychip.compare(extended, [], load=home / "cpu.results").html()
    assert "from cpu.results" in page
    written = everything_in(home / "m.anychip") + (home / "cpu.results").read_bytes() + page.encode()
    for folder in (home.name, home.parents[1], Path(anychip.__file__).parents[1], Path(torch.__file__).parents[1]):
        assert str(folder).encode() not in written


def test_paths_in_notes_and_in_older_files_are_taken_out(home, extended):
    main, old = extended.main, "/gone/secret project/m.py"
    signature = replace(main.signature, faults=(f"An index is wrong in layer ({old}:3)",))
    module = main.modules[0].noted(f"it failed: No such file: '{home}/table.npy'")
    entry, text = (
        replace(main, program=replace(main.program, signature=signature), modules=(module,)),
        extended.program(main).mlir,
    )
    assert '"m.py"' in text
    program = {PROGRAM: Section.of(zlib.compress(text.replace('"m.py"', f'"{old}"').encode()))}
    clean = anonymized(extended.with_entry(entry, program).with_entry(replace(entry, name="other"), program))
    for each in (clean.main, clean.entries["other"]):
        assert clean.program(each).mlir == text
        assert each.program.signature.faults == ("An index is wrong in layer (m.py:3)",)
        assert each.modules[0].notes == ("it failed: No such file: 'table.npy'",)
    text = "the node /encoder/layer.0/MatMul, 1/2, or / alone"
    assert without_folders(text) == text


def test_a_grid_is_kept_as_arithmetic():
    def grid(n):
        return (n + 7) // 8, 100 - 2 * n, 90 // n * n, (n * -1) // 4 - -3

    formulas = [str(count) for count in grid(Formula("n"))]
    assert tuple(sizes.evaluate(formula, {"n": 13}) for formula in formulas) == grid(13)
