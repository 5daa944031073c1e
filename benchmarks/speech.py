"""Whisper on the CPU, from samples to text, beside faster-whisper. Both are greedy, and are told the language."""

# ruff: noqa: RUF001

import argparse
import functools
import json
from functools import partial
from pathlib import Path

import huggingface_hub
import numpy as np
import transformers as hf

from benchmarks import calls, harness, onnx_files
from benchmarks.checkout import File
from benchmarks.run import OURS, Benchmark, Rows, Run

WHISPER, RATE = "openai/whisper-base", 16_000
SCHEMES = {"f32": (None, "float32"), "int8": ("w8a8", "int8")}  # ours, and theirs
SENTENCES = (
    "ðə lˈaɪthaʊs kˈiːpɚ ɹˈoʊz bᵻfˌoːɹ dˈɔːn, klˈaɪmd ðə nˈaɪnti stˈɛps ænd tɹˈɪmd ðə lˈæmp.",
    "ðæt mˈɔːɹnɪŋ ðə sˈiː lˈeɪ flˈæt ænd ɡɹˈeɪ, ænd ɐ smˈɔːl bˈoʊt wɪð nˈoʊ sˈeɪl wʌz dɹˈɪftɪŋ təwˈɔːɹdz ðə ɹˈɑːks.",
    "hiː pˌʊt ˌɔn hɪz kˈoʊt, tˈʊk ɐ lˈɔŋ ɹˈoʊp fɹʌmðə wˈɔːl, ænd wɛnt dˌaʊn tə ðə wˈɔːɾɚ.",
    "wɛn hiː kˈeɪm bˈæk, ðə sˈʌn wʌz hˈaɪ, ænd hɪz tˈiː hæd ɡɔn kˈoʊld ɔnðə tˈeɪbəl.",
)


@functools.cache
def speech() -> np.ndarray:
    """About twenty seconds, which a Piper voice speaks."""
    import onnxruntime

    voice = onnx_files.MODELS["piper"]
    settings = json.loads(Path(huggingface_hub.hf_hub_download(voice.source, f"{voice.name}.json")).read_text())
    session, parts = onnxruntime.InferenceSession(voice.path()), []
    for sentence in SENTENCES:
        ids = [n for sound in f"^{sentence}$" for n in (*settings["phoneme_id_map"][sound], 0)][:-1]
        scales = np.array([0, 1, 0], np.float32)
        parts += session.run(None, {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales})
    samples = np.concatenate([part.ravel() for part in parts])
    count = len(samples) * RATE // settings["audio"]["sample_rate"]
    return (np.fft.irfft(np.fft.rfft(samples)[: count // 2 + 1], count) * count / len(samples)).astype(np.float32)


def files(case: str, options: argparse.Namespace) -> dict[str, File]:
    recipe = partial(calls.compiled, options.model or WHISPER, targets=options.targets, quantize=SCHEMES[case][0])
    return {f"speech.{case}": File(recipe)}


def _peer(source: str, kind: str, folder: Path, threads: int) -> calls.Transcribe:
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import WhisperModel

    if not folder.exists():
        TransformersConverter(source, copy_files=["tokenizer.json", "preprocessor_config.json"]).convert(str(folder))
    model = WhisperModel(str(folder), "cpu", compute_type=kind, cpu_threads=threads, local_files_only=True)
    settings = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": True}
    return lambda samples: "".join(part.text for part in model.transcribe(samples, **settings)[0])


def measure(case: str, run: Run) -> Rows:
    options, source, samples, peers = run.options, run.options.model or WHISPER, speech(), {}
    processor, model = hf.WhisperProcessor.from_pretrained(source), hf.AutoModelForSpeechSeq2Seq.from_pretrained(source)
    features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    expected = processor.decode(model.generate(features, language="en")[0], skip_special_tokens=True).split()
    workers = run.start(f"speech.{case}", calls.transcriber, options.device, options.threads)
    if options.peers:
        peers["peer"] = _peer(source, SCHEMES[case][1], options.files / "peers" / Path(source).name, options.threads)
    for name, transcribe in ({who: worker.call for who, worker in workers.items()} | peers).items():
        words = transcribe(samples).split()
        if len({*words} ^ {*expected}) > (0 if (case, name) == ("f32", OURS) else len(expected) // 5):
            raise harness.WrongResultError(f"{name} hears {' '.join(words)!r}, and not {' '.join(expected)!r}.")
    contenders = {who: worker.timed(samples) for who, worker in workers.items()}
    ms = run.race(case, contenders | {name: harness.timed(call, samples) for name, call in peers.items()}, harness.CPU)
    return {case: {"ratio": ms["peer"] / ms[OURS]}} if peers else {}


BENCHMARK = Benchmark(
    SCHEMES,
    measure,
    "whisper-base",
    {"faster-whisper's time over ours": "{ratio:.2f}"},
    files,
    packages=("faster-whisper", "ctranslate2"),
)
