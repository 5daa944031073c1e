"""tests/gpu and the benchmarks load where there is no compiler, and a test that crashes there is one failure."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import isolation

ROOT = Path(__file__).parents[2]
WITHOUT_A_COMPILER = """import sys
sys.modules.update(dict.fromkeys(["iree.compiler", "torch_mlir", "diffusers", "openvino", "openai"]))
import benchmarks.__main__, pytest
sys.exit(pytest.main(sys.argv[1:]))
"""


def test_the_tier_runs_without_a_compiler_and_a_missing_file_fails(tmp_path):
    """Every module is collected. Of the two chosen tests, one has a pinned file, and one would need a build."""
    chosen = ["tests/gpu", "-k", "(format1 and state) or (test_state and empty)", "--device", "cpu"]
    command = [sys.executable, "-c", WITHOUT_A_COMPILER, *chosen, "--files", tmp_path, "-q", "-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "1 failed, 1 passed" in done.stdout and "has no awkward.anychip" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("function", "timeout", "kind", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), 60, isolation.Crash, "status -9"),
        (lambda: time.sleep(60), 0.1, isolation.Crash, "no answer"),
        (lambda: pytest.fail("wrong"), 60, isolation.Failure, "Failed: wrong"),
    ],
    ids=["crash", "hang", "failure"],
)
def test_a_forked_functions_end_is_reported(function, timeout, kind, message):
    with pytest.raises(kind, match=message):
        isolation.forked(function, timeout)
