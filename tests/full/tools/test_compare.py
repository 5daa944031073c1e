"""A fault is planted in one layer on one backend, and `compare` must find it, on one machine and across two."""

import io
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, redirect_stdout
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from helpers.harness import CPU
from msgspec import to_builtins
from torch import nn

import anychip
from anychip.cli import main
from anychip.comparison import add_traced_code
from anychip.compiler import assembly
from anychip.core.records import replace
from anychip.lowering import pipeline
from anychip.lowering.ir import graph, rewriter, tensors
from anychip.targets import TARGETS, backend, devices
from anychip.targets.backend import BuildOptions

pytestmark = pytest.mark.usefixtures("vulkan")

AWKWARD = '<script>alert("&")</script>'
ATTENTION, PROJECTION = "layers.1.attention", f"layers.0.feed.{AWKWARD}"
# What a machine with the base install lacks. Python runs this file at start-up, in the workers too.
BASE_INSTALL = "import sys; sys.modules.update(dict.fromkeys(['iree.compiler', 'torch', 'torch_mlir', 'triton']))"


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        heads = (part(x).view(2, 5, 2, 8).transpose(1, 2) for part in (self.query, self.key, self.value))
        return nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).reshape(x.shape)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.feed = Attention(), nn.ModuleDict({AWKWARD: nn.Linear(16, 16)})

    def forward(self, x):
        x = x + self.attention(x)
        return x + self.feed[AWKWARD](x).relu()


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Block(), Block())

    def forward(self, x):
        return self.layers(x)


def unchecked(*arguments, targets):
    """Compile as a machine with no devices would, so that a planted fault reaches the file."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "find", lambda backend: "There is none.")
        return anychip.compile(*arguments, targets=targets)


@contextmanager
def fault(target, module):
    """While this holds, the heavy op in `module` gets a wrong operand on `target`."""

    def spoil(op, b):
        if op.origin.module != module:
            return None
        return b.amend(op, tensors.elementwise(b, "mul.Scalar", op.args[0], 1.5), *op.args[1:])

    def lower(program, chosen, *rest):
        if chosen.name == target:
            parsed = graph.Module(program.mlir, program.weights)
            roots = frozenset({"anychip.linear", "anychip.attention"})
            assert rewriter.apply(parsed, rewriter.Pass("spoil", roots, spoil, once=True))
            program = replace(program, mlir=parsed.text())
        return sound(program, chosen, *rest)

    sound = pipeline.lower
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "lower", lower)
        yield


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Encoder()


@pytest.fixture(scope="module")
def sound(model):
    return unchecked(model, (torch.randn(2, 5, 16),), targets=[CPU, "vulkan"])


@pytest.fixture(scope="module")
def sound_outcome(sound, tmp_path_factory):
    saved = tmp_path_factory.mktemp("sound") / "both.results"
    return anychip.compare(sound, save=saved), saved


@pytest.fixture(scope="module")
def bad_vulkan(sound):
    with fault("vulkan", ATTENTION):
        return unchecked(sound, targets=["vulkan"])


@pytest.fixture(scope="module")
def traced_bad_vulkan(bad_vulkan):
    with fault("vulkan", ATTENTION):
        return add_traced_code(bad_vulkan)


@pytest.fixture(scope="module")
def traced_bad_cpu(sound):
    with fault(CPU, PROJECTION):
        return add_traced_code(unchecked(sound, targets=[CPU]))


@pytest.fixture(scope="module")
def cpu_fault_outcome(traced_bad_cpu, tmp_path_factory):
    """The command's exit status, JSON and page, for inputs that PyTorch has no stored answer to."""
    file, inputs, page = (tmp_path_factory.mktemp("cpu") / name for name in ("model.anychip", "in.npz", "page.html"))
    replace(traced_bad_cpu, manifest=replace(traced_bad_cpu.manifest, name=AWKWARD)).save(file)
    np.savez(inputs, x=np.random.default_rng(0).normal(size=(2, 5, 16)))
    with redirect_stdout(io.StringIO()) as printed:
        status = main(["compare", str(file), "--inputs", str(inputs), "--html", str(page), "--json"])
    return status, json.loads(printed.getvalue()), page.read_text(encoding="utf-8")


