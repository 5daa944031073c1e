"""Spearman correlation on the STS Benchmark, for a compiled sentence encoder beside PyTorch. Needs the `bench` extra.

python scripts/check_stsb.py minilm.anychip stsb-en-test.csv [--device vulkan --rows 100]
"""

import argparse
import csv
import sys
from collections.abc import Callable

import numpy as np
import scipy.stats
import torch
import transformers

import anychip


def spearman(encode: Callable, tokenizer: Callable, rows: list[list[str]]) -> float:
    """Of the cosine between mean-pooled sentences with the score. Batches are padded, and differ in length."""
    sides = []
    for column in (0, 1):
        vectors = []
        for start in range(0, len(rows), 32):
            batch = tokenizer([row[column] for row in rows[start : start + 32]], padding=True, return_tensors="pt")
            vectors.append((encode(**batch)["last_hidden_state"] * batch["attention_mask"][..., None]).sum(1))
        sides.append(torch.cat(vectors))
    scores = np.array([float(row[2]) for row in rows])
    return float(scipy.stats.spearmanr(torch.cosine_similarity(*sides).numpy(), scores).statistic)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", help="compiled from a Hugging Face id")
    parser.add_argument("data", help="a CSV of two sentences and a score")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, help="use only this many, spread over the file")
    options = parser.parse_args()
    with open(options.data, newline="", encoding="utf-8-sig") as file:
        rows = [row for row in csv.reader(file) if row]
    rows = rows[:: len(rows) // (options.rows or len(rows)) or 1][: options.rows]
    model = anychip.load(options.file, options.device)
    name = model.artifact.manifest.name
    tokenizer, eager = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name)
    ours, theirs = (spearman(encode, tokenizer, rows) for encode in (model, eager))
    print(f"{len(rows)} pairs: {ours:.6f} on {model.device}, {theirs:.6f} in PyTorch")
    return int(abs(ours - theirs) > (0.005 if model.artifact.manifest.quantization else 0.001))


if __name__ == "__main__":
    sys.exit(main())
