import json
import shlex
import subprocess
import sys

import numpy as np
import pytest
from helpers.harness import CPU

from anychip import cli
from anychip.cli import main

SCRIPT = """
import torch

class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2)
        self.layer.weight.data.fill_(0.5)
        self.layer.bias.data.fill_(1)

    def forward(self, features):
        return {"scores": self.layer(features)}

def make():
    return Scale(), (torch.randn(1, 4),)
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mödel folder")
    (folder / "net.py").write_text(SCRIPT)
    options = [
        "-t",
        f"{CPU.upper()},cuda:sm_90",
        "--shape",
        "features:1..8x4",
        "--dtype",
        "FP32",
        "--dump",
        str(folder / "dump"),
    ]
    assert main(["compile", f"{folder}/net.py:make", "-o", str(folder / "net.anychip"), *options]) == 0
    return folder / "net.anychip"


def test_run_with_npz_files(file, tmp_path, capsys):
    np.savez(tmp_path / "in.npz", features=np.ones((8, 4)))
    assert main(["run", str(file), "--inputs", str(tmp_path / "in.npz"), "--outputs", str(tmp_path / "out.npz")]) == 0
    assert np.load(tmp_path / "out.npz")["scores"].tolist() == [[3, 3]] * 8
    printed = capsys.readouterr()
    assert printed.out.startswith("scores: f32[8, 2]") and "Using cpu" in printed.err


def test_inspect_shows_the_signature_the_checks_and_the_kernels(file, capsys):
    assert main(["inspect", str(file), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["symbols"] == [{"name": "s0", "least": 1, "most": 8}]
    rows = [(t["target"], t["sites"][0]["module"], t["sites"][0]["kernel"]) for t in summary["targets"]]
    assert rows == [(CPU, "layer", "vector.matmul"), ("cuda:sm_90", "layer", "triton.matmul")]
    assert summary["targets"][0]["checked"]
    assert main(["inspect", str(file)]) == 0
    assert "features: f32[s0, 4]" in capsys.readouterr().out


def test_dump_has_each_pass_and_each_kernels_code(file):
    dump = file.parent / "dump"
    assert list(dump.glob("shared/*-fuse_attention.mlir")) and list(dump.glob("cuda-sm_90/kernels/*.ptx"))
    assert list(dump.glob("cpu-*/iree/*.s"))


def test_devices_and_bench(file, capsys):
    assert main(["devices", "--json"]) == 0
    rows = {row["backend"]: row for row in json.loads(capsys.readouterr().out)}
    assert CPU in rows["cpu"]["targets"] and all(row["usable"] or row["reason"] for row in rows.values())
    assert main(["bench", str(file), "--device", "cpu", "--json", "--seconds", "0", "--threads", "1"]) == 0
    assert json.loads(capsys.readouterr().out)["calls"] == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "missing.anychip"], "Cannot read missing.anychip"),
        (["run", "FILE", "--device", "gpu"], "There is no device 'gpu'"),
        (["run", "FILE", "--device", "vulkan"], "none for vulkan. Add it with"),
        (["run", "FILE", "--inputs", "FILE"], "numpy.savez"),
        (["compile", "FILE", "-o", "no/such/folder/x.anychip"], "Cannot write"),
        (["compile", "FILE", "-o", "x.anychip", "-t", "cuda:sm90"], "Did you mean cuda:sm_90? Valid targets: cpu,"),
    ],
)
def test_errors_are_short_and_exit_with_2(file, capsys, arguments, message):
    assert main([str(file) if argument == "FILE" else argument for argument in arguments]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and "Traceback" not in printed.err and not printed.out


def test_loading_imports_neither_torch_nor_the_compiler(file):
    program = (
        "import sys, anychip; anychip.load(sys.argv[1])([[1, 2, 3, 4]]);"
        "print([name for name in ('torch', 'iree.compiler', 'triton', 'sympy') if name in sys.modules])"
    )
    done = subprocess.run([sys.executable, "-c", program, file], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")


@pytest.mark.parametrize("name", cli._COMMANDS)
def test_the_examples_in_the_help_are_valid(capsys, name):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    examples = capsys.readouterr().out.partition("examples:\n")[2].splitlines()
    parsed = [cli._parser().parse_args(shlex.split(line.partition(">")[0])[1:]) for line in examples]
    assert parsed[0].run.__module__ == f"anychip.cli.{name}"


@pytest.mark.parametrize(
    ("typed", "offered"), [("insp", "inspect"), ("compile --dty", "--dtype"), ("run --device vu", "vulkan")]
)
def test_completion_in_bash(capsys, typed, offered):
    assert main(["completion", "bash"]) == 0
    ask = f"COMP_WORDS=(anychip {typed}); COMP_CWORD={len(typed.split())}; _shtab_anychip; echo ${{COMPREPLY[*]}}"
    assert subprocess.check_output(["bash", "-c", f"{capsys.readouterr().out}\n{ask}"], text=True).split() == [offered]


def test_a_full_disk_under_stdout_is_not_called_a_bug():
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [sys.executable, "-m", "anychip", "devices"], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert done.returncode == 2 and done.stderr.endswith("No space left on device\n")
