"""What each scheme costs a language model, on the CPU: its size, and its perplexity beside f32's on several texts.

python scripts/check_quantized.py CALIBRATION TEXT [TEXT ...] [--model ID] [--schemes int8 w8a8 fp8 int4]
"""

import argparse
import logging
import time
from pathlib import Path

import anychip
from anychip.comparison import language


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--schemes", nargs="+", default=["int8", "w8a8", "fp8", "int4"])
    parser.add_argument("--targets", default="cpu")
    parser.add_argument("--windows", type=int, default=16, help="of each text, spread evenly over it")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "build/quantized")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    options.folder.mkdir(parents=True, exist_ok=True)
    original, answers = language.original(options.model), {}

    def expected(ids):
        if ids.tobytes() not in answers:
            answers[ids.tobytes()] = original(ids)
        return answers[ids.tobytes()]

    for scheme in options.schemes:
        path, start = options.folder / f"{scheme}.anychip", time.monotonic()
        settings = {"targets": options.targets, "dtype": "f32", "calibration": options.calibration}
        anychip.compile(options.model, quantize=scheme, generate=False, **settings).save(path)
        model = anychip.load(path, "cpu")
        share = path.stat().st_size / model.artifact.manifest.quantization.float_bytes
        print(f"{scheme}: built in {time.monotonic() - start:.0f} s; the file is {share:.3f} of the f32 weights")
        print(f"  {model.artifact.manifest.quantization}")
        for text in options.texts:
            windows = language.windows(model.artifact, text)
            chosen = windows[:: max(len(windows) // options.windows, 1)][: options.windows]
            print(f"  {text.name}: {language.fluency(chosen, model, expected)}", flush=True)


if __name__ == "__main__":
    main()
