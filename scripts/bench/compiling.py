"""What a compile costs as a model grows, on Linux: its time at 4 and at 40 layers, and its memory for 5 GB of weights.

python scripts/bench/compiling.py FOLDER

FOLDER needs room for 15 GB.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
import transformers as hf

import anychip
from anychip.core.tolerances import difference

MODELS = {
    "4 layers": hf.BertConfig(num_hidden_layers=4),
    "40 layers": hf.BertConfig(num_hidden_layers=40),
    "5 GB": hf.LlamaConfig(hidden_size=2048, intermediate_size=8192, num_hidden_layers=19, num_key_value_heads=8),
}


def resident(process: int) -> int:
    """Of a process and all that it has started. Pages that they share count for each."""
    with suppress(OSError, TypeError):
        own = int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1]) * 1024
        lists = Path(f"/proc/{process}/task").glob("*/children")
        return own + sum(resident(int(child)) for each in lists for child in each.read_text().split())
    return 0


def compiled(folder: Path, cache: Path) -> tuple[float, int]:
    """The command's seconds, and its most bytes."""
    command = [sys.executable, "-m", "anychip", "compile", folder, "-o", folder.with_suffix(".anychip")]
    start, most = time.perf_counter(), 0
    with subprocess.Popen(command, env=os.environ | {"XDG_CACHE_HOME": str(cache)}) as process:
        while process.poll() is None:
            most = max(most, resident(process.pid))
            time.sleep(0.02)
    assert process.returncode == 0
    return time.perf_counter() - start, most


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    options, ids = parser.parse_args(), torch.randint(1000, (2, 33))
    for name in options.models:
        kind = hf.AutoModelForCausalLM if isinstance(MODELS[name], hf.LlamaConfig) else hf.AutoModel
        model, folder = kind.from_config(MODELS[name]).eval(), options.folder / name
        model.save_pretrained(folder)
        expected, size = model(ids)[0].numpy(), sum(tensor.nbytes for tensor in model.parameters())
        del model
        cache = options.folder / f"cache-{time.time_ns()}"
        (seconds, most), (again, _) = compiled(folder, cache), compiled(folder, cache)
        actual, *_ = anychip.load(folder.with_suffix(".anychip"))(ids.numpy()).values()
        print(
            f"{name}: {seconds:.1f} s, and {again:.1f} s again; {most / 1e9:.2f} GB, {most / size:.2f} times its"
            f" {size / 1e9:.2f} GB of weights; error {difference(actual, expected).relative:.1e}",
            flush=True,
        )


if __name__ == "__main__":
    main()
