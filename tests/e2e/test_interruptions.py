"""A compile or a save that is cut off leaves the old file whole, and no compiler running."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import anychip
from anychip.lowering.iree import driver

FORMAT_1 = Path(__file__).parents[1] / "format1/first.anychip"
COMMAND = """import sys; from anychip.lowering.iree import driver; from anychip.cli import main
driver.find_tool = lambda name: sys.argv[1]
sys.exit(main(sys.argv[2:]))"""


def stand_in(folder, script):
    (tool := folder / "iree-compile").write_text(f"#!/bin/sh\n{script}\n")
    tool.chmod(0o755)
    return tool


def eventually(condition):
    for _ in range(2400):
        if found := condition():
            return found
        time.sleep(0.05)
    pytest.fail("It never happened.")


def has_ended(pid):
    try:
        return "State:\tZ" in Path("/proc", pid, "status").read_text()
    except OSError:
        return True


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_stopping_a_compile(tmp_path, stop, status):
    (marker := tmp_path / "pid").touch()
    tool = stand_in(tmp_path, f"echo $$ > '{marker}'; exec sleep 600")
    (output := tmp_path / "model.anychip").write_bytes(b"old")
    arguments = [tool, "compile", FORMAT_1, "-t", "vulkan", "-o", output]
    with subprocess.Popen([sys.executable, "-c", COMMAND, *arguments], stderr=subprocess.PIPE, text=True) as process:
        pid = eventually(lambda: marker.read_text().strip())
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1] and process.returncode == status
    assert eventually(lambda: has_ended(pid)) and output.read_bytes() == b"old"


def test_a_crash_of_the_compiler_is_an_error(tmp_path, monkeypatch):
    tool = stand_in(tmp_path, "kill -SEGV $$")
    monkeypatch.setattr(driver, "find_tool", lambda name: tool)
    with pytest.raises(anychip.CompileError, match="iree-compile crashed with status -11"):
        anychip.compile(FORMAT_1, targets="vulkan")


def test_a_compiler_that_never_ends_is_stopped(tmp_path, monkeypatch):
    tool = stand_in(tmp_path, "exec sleep 600")
    monkeypatch.setattr(driver, "find_tool", lambda name: tool)
    monkeypatch.setattr(driver, "_PATIENCE", (0.1, 0))
    with pytest.raises(anychip.CompileError, match="iree-compile had not ended"):
        anychip.compile(FORMAT_1, targets="vulkan")


def test_a_kill_during_a_save(tmp_path):
    program = "import os, sys, anychip; os.fsync = lambda _: os.kill(os.getpid(), 9);"
    program += "anychip.Artifact.open(sys.argv[1]).save(sys.argv[2])"
    (output := tmp_path / "model.anychip").write_bytes(b"old")
    assert subprocess.run([sys.executable, "-c", program, FORMAT_1, output]).returncode == -9
    assert output.read_bytes() == b"old"


def test_a_save_keeps_links_and_permissions(tmp_path):
    (real := tmp_path / "real.anychip").touch(0o640)
    (link := tmp_path / "link.anychip").symlink_to(real)
    anychip.Artifact.open(FORMAT_1).save(link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o640 and anychip.Artifact.open(real).has_weights
    os.mkfifo(pipe := tmp_path / "pipe")
    for action in (anychip.Artifact.open, anychip.Artifact.open(real).save):
        with pytest.raises(anychip.ArtifactError, match=r"pipe"):
            action(pipe)
