"""A compiled sentence encoder scores as PyTorch does on the STS Benchmark. Needs the `bench` extra, and `--stsb`."""

import csv
from pydoc_data.topics import topics

import pytest
import torch
import transformers as hf
from helpers.on_demand import backend_of, targets_for

import anychip
from anychip.targets import devices

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
EMULATED_PAIRS = 24  # lavapipe is slow


def spearman(encode, rows):
    """Of the cosine between mean-pooled sentences with the score. Batches are padded, and differ in length."""
    import scipy.stats

    tokenizer, sides = hf.AutoTokenizer.from_pretrained(MODEL), []
    for column in (0, 1):
        vectors = []
        for start in range(0, len(rows), 32):
            batch = tokenizer([row[column] for row in rows[start : start + 32]], padding=True, return_tensors="pt")
            vectors.append((encode(**batch)["last_hidden_state"] * batch["attention_mask"][..., None]).sum(1))
        sides.append(torch.cat(vectors))
    return scipy.stats.spearmanr(torch.cosine_similarity(*sides).numpy(), [float(row[2]) for row in rows]).statistic


@pytest.mark.parametrize(("scheme", "tolerance"), [(None, 0.001), ("w8a8", 0.005)])
@torch.no_grad()
def test_correlation(scheme, tolerance, device, pytestconfig):
    assert pytestconfig.option.stsb, "Give --stsb a CSV file of two sentences and a score."
    with open(pytestconfig.option.stsb, newline="", encoding="utf-8-sig") as file:
        rows = [row for row in csv.reader(file) if row]
    if any(each.emulated for each in devices.usable(backend_of(device))):
        rows = rows[:: len(rows) // EMULATED_PAIRS or 1][:EMULATED_PAIRS]
    calibration = [line for line in topics["types"].splitlines() if line] if scheme else None
    targets = targets_for(pytestconfig, [device])
    model = anychip.load(anychip.compile(MODEL, targets=targets, quantize=scheme, calibration=calibration), device)
    ours, theirs = (spearman(encode, rows) for encode in (model, hf.AutoModel.from_pretrained(MODEL)))
    print(f"{len(rows)} pairs: {ours:.6f} on {model.device}, {theirs:.6f} in PyTorch")
    assert abs(ours - theirs) <= tolerance
