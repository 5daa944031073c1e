"""Install the runtime, and then its extras, into empty environments, and compare their answers with transformers'.

One has the newest dependencies that pyproject.toml allows, and is installed from this folder. The other has the oldest,
and is installed from git, so it has only what is committed.
"""

import json
import subprocess
import sys
import tomllib
import urllib.request
import venv
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
import transformers as hf
from cases import language_models, media_models
from helpers.recordings import encoded
from packaging.requirements import Requirement
from PIL import Image

import anychip

ROOT = Path(__file__).resolve().parents[2]
TEXT, TOKENS = "Why is the sky blue? 空は青い", 12
TALK = [{"role": "user", "content": TEXT}]
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@dataclass(frozen=True)
class Answers:
    embedding: np.ndarray
    scores: dict[str, float]
    reply: str
    transcript: str


@torch.no_grad()
def compile_models() -> Answers:
    """Writes three small models' files and a photo, and returns what transformers answers."""
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "why", "is", "the", "sky", "bl", "##ue", "?", "空"]
    word_pieces = hf.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    encoder = hf.BertModel(hf.BertConfig(vocab_size=len(words), **SIZES)).eval()
    vit = hf.ViTForImageClassification(hf.ViTConfig(image_size=32, patch_size=8, initializer_range=0.2, **SIZES)).eval()
    processor = hf.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    lm, byte_pairs = language_models.build("llama", vocab_size=300, num_hidden_layers=1), language_models.tokenizer()
    for name, parts in {"encoder": (encoder, word_pieces), "vit": (vit, processor), "lm": (lm, byte_pairs)}.items():
        for part in parts:
            part.save_pretrained(name)
        anychip.compile(Path(name), strict=True).save(f"{name}.anychip")
    Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 81, 3), dtype=np.uint8)).save("photo.jpg")
    labels = hf.pipeline("image-classification", vit, image_processor=processor, device="cpu")("photo.jpg")
    prompt = byte_pairs.apply_chat_template(TALK, add_generation_prompt=True)["input_ids"]
    return Answers(
        encoder(**word_pieces(TEXT, return_tensors="pt")).last_hidden_state[0].mean(0).numpy(),
        {each["label"]: each["score"] for each in labels},
        byte_pairs.decode(language_models.greedy(lm, prompt, TOKENS), skip_special_tokens=True),
        compile_speech_model(),
    )


def compile_speech_model() -> str:
    """Writes a small model's file and a recording, and returns what transformers hears."""
    Path("ctc").mkdir()
    model, extractor, tokenizer = media_models.wav2vec2(Path("ctc"))
    anychip.compile(model, strict=True).save("ctc.anychip")
    Path("talk.wav").write_bytes(encoded(samples := media_models.sound(1), 16000, codec="pcm_f32le"))
    theirs = hf.pipeline("automatic-speech-recognition", model, tokenizer=tokenizer, feature_extractor=extractor)
    return theirs(samples)["text"]


def oldest_versions() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = []
    extras = project["optional-dependencies"]
    for requirement in map(Requirement, project["dependencies"] + extras["serve"] + extras["audio"]):
        bounds = [each.version for each in requirement.specifier if each.operator in (">=", "==")]
        assert bounds, f"pyproject.toml gives {requirement} no oldest version."
        pins.append(f"{requirement.name}=={bounds[0]}")
    return pins


