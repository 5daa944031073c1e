import argparse
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import anychip
from anychip.cli.formatting import megabytes, signature_lines
from anychip.core.records import replace
from anychip.support.overwrites import check_outputs
from anychip.support.progress import printable

HELP = "Compile a model into one file, and check it against PyTorch."
EXAMPLES = (
    "compile sentence-transformers/all-MiniLM-L6-v2 -t cpu,cuda,vulkan -o minilm.anychip",
    "compile model.onnx --shape input:1..32x3x224x224 --dtype f16 -o model.anychip",
    "compile model.py:make --quantize int8 -o model.anychip",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a Hugging Face id or folder, file.py:function, .pt2, .onnx or .anychip"
    )
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the .anychip file to write")
    parser.add_argument(
        "-t", "--targets", action="append", metavar="T", help="targets, such as cpu,cuda:sm_90,vulkan (default: cpu)"
    )
    parser.add_argument("--task", metavar="T", help="a Hugging Face model's task, such as fill-mask (default: its own)")
    parser.add_argument(
        "--method", action="append", metavar="NAME", help="a method or submodule to compile (default: forward)"
    )
    parser.add_argument("--revision", metavar="R", help="a branch, tag or commit of a Hugging Face model")
    parser.add_argument("--dtype", metavar="D", help="f32, tf32, f16 or bf16 (default: the model's own)")
    parser.add_argument("--quantize", metavar="Q", help="int8, w8a8, int4, fp8, mxfp4, or a recipe in a .json file")
    parser.add_argument("--calibration", metavar="FILE", help="a text file, a folder of images or an .npz file")
    parser.add_argument(
        "--max-error", metavar="E", type=float, help="widen layers until the relative error is at most E"
    )
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        type=_shape,
        metavar="NAME:SHAPE",
        help="an input's sizes, each a number or a range: pixel_values:1..32x3x224x224",
    )
    parser.add_argument("--no-weights", action="store_true", help="leave the weights out of the file")
    parser.add_argument("--no-generate", action="store_true", help="leave out the code that generates, or packs texts")
    parser.add_argument("--max-lora-rank", type=int, metavar="R", help="make room for LoRA adapters of up to this rank")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the Python code in the model's repository"
    )
    parser.add_argument("--strict", action="store_true", help="fail instead of falling back to slower code")
    parser.add_argument("--keep-example", action="store_true", help="store the example inputs' values in the file")
    parser.add_argument("--tuning", metavar="FILE", help="a tuning file from `anychip tune`")
    parser.add_argument(
        "--extension", action="append", default=[], metavar="FILE", help="a .py file with your passes or operators"
    )
    parser.add_argument("--no-cache", action="store_true", help="neither read nor write the compile cache")
    parser.add_argument("--dump", metavar="DIR", help="write the IR after each pass, and each kernel's PTX or assembly")


def _shape(text: str) -> tuple[str, list[Any]]:
    match = re.fullmatch(r"([\w.]+)[:=]((?:\d+(?:\.\.\d*)?[x,]?)*)", text.strip())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as pixel_values:1..32x3x224x224")
    sizes = re.findall(r"(\d+)(\.\.)?(\d*)", match[2])
    return match[1], [
        (int(minimum), int(maximum) if maximum else None) if dots else int(minimum) for minimum, dots, maximum in sizes
    ]


def run(options: argparse.Namespace) -> int:
    read = [options.quantize, options.calibration, options.tuning, *options.extension]
    rebuilds = Path(options.model).suffix == ".anychip"  # and so may replace its file
    check_outputs(read if rebuilds else [options.model, *read], (output := Path(options.output), ".anychip"))
    recipe = options.quantize and anychip.Quantization.of(options.quantize)
    if options.max_error is not None and not recipe:
        raise anychip.CompileError("--max-error is for quantizing. Also give a scheme, such as --quantize int4.")
    if options.no_weights and options.calibration:
        raise anychip.CompileError("Calibrated weights cannot be made again from a checkpoint. Leave out --no-weights.")
    artifact = anychip.compile(
        options.model,
        targets=options.targets,
        dtype=options.dtype,
        quantize=recipe if options.max_error is None else replace(recipe, max_error=options.max_error),
        calibration=options.calibration,
        shapes=dict(options.shape) or None,
        trust_remote_code=options.trust_remote_code,
        dump=options.dump,
        tuning=options.tuning,
        generate=not options.no_generate,
        cache=not options.no_cache,
        extensions=options.extension,
        strict=options.strict,
        keep_example=options.keep_example,
        task=options.task,
        methods=options.method,
        revision=options.revision,
        max_lora_rank=options.max_lora_rank,
    )
    artifact.save(output, weights=not options.no_weights)
    print(f"{output}: {megabytes(output.stat().st_size)}")
    for line in _lines(artifact):
        print(f"  {printable(line)}")
    return 0


def _lines(artifact: "anychip.Artifact") -> Iterator[str]:
    from anychip.artifact.selection import selected

    if (known := artifact.manifest.metadata.provenance) and known.family:
        commit = f", at the commit {known.commit}" if known.commit else ""
        yield f"task: {known.task or 'none'} ({known.architecture}{commit})"
    if cost := artifact.manifest.quantization:
        yield str(cost)
    for entry in selected(artifact):
        yield entry.name
        yield from (f"  {line}" for line in signature_lines(entry.signature) if entry.kind == "method")
        yield from (f"  {module.target}: {module.status}" for module in entry.modules)
