import argparse
import json
from collections.abc import Iterator
from typing import Any

import anychip
from anychip.cli import options as shared
from anychip.support.overwrites import check_outputs

HELP = "Call a compiled model once."
EXAMPLES = (
    'run sentiment.anychip --text "What a fine film."',
    "run resnet.anychip --image cat.jpg",
    "run model.anychip --inputs in.npz --outputs out.npz",
)


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    shared.add_entry(parser, "forward")
    parser.add_argument("--text", help="an input text, if the file has a tokenizer")
    parser.add_argument("--pair", metavar="TEXT", help="a second text, as for a reranker")
    parser.add_argument("--prompt", metavar="TEXT", help="a prompt to put before the text (default: the model's own)")
    parser.add_argument("--prompt-name", metavar="NAME", help="use the model's prompt of this name")
    parser.add_argument("--image", metavar="FILE", help="an input image, if the file has an image processor")
    parser.add_argument("--top", type=int, default=5, metavar="N", help="labels to show (default: 5)")
    parser.add_argument("--outputs", metavar="out.npz", help="save the results")
    parser.add_argument("--seed", type=int, metavar="N", help="for a model that draws random numbers")
    shared.add_json(parser)


def run(options: argparse.Namespace) -> int:
    from anychip.artifact import selection
    from anychip.support import npz

    given = {name: getattr(options, name) for name in ("text", "pair", "image", "prompt", "prompt_name")}
    natural = any(each is not None for each in given.values())
    if natural and options.inputs:
        raise anychip.InputError("--inputs takes the place of --text and --image. Give one kind.")
    check_outputs([options.file, options.weights, options.inputs, options.image], (options.outputs or None, ".npz"))
    artifact = anychip.Artifact.open(options.file)
    method = selection.method(artifact, options.entry)
    if natural and method is not artifact.forward():
        raise anychip.InputError(f"--text and --image are for forward. Give {method.name} its --inputs.")
    if natural:
        answer = anychip.Pipeline(shared.load_model(artifact, options, options.seed), options.top)(**given)
    else:
        inputs = npz.read(options.inputs) if options.inputs else shared.reference_inputs(artifact, method)
        answer = {"outputs": shared.load_model(artifact, options, options.seed).methods[method.name].run(inputs)}
    outputs = answer.pop("outputs")
    if options.outputs:
        npz.write(options.outputs, outputs | {name: answer[name] for name in answer.keys() & {"embedding"}})
    answer = answer or {"outputs": outputs}
    print(json.dumps(answer, default=_plain) if options.json else "\n".join(_lines(answer)))
    return 0


def _plain(array: Any) -> Any:
    return [array.real, array.imag] if isinstance(array, complex) else array.tolist()


def _lines(answer: dict[str, Any]) -> Iterator[str]:
    from anychip.core.dtypes import short_name

    yield from (f"{each['score']:.4f}  {each['label']}" for each in answer.get("labels", ()))
    for token in answer.get("tokens", ()):
        yield f"{token['token']}: " + ", ".join(f"{each['label']} {each['score']:.4f}" for each in token["labels"])
    if "embedding" in answer:
        yield " ".join(f"{value:.6g}" for value in answer["embedding"].tolist())
    for name, array in answer.get("outputs", {}).items():
        first = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in array.ravel()[:6].tolist()]
        yield f"{name}: {short_name(array.dtype)}{list(array.shape)} {' '.join(first)}{' ...' * (array.size > 6)}"
