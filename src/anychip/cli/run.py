import argparse
import json
from pathlib import Path
from typing import Any

import anychip
from anychip.cli import answers
from anychip.cli import options as shared
from anychip.support.overwrites import check_outputs

HELP = "Call a compiled model on texts, images, audio or arrays."
EXAMPLES = (
    'run sentiment.anychip --text "What a fine film."',
    "run resnet.anychip --image cat.jpg",
    "run detr.anychip --image street.jpg --picture boxes.png",
    "run whisper.anychip --audio talk.mp3 --return-timestamps",
    "run model.anychip --inputs in.npz --outputs out.npz",
)

# `Pipeline`'s inputs. Each may be repeated.
_INPUTS = {
    "text": ("TEXT", "an input text, if the file has a tokenizer"),
    "pair": ("TEXT", "a second text: a document to rank, or a question's context"),
    "image": ("FILE", "an input image, if the file has an image processor"),
    "audio": ("FILE", "an input recording, if the file has a feature extractor"),
}
_FLAG = {"action": "store_const", "const": True}
# The options of its tasks, each with argparse's settings. One that is left at `None` is not passed on.
_OPTIONS: dict[str, dict[str, Any]] = {
    "prompt": {"metavar": "TEXT", "help": "a prompt to put before the text (default: the model's own)"},
    "prompt_name": {"metavar": "NAME", "help": "use the model's prompt of this name"},
    "truncate_dim": {"type": int, "metavar": "N", "help": "keep only the first dimensions of an embedding"},
    "normalize_embeddings": {**_FLAG, "help": "scale an embedding to length 1"},
    "candidate_labels": {"nargs": "+", "metavar": "LABEL", "help": "labels of your own, for zero-shot classification"},
    "hypothesis_template": {"metavar": "TEXT", "help": "a sentence with {} for each of those labels"},
    "multi_label": {**_FLAG, "help": "score each of those labels on its own"},
    "aggregation_strategy": {"choices": ["simple", "first", "average", "max"], "help": "how tokens become entities"},
    "top_k": {"type": int, "metavar": "N", "help": "answers to a question (default: 1)"},
    "handle_impossible_answer": {**_FLAG, "help": "allow a question to have no answer"},
    "task": {"metavar": "TASK", "help": "an encoder-decoder's task, such as summarization, or translate for Whisper"},
    "src_lang": {"metavar": "CODE", "help": "the language of the text, for a model that translates many"},
    "tgt_lang": {"metavar": "CODE", "help": "the language to translate it into"},
    "max_tokens": {"type": int, "metavar": "N", "help": "the limit on a generated text"},
    "num_beams": {"type": int, "metavar": "N", "help": "beams to search with (default: the model's own)"},
    "truncation": {**_FLAG, "help": "cut a text that is too long to translate or summarise"},
    "threshold": {"type": float, "metavar": "SCORE", "help": "for a box (default: 0.5) or an object's mask (0.9)"},
    "subtask": {"choices": ["semantic", "panoptic"], "help": "a mask for each class, or for each object"},
    "return_timestamps": {"nargs": "?", "const": True, "choices": ["word", "char"], "help": "time what is said"},
    "language": {"metavar": "CODE", "help": "the language that is spoken (default: Whisper detects it)"},
    "chunk_length_s": {"type": float, "metavar": "S", "help": "what a CTC model hears at a time (default: 30)"},
}


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    shared.add_entry(parser, "forward")
    for name, (metavar, words) in _INPUTS.items():
        parser.add_argument(f"--{name}", action="append", metavar=metavar, help=f"{words}; may be repeated")
    parser.add_argument("--texts", metavar="FILE", help="a UTF-8 file with a text on each line")
    for name, settings in _OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", **settings)
    parser.add_argument("--top", type=int, default=5, metavar="N", help="labels to show (default: 5)")
    parser.add_argument("--outputs", metavar="out.npz", help="save the results")
    parser.add_argument("--picture", metavar="out.png", help="save the image with its boxes or masks drawn on it")
    parser.add_argument("--seed", type=int, metavar="N", help="for a model that draws random numbers")
    shared.add_json(parser)


