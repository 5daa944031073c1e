"""Compiling a model by its id and revision, from a hub on localhost."""

from cases import language_models
from helpers.harness import CPU, assert_same
from unit.test_hub import COMMITS, ID, server  # noqa: F401

import anychip
from anychip.cli import main


def test_a_revision_after_failed_compiles(server, tmp_path, capsys):  # noqa: F811
    command = ["compile", ID, "-t", CPU, "-o", str(file := tmp_path / "model.anychip")]
    for name in ("tokenizer.json", "1_Pooling/config.json"):
        server.failures = {name: 500}
        assert main([*command, "--revision", "old"]) == 2 and not file.exists()
        assert f"Cannot fetch {name}" in capsys.readouterr().err
    server.failures = {}
    ids = language_models.tokenizer()("the sky", return_tensors="pt")["input_ids"]
    for revision, pool in (("old", lambda x: x[0]), ("main", lambda x: x.amax(0))):
        assert main([*command, "--revision", revision]) == 0
        printed = capsys.readouterr().out
        assert f"task: feature-extraction (BertModel, at the commit {COMMITS[revision]})" in printed
        assert "input input_ids: i64[batch, sequence]" in printed and "sequence in 1..512" in printed
        embedding = anychip.Pipeline(anychip.load(file))("the sky")["embedding"]
        expected = pool(server.models[revision](ids).last_hidden_state[0])
        assert_same(expected.new_tensor(embedding), expected)
