"""Compile real checkpoints by name, and compare them with PyTorch at sizes other than the compile's own.

python scripts/check_checkpoints.py [ID ...] [-t cpu,vulkan,cuda:sm_90,rocm:gfx942]

Ids that start with "timm/", and facebook/detr-resnet-50, need timm. It brings torchvision, which pins its own torch, so
give it an environment of its own.
"""

import argparse
import json
import sys
import time

import numpy as np
import torch

import anychip
from anychip.artifact.reference import stored_calls
from anychip.core import sizes
from anychip.core.dtypes import to_numpy, to_torch
from anychip.core.tolerances import difference, tolerance_for
from anychip.models.huggingface import hub

CHECKPOINTS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "microsoft/resnet-50",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-uncased",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "distilbert/distilgpt2",
    "google-t5/t5-small",
    "facebook/bart-large-mnli",
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
    "openai/whisper-tiny",
    "facebook/wav2vec2-base-960h",
)


def compiled(name: str, targets: str, shapes: dict | None) -> tuple[anychip.Artifact, torch.nn.Module]:
    if not name.startswith("timm/"):
        return anychip.compile(name, targets=targets, shapes=shapes, generate=False), hub.load(
            name, remote_code=False
        ).float()
    import timm

    module = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    batch = ({0: torch.export.Dim.DYNAMIC},)
    return anychip.compile(module, (torch.randn(2, 3, 224, 224),), None, batch, targets), module


def other_inputs(artifact: anychip.Artifact) -> dict[str, torch.Tensor]:
    """The reference's inputs, in another order and with every dynamic size one larger."""
    specs, arrays = artifact.main.signature.inputs, stored_calls(artifact, artifact.main)[0].inputs
    values = sizes.solve([(spec.shape, array.shape) for spec, array in zip(specs, arrays, strict=True)])
    inputs = {}
    for spec, array in zip(specs, arrays, strict=True):
        for axis, size in enumerate(spec.shape):
            length = sizes.evaluate(size, {symbol: value + 1 for symbol, value in values.items()})
            array = array.take(np.arange(length) + (axis == 0), axis, mode="wrap")
        inputs[spec.name] = to_torch(array)
    return inputs


@torch.no_grad()
def check(name: str, targets: str, shapes: dict | None) -> bool:
    start = time.monotonic()
    artifact, module = compiled(name, targets, shapes)
    cells, right = [f"{time.monotonic() - start:.0f} s"], True
    inputs, program = other_inputs(artifact), artifact.main.program
    expected = module(**{key: value.float() if value.is_floating_point() else value for key, value in inputs.items()})
    first = program.signature.outputs[0].name
    expected = to_numpy(expected if isinstance(expected, torch.Tensor) else expected[first])
    for backend in dict.fromkeys(module.backend for module in artifact.main.modules if module.checked_on):
        actual = to_numpy(anychip.load(artifact, backend).run(inputs)[first])
        gap = difference(actual, expected)
        right &= gap.within(
            max(artifact.main.cases[0].outputs[0].tolerance, tolerance_for(actual.dtype, program.precision))
        )
        cells.append(f"{backend} {gap.relative:.0e}")
    cells += [f"{module.target} {module.status}" for module in artifact.main.modules if not module.checked_on]
    cells += [note for module in artifact.main.modules for note in module.notes]
    print(f"{name} ({program.precision}, {first}): {'right' if right else 'WRONG'}; {'; '.join(cells)}", flush=True)
    return right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=CHECKPOINTS)
    parser.add_argument("-t", "--targets", default="cpu,vulkan,cuda:sm_90,rocm:gfx942")
    parser.add_argument("--shapes", type=json.loads, help='fixed ones, for a slow device: {"input_ids": [1, 16]}')
    options = parser.parse_args()
    failures = 0
    for name in options.names:
        try:
            failures += not check(name, options.targets, options.shapes)
        except anychip.AnychipError as error:
            print(f"{name}: FAILED: {error}", flush=True)
            failures += 1
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
