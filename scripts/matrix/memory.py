"""Watch a CUDA card's memory: over 10,000 calls of varying shape, and as attention grows to 65,536 tokens.

python scripts/matrix/memory.py DIR    # which has bert-base and attention-dynamic, of the suite "large"
"""

import gc
import os
import random
import sys
import time
from pathlib import Path

import suites
import torch

import anychip


def held() -> int:
    """Bytes that this process holds on the card, beside torch's spare blocks."""
    import pynvml

    gc.collect()
    torch.cuda.empty_cache()
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    users = [*pynvml.nvmlDeviceGetComputeRunningProcesses(card), *pynvml.nvmlDeviceGetGraphicsRunningProcesses(card)]
    return max(user.usedGpuMemory for user in users if user.pid == os.getpid())


def used() -> float:
    return held() / 1e6


def load(folder: Path, name: str) -> anychip.Model:
    with torch.device("cuda"):
        weights = suites.make(suites.entries("large")[name]).module.state_dict()
    return anychip.load(folder / suites.file_name("large", name, "f16"), "cuda", weights, check=False)


def varying(model: anychip.Model) -> None:
    random.seed(0)
    ids, start = torch.randint(30000, (8, 128), device="cuda"), time.perf_counter()
    first = model(input_ids=ids)["last_hidden_state"]
    for call in range(1, 10_001):
        part = ids[: random.randint(1, 8), : random.randint(1, 128)]
        model(input_ids=part.cpu().numpy() if call % 2 else part)
        if call % 2000 == 0:
            print(f"after {call} calls: {used():.0f} MB, {time.perf_counter() - start:.1f} s", flush=True)
    assert first.equal(model(input_ids=ids)["last_hidden_state"])


def growing(model: anychip.Model) -> None:
    before = used()
    for tokens in (4096, 16384, 65536):
        q, k, v = torch.randn(3, 1, 16, tokens, 128, dtype=torch.half, device="cuda")
        result = model(q, k, v)
        grown = used() - before
        expected = torch.nn.functional.scaled_dot_product_attention(q[:, :, -64:].float(), k.float(), v.float())
        error = (result[:, :, -64:] - expected).norm() / expected.norm()
        print(f"{tokens} tokens: {grown:.0f} MB, where the tensors have {4 * q.nbytes / 1e6:.0f}; error {error:.1e}")


if __name__ == "__main__":
    growing(load(Path(sys.argv[1]), "attention-dynamic"))
    varying(load(Path(sys.argv[1]), "bert-base"))
