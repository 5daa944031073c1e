"""Language models that take images: their tokens, the ways to give an image, and what is refused."""

import base64
import io
import struct
import subprocess
import sys
import zlib

import pytest
import torch
import transformers as hf
from cases import language_models
from cases.vision_models import FAMILIES, Family, assert_family, photo
from helpers.harness import CPU, assert_same
from PIL import Image, ImageFile
from starlette.testclient import TestClient

import anychip
from anychip import models
from anychip.cli import main
from anychip.integrations.server import Settings, create_app
from anychip.models.huggingface import vision, vision_towers
from anychip.preprocessing import image_prompts

GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}


def data_url(image, kind="PNG"):
    image.save(data := io.BytesIO(), kind)
    return f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"


def bomb(side):
    """A PNG whose header promises a large square."""
    data = bytearray(base64.b64decode(data_url(photo(8, 8)).partition(",")[2]))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def by_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


def talk(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    family, folder = Family("qwen3-vl"), tmp_path_factory.mktemp("qwen")
    anychip.compile(family.save(folder), targets=CPU, strict=True).save(path := folder / "model.anychip")
    return family, path


@pytest.fixture(scope="module")
def llm(qwen):
    with anychip.LLM(qwen[1], limit_mm_per_prompt={"image": 2}) as made:
        yield made


@pytest.mark.parametrize("name", FAMILIES)
def test_the_tower_gives_the_models_embeddings(name, tmp_path):
    family = Family(name)
    main, tower = vision.with_tower(models.resolve(str(family.save(tmp_path))), strict=True)
    settings = vision.of(main).settings
    for image in photo(90, 41), photo(9, 200), photo(64, 64):
        with torch.no_grad():
            expected = family.model(**family.inputs(family.prompt("@", image))).image_outputs.pooler_output
            cells = [torch.from_numpy(settings.cells(piece)) for piece in settings.cut(image)[0]]
            found = torch.cat([getattr(tower.model, vision_towers.METHOD)(each) for each in cells])
        assert_same(found[:, :64], torch.cat([each.reshape(-1, 64) for each in expected]))


def test_deepstack_and_positions_on_several_axes(qwen):
    assert_family(*qwen, "cpu")


@pytest.mark.slow
def test_images_that_see_ahead_in_sliding_layers_alone(tmp_path):
    family = Family("gemma4")
    assert_family(family, anychip.compile(family.save(tmp_path), targets=CPU, strict=True), "cpu")


def test_a_prompt_that_sees_ahead(tmp_path):
    family = Family("paligemma")
    assert_family(family, anychip.compile(family.save(tmp_path), targets=CPU, strict=True), "cpu")


def test_recurrent_layers_are_checked_with_an_image_in_pytorch(tmp_path):
    """As they are wherever the code cannot run, or is quantized."""
    artifact = anychip.compile(Family("qwen3.5").save(tmp_path), targets=CPU, quantize="int8", strict=True)
    assert artifact.manifest.generation.vision


def test_forward_takes_text(qwen):
    ids = torch.randint(300, (3, 21))
    assert_same(anychip.load(qwen[1])(input_ids=ids)["logits"], qwen[0].model(input_ids=ids).logits.detach())


def test_the_ways_to_give_an_image(qwen, llm, tmp_path):
    family, image = qwen[0], photo(60, 33)
    image.save(path := tmp_path / "photo.png")
    expected = family.greedy(inputs := family.chat_inputs(talk({"type": "image", "image": image})), 8)
    parts = [{"type": "image", "image": each} for each in (image, path, str(path))]
    parts += [{"type": "image_pil", "image_pil": image}, by_url(data_url(image))]
    answers = llm.chat([talk(part) for part in parts], **GREEDY)
    assert [each.token_ids for each in answers] == [expected] * len(parts)
    assert answers[0].prompt_tokens == inputs["input_ids"].shape[1]
    ids = llm.vocabulary.encode(llm.chat_text(talk(parts[0])))
    assert (
        llm.generate({"prompt_token_ids": ids, "multi_modal_data": {"image": image}}, **GREEDY)[0].token_ids == expected
    )
    beams = family.model.generate(**inputs, max_new_tokens=8, num_beams=3)[0, -8:].tolist()
    assert llm.chat(talk(parts[0]), num_beams=3, **GREEDY)[0].token_ids == beams

    script = "import sys; from anychip.cli import main; sys.modules.update(torch=None, transformers=None); main()"
    command = [sys.executable, "-c", script, "generate", qwen[1], "What is it?", "--image", path, "--max-tokens", "8"]
    printed = subprocess.run(command, capture_output=True, check=True).stdout.decode()
    assert printed == llm.chat(talk(parts[0]), max_tokens=8)[0].text + "\n"


def test_max_pixels(qwen):
    with anychip.LLM(qwen[1], mm_processor_kwargs={"max_pixels": 700}) as llm:
        (answer,) = llm.chat(messages := talk({"type": "image", "image": photo(60, 33)}), **GREEDY)
    family = Family("qwen3-vl", size={"shortest_edge": 256, "longest_edge": 700})
    assert answer.token_ids == family.greedy(family.chat_inputs(messages), 8)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([{"type": "text", "text": "<image>"}], "has 1 of the image placeholder <image>, and comes with 0 images"),
        ([{"type": "text", "text": "<image>"}, by_url(data_url(photo(9, 9)))], "has 2 of the image placeholder"),
        ([by_url(data_url(photo(9, 9)))] * 3, "limit_mm_per_prompt allows 2"),
        ([by_url(data_url(photo(900, 2)))], "too narrow"),
        ([by_url("photo.png")], "must be a data: URL"),
        ([{"type": "image", "url": "https://example.invalid/photo.png"}], "never fetched"),
        ([{"type": "image", "image": "missing.png"}], "Cannot read missing.png as an image"),
        ([{"type": "image"}], "has no image"),
        ([by_url("data:image/png;base64,@")], "Cannot read the data"),
        ([by_url(data_url(photo(40, 40))[:226])], "Cannot read the data"),
        ([by_url(data_url(photo(9, 9), "TIFF"))], "none of PNG"),
    ],
)
def test_refusals(llm, parts, words):
    with pytest.raises(anychip.InputError, match=words):
        llm.chat(talk(*parts))


