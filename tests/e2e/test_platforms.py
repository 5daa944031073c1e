"""Loading, calling, generating and serving, in a process that looks like macOS or Windows."""

import json
import shutil
import subprocess
import urllib.request

import pytest
from cases import format1
from helpers import platforms

from anychip.targets import TARGETS, devices

SYSTEMS = pytest.mark.parametrize("system", ["darwin", "win32"])

ANSWERS = """
import json
from cases import format1
from anychip.cli import main
from anychip.support import memory, threads
from anychip.targets import devices
for name in ("bare", "state", "text", "image", "chat"):
    format1.assert_answers(name, "cpu")
assert main(["devices"]) == 0
print(json.dumps([sorted(devices.host().features), memory.usable_bytes(), threads.stack_bytes()]))
"""
REPLACING = """
import anychip
from anychip.artifact.storage import container, sections
from cases import format1
container.LARGE, sections._PIECE = 0, 256  # the file stays open, and several threads read it
old = anychip.Artifact.open(sys.argv[1])
anychip.Artifact.open(format1.path("state")).save(sys.argv[1])
format1.assert_answers("plain", "cpu", old)
format1.assert_answers("state", "cpu", sys.argv[1])
"""
FAILED_REPLACING = """
import anychip
from anychip.support import windows
from cases import format1
windows.kernel32().fails_midway = True
try:
    anychip.Artifact.open(format1.path("state")).save(sys.argv[1])
except anychip.ArtifactError as error:
    print(error)
"""
ONE_THREAD = """
import anychip
from cases import format1
model = anychip.load(format1.path("plain"), "cpu", threads=1)
print(model._executor.memory.opened.driver.name)
"""
SERVING = """
from anychip.cli import main
sys.exit(main(["serve", sys.argv[1], "--device", "cpu", "--port", sys.argv[2]]))
"""


@SYSTEMS
def test_files_give_their_answers(system):
    features, memory, stack = json.loads(platforms.run(system, ANSWERS).splitlines()[-1])
    needed = {feature for target in TARGETS.values() for feature in target.requires}
    assert needed & {*features} == needed & devices.host().features
    assert (memory, stack) == (platforms.AVAILABLE_BYTES, platforms.STACK_BYTES if system == "darwin" else 0)


@SYSTEMS
def test_a_file_is_replaced_while_it_is_open(system, tmp_path):
    path = shutil.copy(format1.path("plain"), tmp_path / "model.anychip")
    platforms.run(system, REPLACING, path)
    assert [each for each in tmp_path.iterdir() if each.is_file()] == [path]


def test_windows_keeps_the_old_file_if_replacing_fails(tmp_path):
    path = shutil.copy(format1.path("plain"), tmp_path / "model.anychip")
    assert "Cannot write" in platforms.run("win32", FAILED_REPLACING, path)
    assert path.read_bytes() == format1.path("plain").read_bytes() and [*tmp_path.iterdir()] == [path]


def test_windows_runs_no_kernel_on_the_callers_stack():
    assert platforms.run("win32", ONE_THREAD) == "local-task\n"


def test_macos_allows_more_connections_than_its_256_files():
    code = "from anychip.integrations.server.process import _allow_connections as allow; print(allow(4096))"
    assert platforms.run("darwin", code) == "4096\n"


@SYSTEMS
def test_serving(system):
    chat, (expected, tokens, *_) = format1.path("chat"), format1.recorded()["answers"]["chat"]["completions"][0]
    request = json.dumps({"prompt": "the sky is", "max_tokens": len(tokens)}).encode()
    with subprocess.Popen(platforms.command(system, SERVING, chat, 0), stderr=subprocess.PIPE, text=True) as server:
        try:
            printed = []
            while not (line := server.stderr.readline()).startswith("Serving on"):
                assert line, "".join(printed)
                printed.append(line)
            url, direct = line.split()[-1], urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"{url}/completions", request, 60) as answer:
                assert json.load(answer)["choices"][0]["text"] == expected
            port = url.removesuffix("/v1").rpartition(":")[2]
            second = subprocess.run(platforms.command(system, SERVING, chat, port), capture_output=True, timeout=60)
            assert b"Cannot listen" in second.stderr
        finally:
            server.terminate()
    assert server.returncode == 0
