"""Each parser of ours, given a seeded run of broken documents, either reads one or raises an `AnychipError`.

The checksums are made again, so that the damage reaches the code behind them. The file's own code is not run.
"""

import copy
import json
import random
import struct
from contextlib import suppress
from pathlib import Path

import pytest

import anychip
from anychip.artifact.reference import stored_calls
from anychip.cli import main
from anychip.comparison import results
from anychip.kernels.tuning_table import TuningTable
from anychip.runtime.interop.arguments import Arguments
from anychip.runtime.weight_store import WeightStore
from anychip.support.checksums import checksum

FORMAT_1 = Path(__file__).parents[1] / "format1"
ODD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**31,
    2**63,
    -(2**70),
    0.5,
    1e400,
    "",
    "?",
    "f16",
    "s9",
    "1//0",
    "x" * 999,
    [],
    {},
    [[]],
]


def mutations(document, count):
    chooser = random.Random(0)

    def places(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, key
            yield from places(node[key])

    for _ in range(count):
        changed = copy.deepcopy(document)
        everywhere = list(places(changed))
        (holder, key), (other, its_key) = chooser.choices(everywhere, k=2)
        action = chooser.randrange(6)
        if action == 0:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(other[its_key] if action == 1 else chooser.choice(ODD))
        yield json.dumps(changed).encode()


def assert_some_refused(path, contents, read):
    outcomes = set()
    for content in contents:
        path.write_bytes(content)
        try:
            read(path)
            outcomes.add("read")
        except anychip.AnychipError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("saved_again", [False, True], ids=["format 1", "format 2"])
def test_manifest(tmp_path, capsys, saved_again):
    path = FORMAT_1 / "first.anychip"
    if saved_again:
        anychip.Artifact.open(path).save(path := tmp_path / "new.anychip")
    data = path.read_bytes()
    (offset,) = struct.unpack_from("<Q", data, 16)

    def sealed(table):
        return data[:24] + struct.pack("<Q", len(table)) + checksum(table).encode() + data[64:offset] + table

    def read(path):
        artifact = anychip.Artifact.open(path)
        main(["inspect", str(path)])
        assert "bug in anychip" not in (printed := capsys.readouterr().err), printed
        with suppress(anychip.InputError):
            Arguments(artifact.main.signature).sizes(((3,),))
        for module in artifact.main.modules:
            WeightStore(artifact).bound(artifact.main, module)
        artifact.program(artifact.main)
        stored_calls(artifact, artifact.main)

    assert_some_refused(tmp_path / "a.anychip", map(sealed, mutations(json.loads(data[offset:]), 600)), read)


def test_results(tmp_path):
    data = (FORMAT_1 / "first.results").read_bytes()
    (size,) = struct.unpack_from("<Q", data, 16)

    def sealed(table):
        body = table + data[56 + size :]
        return data[:16] + struct.pack("<Q", len(table)) + checksum(body).encode() + body

    assert_some_refused(tmp_path / "r", map(sealed, mutations(json.loads(data[56 : 56 + size]), 200)), results.read)


TUNING = (FORMAT_1 / "first.tuning.json").read_text()
RECIPE = json.dumps({"scheme": "int4", "group_size": 64, "skip": ["head"], "max_error": 0.1}, indent=1)
READERS = {"tuning": (TUNING, lambda path: TuningTable.read(path).records), "recipe": (RECIPE, anychip.Quantization.of)}


@pytest.mark.parametrize("kind", READERS)
def test_files_that_users_write(tmp_path, kind):
    text, read = READERS[kind]
    (path := tmp_path / "my fïle.json").write_text(text)
    expected = read(path)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert read(path) == expected
    assert_some_refused(path, mutations(json.loads(text), 200), read)