class Environment:
    def __init__(self, name: str, constraints: list[str]):
        venv.create(name, symlinks=True)
        self._bin, self._constraints = Path(name, "bin").absolute(), Path(name, "constraints.txt")
        self._constraints.write_text("\n".join(constraints))

    def install(self, requirement: str) -> None:
        pip = [sys.executable, "-m", "pip", "--python", self._bin / "python"]
        subprocess.run([*pip, "install", "--quiet", "--no-compile", "-c", self._constraints, requirement], check=True)

    def run(self, program: str, *arguments: str) -> str:
        return subprocess.run([self._bin / program, *arguments], check=True, stdout=subprocess.PIPE).stdout.decode()

    @contextmanager
    def serving(self, file: str) -> Iterator[str]:
        """Gives the server's address."""
        command = [self._bin / "anychip", "serve", file, "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                while not (line := server.stderr.readline()).startswith("Serving on"):
                    assert line, "The server did not start."
                    sys.stderr.write(line)
                yield line.split()[-1]
            finally:
                server.terminate()
                sys.stderr.write(log := server.stderr.read())
        assert server.returncode == 0 and "Traceback" not in log


def post(url: str, **body: object) -> str:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, json.dumps(body).encode(), timeout=120) as response:
        return response.read().decode()


def assert_same_direction(found: list[float], expected: np.ndarray) -> None:
    np.testing.assert_allclose(found / np.linalg.norm(found), expected / np.linalg.norm(expected), atol=1e-4)


def check_runtime(environment: Environment, expected: Answers) -> None:
    heavy = "import importlib.util as u; print(any(map(u.find_spec, ['torch', 'iree.compiler', 'transformers'])))"
    assert environment.run("python", "-c", heavy).strip() == "False"
    environment.run("anychip", "compare", "encoder.anychip")
    for weights in ([], ["--weights", "encoder/model.safetensors"]):
        text = environment.run("anychip", "run", "encoder.anychip", "--text", TEXT, "--json", *weights)
        assert_same_direction(json.loads(text)["embedding"], expected.embedding)
    image = environment.run("anychip", "run", "vit.anychip", "--image", "photo.jpg", "--json")
    scores = {each["label"]: each["score"] for each in json.loads(image)["labels"]}
    np.testing.assert_allclose([scores[label] for label in expected.scores], [*expected.scores.values()], atol=1e-4)
    reply = environment.run("anychip", "generate", "lm.anychip", TEXT, "--max-tokens", str(TOKENS))
    assert reply == expected.reply + "\n", (reply, expected.reply)


def check_server(environment: Environment, expected: Answers) -> None:
    with environment.serving("encoder.anychip") as url:
        (found,) = json.loads(post(f"{url}/embeddings", input=TEXT))["data"]
        assert_same_direction(found["embedding"], expected.embedding)
    with environment.serving("lm.anychip") as url:
        whole, stream = (
            post(f"{url}/chat/completions", messages=TALK, max_tokens=TOKENS, stream=s) for s in (False, True)
        )
        events = [json.loads(line.removeprefix("data: ")) for line in stream.splitlines() if line.startswith("data: {")]
        assert json.loads(whole)["choices"][0]["message"]["content"] == expected.reply, whole
        assert "".join(event["choices"][0]["delta"]["content"] for event in events) == expected.reply, stream


def check_audio(environment: Environment, transcript: str) -> None:
    assert environment.run("anychip", "run", "ctc.anychip", "--audio", "talk.wav") == transcript + "\n"
    with environment.serving("ctc.anychip") as url, open("talk.wav", "rb") as file:
        client = openai.OpenAI(base_url=url, api_key="-", http_client=openai.DefaultHttpxClient(trust_env=False))
        assert client.audio.transcriptions.create(model="ctc", file=file).text == transcript


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("installs")):
        return folder, compile_models()


@pytest.mark.parametrize("versions", ["newest", "oldest"])
def test_every_command_gives_transformers_answer(versions, compiled, monkeypatch):
    folder, expected = compiled
    monkeypatch.chdir(folder)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    git = ROOT.as_uri().replace("file://", "git+file://localhost")  # pip 23 takes no URL of git's without a host
    source, constraints = (git, oldest_versions()) if versions == "oldest" else (ROOT.as_uri(), [])
    environment = Environment(versions, constraints)
    environment.install(f"anychip @ {source}")
    check_runtime(environment, expected)
    environment.install(f"anychip[serve] @ {source}")
    check_server(environment, expected)
    environment.install(f"anychip[audio] @ {source}")
    check_audio(environment, expected.transcript)
