"""What a repeated compile reuses, and what it must not."""

import numpy as np
import pytest
import torch
import transformers as hf
from helpers.harness import CPU, assert_same
from torch import nn

import anychip
from anychip.artifact.storage import spilling
from anychip.compiler.caching import cache
from anychip.frontend import capture
from anychip.lowering.iree import driver


@pytest.fixture
def work(monkeypatch):
    """The steps that were really taken."""
    done = []

    def watch(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: (done.append(name), real(*args))[1])

    watch(capture, "capture_methods")
    watch(driver, "compile_module")
    return done


def saved(path, value):
    layer = nn.Linear(4, 2, bias=False)
    layer.weight.data.fill_(value)
    torch.export.save(torch.export.export(layer, (torch.ones(1, 4),)), path)
    return path


def answer(source, **options):
    return anychip.load(anychip.compile(source, targets=CPU, **options))(np.ones((1, 4))).tolist()


def test_only_what_changed_is_done_again(tmp_path, work):
    path = saved(tmp_path / "model.pt2", 1)
    assert answer(path) == answer(path) == [[4, 4]] and work == ["capture_methods", "compile_module"]
    work.clear()
    assert answer(saved(path, 2)) == [[8, 8]] and work == ["capture_methods"]  # the code holds no weights
    for options in ({"quantize": "int8"}, {"cache": False}):
        work.clear()
        assert np.allclose(answer(path, **options), 8) and work == ["capture_methods", "compile_module"]
    work.clear()
    for entry in (tmp_path / "cache/anychip/compiled").iterdir():
        entry.write_bytes(b"\1" + entry.read_bytes()[1:-1] + b"\1")
    assert answer(path) == answer(path) == [[8, 8]] and work == ["capture_methods", "compile_module"]


def test_large_weights_are_packed_again_and_not_kept(tmp_path, monkeypatch, work):
    config = hf.BertConfig(hidden_size=64, num_hidden_layers=0, num_attention_heads=1)
    hf.BertModel(config).save_pretrained(folder := tmp_path / "bert")
    monkeypatch.setattr(cache, "LIMIT", 4 << 20)
    first, second = (anychip.compile(folder, targets=CPU) for _ in range(2))
    assert work == ["capture_methods", "compile_module"] and first.size() > cache.LIMIT
    assert {name: first.read(name).tobytes() for name in first.sections} == {
        name: second.read(name).tobytes() for name in second.sections
    }


def test_large_weights_wait_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(spilling, "LARGE", 1)
    module, x = nn.Linear(70, 50), torch.randn(3, 70)
    artifact = anychip.compile(module, x, targets=CPU)
    assert not artifact.sections["weight/weight"].data.flags.writeable
    artifact.save(tmp_path / "model.anychip")
    assert_same(anychip.load(tmp_path / "model.anychip")(x), module(x).detach())
    assert not list((tmp_path / "cache/anychip/weights").iterdir())