@pytest.mark.parametrize("side", [9000, 12000, 60000])
def test_nothing_is_decoded_beside_a_bomb(llm, side, monkeypatch):
    messages = talk(by_url(data_url(photo(9, 9))), by_url(bomb(side)))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    with pytest.raises(anychip.InputError, match="too many pixels"):
        llm.chat(messages)


def test_the_server_takes_only_data(llm, tmp_path):
    (image := photo(50, 70)).save(path := tmp_path / "photo.png")
    with TestClient(create_app(llm, Settings(["m"], [], 8, 1 << 20, 30))) as client:

        def ask(part):
            return client.post("/v1/chat/completions", json={"messages": talk(part), "n": 2, **GREEDY})

        (expected,), answer = llm.chat(talk(by_url(data_url(image))), **GREEDY), ask(by_url(data_url(image))).json()
        assert [each["message"]["content"] for each in answer["choices"]] == [expected.text] * 2
        for part in by_url(path.as_uri()), {"type": "image", "image": str(path)}, {"type": "image", "path": str(path)}:
            assert (refused := ask(part)).status_code == 400 and "must be a data: URL" in refused.text
        assert ask(by_url(bomb(9000))).status_code == 400


def test_a_processor_that_does_more_is_refused(tmp_path, caplog):
    family = Family("llava")
    sizes = {name: getattr(family.processor.image_processor, name) for name in ("size", "crop_size")}
    family.processor.image_processor = hf.LlavaImageProcessorPil(**sizes, do_pad=True)
    folder = family.save(tmp_path)
    with pytest.raises(anychip.CompileError, match="would take no images: its LlavaProcessor gives other pixels"):
        anychip.compile(folder, targets=CPU, strict=True)
    assert len(vision.with_tower(models.resolve(str(folder)), strict=False)) == 1 and "take no images" in caplog.text


@pytest.mark.falls_back
@pytest.mark.slow
def test_wrong_positions_leave_a_file_for_text(qwen, monkeypatch, tmp_path, capsys):
    family, offsets = qwen[0], image_prompts._rope_offsets
    monkeypatch.setattr(image_prompts, "_rope_offsets", lambda *given: offsets(*given)[:, [0, 2, 1]])
    anychip.compile(family.save(tmp_path), targets=CPU).save(path := tmp_path / "model.anychip")
    with anychip.LLM(path) as llm:
        assert llm.generate([5, 6, 7], **GREEDY)[0].token_ids == language_models.greedy(family.model, [5, 6, 7], 8)
        with pytest.raises(anychip.InputError, match=r"takes no images: on .*, the logits after an image have"):
            llm.chat(talk({"type": "image", "image": Image.new("RGB", (9, 9))}))
    assert main(["inspect", str(path)]) == 0 and "no images: on " in capsys.readouterr().out


@pytest.mark.slow
def test_forward_with_an_example_of_pixels():
    family = Family("gemma3")
    example, other = (family.inputs(family.prompt(text, photo(40, len(text)))) for text in ("a @ b", "See @ this sky"))
    compiled = anychip.load(anychip.compile(family.model, kwargs=dict(example), targets=CPU))
    assert_same(compiled(**other)["logits"], family.model(**other).logits.detach())
