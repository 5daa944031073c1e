"""Calls of the files in tests/format1, and what release 0.1.0 answered. Needs only the base install."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

import anychip

FOLDER = Path(__file__).parents[1] / "format1"
CPU = "cpu:x86-64-v3"  # which every file has
DEVICES = {
    "plain": ("cpu", "vulkan", "cuda"),
    "bare": ("cpu", "vulkan"),
    "traced": ("cpu", "vulkan"),
    "state": ("cpu", "vulkan", "cuda"),
    "quantized": ("cpu", "vulkan", "cuda"),
    "extended": ("cpu", "cuda"),
    "text": ("cpu",),
    "image": ("cpu",),
    "chat": ("cpu", "vulkan", "cuda"),
}
IDS = np.array([[3, 0, 11], [7, 7, 1]])


def path(name):
    return FOLDER / f"{name}.anychip"


def names_on(device):
    return [name for name, devices in DEVICES.items() if device in devices]


def recorded():
    return json.loads((FOLDER / "recorded.json").read_text(encoding="utf-8"))


def waves(*shape):
    return np.sin(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)


def _plain(model):
    return [model(IDS), model(np.arange(40)[None] % 12)["pooled"]]


def _state(model):
    before = [model(waves(rows, 4)) for rows in (2, 1, 2)]
    model.reset()
    return [*before, model(waves(1, 4))]


def _text(model):
    pipeline = anychip.Pipeline(model)
    return [pipeline("The skys is blue"), pipeline("the sky", "Café")]


def _image(model):
    return anychip.Pipeline(model)(
        image=Image.fromarray((np.arange(20 * 30 * 3) % 251).astype("u1").reshape(20, 30, 3))
    )


def _chat(llm):
    """The file's generation config sets `max_new_tokens` and `repetition_penalty`."""
    completions = [
        *llm.generate(["the sky is", "once upon a time, " * 2]),
        *llm.chat([{"role": "user", "content": "Why?"}]),
        *llm.generate([5, 6, 7], temperature=0.8, top_k=20, seed=1),
    ]
    return [[each.text, each.token_ids, each.finish_reason, each.prompt_tokens] for each in completions]


_CALLS = {
    **dict.fromkeys(("plain", "bare", "traced"), _plain),
    "state": _state,
    "quantized": lambda model: [model(waves(rows, 64)) for rows in (1, 3)],
    "extended": lambda model: model(waves(2, 64)),
    "text": _text,
    "image": _image,
    "chat": lambda model: model(input_ids=IDS)["logits"][:, -1, :16],
}


def answers(name, device, source=None):
    """What the file, or `source` in its place, answers on `device`, as JSON values."""
    source, weights = source or path(name), FOLDER / "bare.safetensors" if name == "bare" else None
    with anychip.load(source, device, weights) as model:
        assert model.status.startswith("checked"), model.status
        found = {"calls": _CALLS[name](model)}
    if name == "chat":
        with anychip.LLM(source, device) as llm:
            found["completions"] = _chat(llm)
    return json.loads(json.dumps(found, default=lambda array: array.tolist()))


def assert_holds(found, wanted, tolerance=0.0, where="the top"):
    """`found` has all that `wanted` has. Its dicts may have more keys, and its floats may be `tolerance` away."""
    if isinstance(wanted, dict):
        assert isinstance(found, dict) and wanted.keys() <= found.keys(), f"{where} lacks some of {[*wanted]}"
        for key, value in wanted.items():
            assert_holds(found[key], value, tolerance, f"{where}[{key!r}]")
    elif isinstance(wanted, list):
        assert isinstance(found, list) and len(found) == len(wanted), f"{where} is {found}, and was {wanted}"
        for index, value in enumerate(wanted):
            assert_holds(found[index], value, tolerance, f"{where}[{index}]")
    else:
        same = abs(found - wanted) <= tolerance if isinstance(wanted, float) else found == wanted
        assert same, f"{where} is {found!r}, and was {wanted!r}"


def assert_answers(name, device, source=None):
    """The answers are of the order of 1, and the quantized file computes in f16."""
    tolerance = 2e-3 if name == "quantized" else 2e-5
    assert_holds(answers(name, device, source), recorded()["answers"][name], tolerance, f"{name} on {device}")


def key_paths(value, prefix=""):
    """Every key of a JSON value, after those that lead to it."""
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, prefix)}
    items = value.items() if isinstance(value, dict) else ()
    return {found for key, item in items for found in (prefix + key, *key_paths(item, f"{prefix}{key}."))}
