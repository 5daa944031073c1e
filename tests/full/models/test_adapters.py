"""LoRA adapters in compiled code, against peft. tests/lowering has the other families, and the refusals."""

import json

import numpy as np
import pytest
from cases import adapters, language_models, speculation
from helpers.harness import CPU
from starlette.testclient import TestClient

import anychip
from anychip.cli import main
from anychip.core import lora
from anychip.core.records import replace
from anychip.integrations.server import Settings, create_app
from anychip.kernels.launch import Declined
from anychip.ops.lora import Lora


@pytest.fixture(scope="module")
def path(built_once):
    def build(folder):
        for part in (adapters.llama(), language_models.tokenizer()):
            part.save_pretrained(folder / "base")
        options = "-t", f"{CPU},vulkan", "--max-lora-rank", str(adapters.MAX_RANK), "-o", str(folder / "base.anychip")
        assert main(["compile", str(folder / "base"), *options]) == 0

    return built_once("adapters", build) / "base.anychip"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return adapters.made(adapters.llama(), tmp_path_factory.mktemp("adapters"), adapters.PROJECTIONS)


def load(source, device="cpu", **options):
    """The tokenizer's end token would end an answer sooner than peft's."""
    return anychip.LLM(source, device, override_generation_config={"eos_token_id": None}, **options)


@pytest.mark.usefixtures("vulkan")
@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_a_mixed_batch_and_its_prefixes(path, made, device):
    folders, models = made
    with load(path, device, lora_modules=folders, max_num_batched_tokens=100) as llm:
        assert [each.cached_tokens for each in adapters.assert_as_peft(llm, models)[:3]] == [0] * 3
        assert [each.cached_tokens for each in adapters.assert_as_peft(llm, models)[:3]] == [32] * 3
        jobs = [job for job in adapters.requests() if job[1] is None]
        assert adapters.errors(models, jobs, adapters.together(llm, jobs, 3)).max() < 1e-3
    with load(path, device, lora_modules={"narrow": folders["narrow"]}) as llm:  # which leaves most layers alone
        jobs = [job for job in adapters.requests() if job[1] in (None, "narrow")]
        assert adapters.errors(models, jobs, adapters.together(llm, jobs, 3)).max() < 1e-3


@pytest.mark.usefixtures("vulkan")
@pytest.mark.parametrize("device", ["cpu", "vulkan"])
@pytest.mark.slow
def test_with_an_fp8_cache_and_speculation(path, made, device):
    folders, models = made
    with load(path, device, lora_modules=folders, kv_cache_dtype="fp8", max_model_len=64) as llm:
        adapters.assert_as_near_as_the_base(llm, models)
    loading = {"lora_modules": folders, "max_model_len": 64}
    speculation.assert_unchanged(path, device, [[5, 6, 7], [8] * 20], False, loading, lora="wide", max_tokens=14)


def test_preemption(path, made):
    with load(path, max_model_len=64) as llm:
        room = llm.sequence_bytes + 2 * llm.page_bytes
    with load(path, lora_modules=made[0], kv_cache_bytes=room) as llm:
        adapters.assert_as_peft(llm, made[1], count=12)
        assert llm.stats().preemptions


@pytest.mark.parametrize("weights", ["its own", "others"])
def test_an_unchecked_device_is_checked_with_adapters(path, weights, monkeypatch):
    artifact = anychip.Artifact.open(path)
    step = artifact.step()
    artifact = artifact.with_entry(step.with_module(replace(step.module(CPU), checked_on=())))
    state = None if weights == "its own" else {k: v * 0.5 for k, v in adapters.llama().state_dict().items()}
    with monkeypatch.context() as patch, pytest.raises(anychip.MismatchError, match="with seeded LoRA adapters"):
        patch.setattr(lora, "pool", lambda *args, real=lora.pool: np.roll(real(*args), 1, 0))
        load(artifact, weights=state)
    with load(artifact, weights=state) as llm:
        assert llm.status.startswith("checked")


def test_the_server_lists_adapters_and_chooses_by_model(path, made):
    folders, chat = made[0], [{"role": "user", "content": "the sky"}]
    with load(path, lora_modules=folders) as llm, TestClient(create_app(llm, Settings(["base"]))) as client:
        listed = client.get("/v1/models")
        assert [(x["id"], x.get("parent")) for x in listed.json()["data"]] == [
            ("base", None),
            *((x, "base") for x in folders),
        ]
        assert client.get("/v1/models/wide").json()["id"] == "wide"
        options, texts = {"max_tokens": 8, "temperature": 0}, set()
        for name in ("base", "wide"):
            own = options | {"lora": None if name == "base" else name}
            answer = client.post("/v1/completions", json={"model": name, "prompt": "the sky", **options}).json()
            assert (answer["model"], answer["choices"][0]["text"]) == (name, llm.generate("the sky", **own)[0].text)
            answer = client.post("/v1/chat/completions", json={"model": name, "messages": chat, **options}).json()
            texts.add(text := answer["choices"][0]["message"]["content"])
            assert (answer["model"], text) == (name, llm.chat(chat, **own)[0].text)
        assert len(texts) == 2
        missing = client.post("/v1/completions", json={"model": "other", "prompt": "the"})
        assert missing.status_code == 404 and str(folders["wide"].parent) not in missing.text + listed.text
        with pytest.raises(anychip.InputError, match="'wide' has a name of the model itself"):
            create_app(llm, Settings(["base", "wide"]))


def test_the_tools(path, capsys):
    assert main(["inspect", str(path)]) == 0 and "LoRA adapters: up to rank 19" in capsys.readouterr().out
    assert main(["inspect", str(path), "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["generation"]["lora"]["modules"]) == 14
    with pytest.raises(anychip.CompileError, match="room for adapters fixed"):
        anychip.compile(path, max_lora_rank=32)


@pytest.mark.slow
def test_a_rebuild_without_the_kernels(path, made, monkeypatch):
    monkeypatch.setattr(Lora, "requests", lambda *_, **__: iter([Declined("it is being tested without")]))
    artifact = anychip.compile(path, targets=CPU)
    assert {site.kernel for site in artifact.step().module(CPU).sites if site.op == "lora"} == {None}
    with load(artifact, lora_modules=made[0]) as llm:
        adapters.assert_as_peft(llm, made[1])


def test_over_quantized_weights(tmp_path):
    """Each scheme has some layers."""
    model, targets = language_models.build("gpt2", initializer_range=0.05), ["c_attn", "c_proj", "c_fc"]
    recipe = {"scheme": "int8", "wider": {"*.c_attn": "w8a8", "*.c_fc": "w8a8", "*.attn.c_proj": "int4"}}
    artifact = anychip.compile(model, targets=CPU, dtype="bf16", quantize=recipe, max_lora_rank=adapters.MAX_RANK)
    assert {"int4", "int8", "w8a8"} == {layer.scheme for layer in artifact.manifest.quantization.layers}
    folders, models = adapters.made(model, tmp_path, targets)
    with load(artifact, lora_modules=folders) as llm:
        adapters.assert_as_near_as_the_base(llm, models)
