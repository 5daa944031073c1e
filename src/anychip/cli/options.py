"""Options that several commands share."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

import anychip

if TYPE_CHECKING:
    from anychip.dtypes import Array


def add_weights(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", metavar="PATH", help="a safetensors file or model folder, in place of the file's")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_model(parser: argparse.ArgumentParser) -> None:
    """For the commands that load a file and call it."""
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--device", default="auto", help="auto (default), cpu, cuda, cuda:1, rocm, vulkan or metal")
    parser.add_argument(
        "--inputs", metavar="in.npz", help="arrays named like forward's parameters (default: the reference)"
    )
    parser.add_argument("--threads", type=int, metavar="N", help="CPU threads (default: every core that may be used)")
    parser.add_argument("--no-check", action="store_true", help="do not replay the reference on an unchecked device")
    add_weights(parser)


def load_model(options: argparse.Namespace) -> "tuple[anychip.Model, dict[str, Array]]":
    """The model and its inputs, from the options of `add_model`."""
    from anychip.artifact.reference import stored_calls

    inputs = read_inputs(options.inputs) if options.inputs else None
    model = anychip.load(options.file, options.device, options.weights, options.threads, check=not options.no_check)
    if inputs is None:
        arrays = stored_calls(model.artifact)[0].inputs
        inputs = {spec.name: array for spec, array in zip(model.signature.inputs, arrays, strict=True)}
    return model, inputs


def read_inputs(path: str) -> "dict[str, Array]":
    from anychip.artifact import npz

    return npz.read(path)


def check_writable(output: Path) -> None:
    """Before minutes of work."""
    if output.is_dir() or not os.access(output.resolve().parent, os.W_OK):
        raise anychip.ArtifactError(f"Cannot write {output}. Name a file in a folder that exists and is writable.")


def megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB"
