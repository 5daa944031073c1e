"""Time an encoder with and without its tuning, at the sizes that it was tuned for and at others.

python scripts/matrix/tuned.py UNTUNED TUNED    # the first is bert-base or minilm, as build.py named it
"""

import argparse
from functools import partial
from pathlib import Path

import suites
import timing
import torch

import anychip

SIZES = [(1, 16), (1, 128), (2, 128), (4, 128), (8, 128), (16, 128), (32, 128), (8, 512), (128, 128)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs=2)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    suite, name, *_ = Path(options.files[0]).name.split(".")
    weights = suites.make(suites.entries(suite)[name]).module.state_dict()
    models = [anychip.load(file, options.device, weights, check=False) for file in options.files]
    for size in SIZES:
        ids = torch.randint(30000, size, device=options.device)
        untuned, tuned = (partial(model, input_ids=ids) for model in models)
        expected, found = (call()["last_hidden_state"].float() for call in (untuned, tuned))
        assert (found - expected).norm() < 5e-3 * expected.norm()
        ms = timing.medians({"untuned": untuned, "tuned": tuned})
        print(f"{size}: {ms['untuned']:.3f} ms untuned; tuned, {ms['tuned'] / ms['untuned']:.3f} of it", flush=True)


if __name__ == "__main__":
    main()