@pytest.fixture(scope="module", autouse=True)
def shared_shader_cache(tmp_path_factory):
    """Every worker would otherwise compile the same shaders again."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MESA_SHADER_CACHE_DIR", str(tmp_path_factory.mktemp("shaders")))
        yield


def on_base_install(folder, *arguments, **environment):
    (folder / "sitecustomize.py").write_text(BASE_INSTALL)
    command = [sys.executable, "-c", "from anychip.cli import main; raise SystemExit(main())", "compare", *arguments]
    environment = os.environ | environment | {"PYTHONPATH": str(folder)}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_sound_backends_agree_with_pytorch(sound_outcome):
    report, _ = sound_outcome
    assert report.ok and report.baseline == "PyTorch" and not report.not_run
    assert report["cpu"].status == report["vulkan"].status == "agrees"
    (measure,) = report["vulkan"].measures
    assert measure.tolerance == 1e-4 and measure.difference.top1 == 1 and measure.difference.cosine > 0.999999


def test_a_fault_on_the_cpu_is_not_blamed_on_vulkan(traced_bad_cpu, cpu_fault_outcome):
    status, report, _ = cpu_fault_outcome
    assert status == 1 and report["baseline"] == "vulkan:0"
    (site,) = (site for site in traced_bad_cpu.main.modules[0].sites if site.module == PROJECTION)
    cpu, vulkan = report["verdicts"]
    assert (cpu["status"], vulkan["status"]) == ("differs", "baseline")
    finding = cpu["finding"]
    assert finding["module"] == PROJECTION and finding["blamed"]
    assert finding["sites"] == json.loads(json.dumps([to_builtins(site)])) and site.kernel in finding["text"]


def test_a_lone_backend_is_located_against_code_without_kernels(traced_bad_cpu):
    verdict = anychip.compare(traced_bad_cpu, "cpu", locate=True)["cpu"]
    assert verdict.finding.module == PROJECTION and verdict.layers_against == "cpu without kernels"


def test_without_pytorchs_answers_neither_side_is_blamed(traced_bad_cpu, model):
    weights = {name: 2 * tensor for name, tensor in model.state_dict().items()}
    report = anychip.compare(traced_bad_cpu, weights=weights, locate=True)
    assert report.baseline == "cpu" and "baseline is cpu" in str(report)
    finding = report["vulkan"].finding
    assert finding.module == PROJECTION and not finding.blamed
    assert "Either side may be" in finding.text and "Kernel on cpu" in finding.text


def test_a_fault_that_vanishes_when_rebuilt_is_not_pinned_on_a_layer(bad_vulkan):
    verdict = anychip.compare(bad_vulkan, locate=True)["vulkan"]
    assert verdict.status == "differs" and verdict.finding.module is None and "vanishes" in verdict.finding.text


def test_a_fault_is_located_across_two_machines(bad_vulkan, traced_bad_vulkan, tmp_path, capsys):
    bad_vulkan.save(tmp_path / "model.anychip")
    traced_bad_vulkan.save(tmp_path / "traced.anychip")
    refused = on_base_install(tmp_path, "model.anychip", "--locate")
    assert refused.returncode == 2 and "--trace" in refused.stderr and "Traceback" not in refused.stderr

    second = on_base_install(tmp_path, "traced.anychip", "--devices", "vulkan", "--locate", "--save", "gpu.results")
    assert second.returncode == 1 and f"First module to diverge: {ATTENTION}" in second.stdout, second.stderr
    assert (tmp_path / "gpu.results").stat().st_size < 100_000

    arguments = [str(tmp_path / "model.anychip"), "--devices", "cpu", "--load", str(tmp_path / "gpu.results")]
    assert main(["compare", *arguments, "--locate", "--json"]) == 1
    cpu, gpu = json.loads(capsys.readouterr().out)["verdicts"]
    assert cpu["status"] == "agrees" and gpu["layers_against"] == "cpu" and gpu["finding"]["module"] == ATTENTION
    assert gpu["finding"]["blamed"] and [site["op"] for site in gpu["finding"]["sites"]] == ["attention"]


def test_a_machine_without_vulkan_says_so_and_judges_loaded_results(sound, sound_outcome, tmp_path):
    sound.save(tmp_path / "model.anychip")
    shutil.copy(sound_outcome[1], tmp_path)
    no_driver = dict.fromkeys(("VK_ICD_FILENAMES", "VK_DRIVER_FILES"), str(tmp_path / "none.json"))
    alone = on_base_install(tmp_path, "model.anychip", "--json", "--html", "page.html", **no_driver)
    assert alone.returncode == 0 and list(json.loads(alone.stdout)["not_run"]) == ["vulkan"], alone.stderr
    assert "There is no plot" in (tmp_path / "page.html").read_text()
    assert on_base_install(tmp_path, "model.anychip", "--devices", "vulkan", **no_driver).returncode == 2
    joined = on_base_install(tmp_path, "model.anychip", "--devices", "none", "--load", "both.results", **no_driver)
    assert joined.returncode == 0 and "vulkan:0 from both.results: agrees" in joined.stdout


@pytest.mark.parametrize("where", ["devices.find", "executor.Executor.trial"])
def test_a_crash_in_one_backend_is_reported(sound, tmp_path, monkeypatch, where):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, signal\nfrom anychip.runtime import executor\nfrom anychip.targets import devices\n"
        f"works = {where}\n"
        "def crash(first, *rest):\n"
        "    if 'vulkan' in str(getattr(first, 'device', first)):\n"
        "        os.kill(os.getpid(), signal.SIGKILL)\n"
        "    return works(first, *rest)\n"
        f"{where} = crash\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    report = anychip.compare(sound)
    assert not report.ok and report["cpu"].status == "agrees"
    assert report["vulkan"].status == "failed" and "crashed (Killed" in report["vulkan"].failure


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.words = [], set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.words.append(data)


def test_the_page_stands_alone_and_keeps_names_as_text(cpu_fault_outcome):
    page = Page(cpu_fault_outcome[2])
    assert {"svg", "polyline", "table"} <= set(page.tags) and "script" not in page.tags
    assert not page.attributes & {"src", "href"}
    assert AWKWARD in page.words and PROJECTION in page.words


class Journal(nn.Module):
    """Its buffer is large, so `write` changes it in place."""

    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(16, 256), nn.Linear(256, 4)
        self.register_buffer("rows", torch.ones(2048, 256))

    def write(self, x):
        self.rows[:2] = self.encode(x)

    def read(self, y):
        return self.decode(self.rows[:2] + y)


def test_a_fault_is_located_in_the_one_method_that_has_it():
    methods = {"write": (torch.randn(2, 16),), "read": (torch.randn(2, 256),)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "find", lambda backend: "There is none.")
        sound = anychip.compile(Journal(), methods=methods, targets=CPU)
        assert sound.entries["write"].signature.in_place
        read, target = sound.entries["read"], TARGETS[CPU]
    with fault(CPU, "decode"):
        built = backend(target.backend).build(sound.program(read), target, BuildOptions()).generate()
        traced = add_traced_code(assembly.with_code(sound, "read", [built], None), "read")
    write, read = anychip.compare(traced, locate=True)["cpu"].entries.values()
    assert write.status == "agrees" and "encode" in {layer.module for layer in write.layers}
    assert read.status == "differs" and read.finding.module == "decode" and read.finding.kernels == ["vector.matmul"]


class Recall(nn.Module):
    """Until `write` has run, `read` gives zeros whatever its kernel does."""

    def __init__(self):
        super().__init__()
        self.decode = nn.Linear(16, 4, bias=False)
        self.register_buffer("rows", torch.zeros(4, 16), persistent=False)
        self.register_buffer("count", torch.tensor(0), persistent=False)

    def write(self, x):
        self.rows[self.count[None]] = x
        self.count += 1

    def read(self):
        return self.decode(self.rows * (torch.arange(4) < self.count)[:, None])


def test_a_fault_that_the_first_state_hides_is_caught_at_load_and_by_one_backend():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "find", lambda backend: "There is none.")
        sound = anychip.compile(Recall(), methods={"read": (), "write": (torch.randn(1, 16),)}, targets=CPU)
    with fault(CPU, "decode"):
        program, target = sound.program(sound.entries["read"]), TARGETS[CPU]
        built = backend(target.backend).build(program, target, BuildOptions()).generate()
    artifact = assembly.with_code(sound, "read", [built], None)
    for weights in (None, Recall().state_dict()):
        with pytest.raises(anychip.MismatchError, match="on another state"):
            anychip.load(artifact, "cpu", weights)
    assert {name: x.status for name, x in anychip.compare(artifact)["cpu"].entries.items()} == {
        "read": "differs",
        "write": "agrees",
    }
