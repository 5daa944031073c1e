"""A KV cache in fp8. tests/full has other kinds of layer, and planted faults."""

import pytest
from cases import format1
from cases.fp8_cache import assert_generates

import anychip
from anychip.core.paging import FLOAT_CACHE
from anychip.core.records import replace
from anychip.runtime.stepper import Stepper


def test_generation(chat_model):
    assert_generates(chat_model[1], "cpu")


def test_it_is_checked_once(chat_model, monkeypatch):
    reads, read = [], Stepper.read_kv_caches
    monkeypatch.setattr(Stepper, "read_kv_caches", lambda stepper: reads.append(None) or read(stepper))
    for check, total in (False, 0), (True, 2), (True, 2):
        anychip.LLM(chat_model[1], max_model_len=32, kv_cache_dtype="fp8", check=check).close()
        assert len(reads) == total


def test_code_that_needs_floats_is_refused(chat_model):
    step = (artifact := anychip.Artifact.open(chat_model[1])).step()
    (module,), fallback = step.modules, {"kernel": None, "detail": "it is too wide", "needs": (FLOAT_CACHE,)}
    sites = tuple(replace(site, **fallback) if site.op == "cache" else site for site in module.sites)
    artifact = artifact.with_entry(replace(step, modules=(replace(module, sites=sites),)))
    with pytest.raises(anychip.InputError, match="none for its cache: it is too wide"):
        anychip.LLM(artifact, kv_cache_dtype="fp8", check=False)


def test_a_file_of_format_1_is_refused():
    with pytest.raises(anychip.InputError, match="had no fp8 KV cache"):
        anychip.LLM(format1.path("chat"), kv_cache_dtype="fp8")
