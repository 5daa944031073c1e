"""Check the tests' quantized models on GPUs, against PyTorch's simulation of them and against the CPU.

python scripts/matrix/quantized.py build DIR    # with the compiler
python scripts/matrix/quantized.py run DIR      # on the GPU machine
"""

import sys
from pathlib import Path

import torch

import anychip
from anychip.core.tolerances import difference

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from cases import quantized as quantized_cases

CASES = [(scheme, "Layers", dtype) for scheme in ("int8", "w8a8", "fp8", "int4") for dtype in ("f32", "f16")]
CASES += [("w8a8", "Convolutions", "f32")]


def build(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for scheme, name, dtype in CASES:
        module = getattr(quantized_cases, name)()
        options = {"targets": "cpu:x86-64-v3,cuda:sm_90,vulkan", "dtype": dtype, "quantize": scheme}
        anychip.compile(module, module.inputs(9), None, module.shapes, **options).save(
            folder / f"{scheme}.{name}.{dtype}"
        )


def run(folder: Path) -> None:
    for scheme, name, dtype in CASES:
        cpu, *others = (
            anychip.load(folder / f"{scheme}.{name}.{dtype}", device) for device in ("cpu", "cuda", "vulkan")
        )
        calls = [
            getattr(quantized_cases, name).inputs(count) for count in ((1, 10, 141, 3000) if name == "Layers" else (3,))
        ]
        answers = [cpu(*call) for call in calls]
        for model in others:
            pairs = [(model(*call), answer) for call, answer in zip(calls, answers, strict=True)]
            worst = max(difference(x[key].numpy(), y[key].numpy()).relative for x, y in pairs for key in y)
            print(f"{scheme} {name} {dtype} on {model.device}: {model.status}; {worst:.1e} from the CPU", flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    {"build": build, "run": run}[sys.argv[1]](Path(sys.argv[2]))