def run(options: argparse.Namespace) -> int:
    from anychip.artifact import selection
    from anychip.support import npz

    given = _given(options)
    if given and options.inputs:
        raise anychip.InputError("--inputs takes the place of --text, --image and --audio. Give one kind.")
    read = [
        options.file,
        options.weights,
        options.inputs,
        options.texts,
        *(options.image or ()),
        *(options.audio or ()),
    ]
    check_outputs(read, (options.outputs or None, ".npz"), (options.picture, ".png"))
    artifact = anychip.Artifact.open(options.file)
    method = selection.method(artifact, options.entry)
    if given and method is not artifact.forward():
        raise anychip.InputError(f"--text, --image and --audio are for forward. Give {method.name} its --inputs.")
    if given:
        found = _pipeline(artifact, frozenset(given), options)(**given)
    else:
        inputs = npz.read(options.inputs) if options.inputs else shared.reference_inputs(artifact, method)
        found = {"outputs": shared.load_model(artifact, options, options.seed).methods[method.name].run(inputs)}
    if options.outputs:
        npz.write(options.outputs, _arrays(found))
    if options.picture:
        _save_picture(found.pop("picture"), options.picture)
    for answer in (listed := found if isinstance(found, list) else [found]):
        if len(answer) > 1:
            answer.pop("outputs", None)
    if options.json:
        print(json.dumps(found, default=_plain))
    else:
        blocks = ["\n".join(answers.lines(answer)) for answer in listed]
        print(("\n\n" if any("\n" in block for block in blocks) else "\n").join(blocks))
    return 0


def _given(options: argparse.Namespace) -> dict[str, Any]:
    """The arguments of the `Pipeline`'s call."""
    inputs = {name: each[0] if len(each) == 1 else each for name in _INPUTS if (each := getattr(options, name))}
    if options.texts:
        inputs["text"] = _lines(options)
    if options.picture is not None:
        if len(options.image or ()) != 1 or not options.picture.lower().endswith(".png"):
            raise anychip.InputError("--picture is for one --image, and its name ends in .png.")
        inputs["picture"] = True
    return inputs | {name: value for name in _OPTIONS if (value := getattr(options, name)) is not None}


def _lines(options: argparse.Namespace) -> list[str]:
    from anychip.preprocessing import read_text

    if options.text:
        raise anychip.InputError("--texts takes the place of --text. Give one kind.")
    if not (text := read_text(options.texts).rstrip("\n")):
        raise anychip.InputError(f"{options.texts} is empty.")
    return text.split("\n")


def _pipeline(artifact: "anychip.Artifact", given: frozenset[str], options: argparse.Namespace) -> "anychip.Pipeline":
    from anychip.pipelines.registry import task_for

    if task_for(artifact, given).generates:
        llm = anychip.LLM(artifact, options.device, options.weights, options.threads, check=not options.no_check)
        return anychip.Pipeline(llm, options.top)
    return anychip.Pipeline(shared.load_model(artifact, options, options.seed), options.top)


def _arrays(found: Any) -> dict[str, Any]:
    """What --outputs saves: the outputs and the embedding of one input, or the embeddings of several."""
    import numpy as np

    if isinstance(found, dict):
        arrays = found.get("outputs", {}) | {name: found[name] for name in found.keys() & {"embedding"}}
    else:
        arrays = {name: np.stack([each[name] for each in found]) for name in ("embedding",) if name in found[0]}
    if not arrays:
        raise anychip.InputError("--outputs saves arrays, and these answers have none. Use --json.")
    return dict(arrays)


def _save_picture(picture: Any, path: str) -> None:
    from anychip.support.files import replacing

    with replacing(Path(path)) as file:
        picture.save(file, "PNG")


def _plain(array: Any) -> Any:
    if hasattr(array, "getbbox"):
        return answers.run_lengths(array)
    return [array.real, array.imag] if isinstance(array, complex) else array.tolist()
