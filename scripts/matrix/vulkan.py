"""Time BERT-base on Vulkan beside IREE's own code for the same program, and time a call that does next to nothing.

python scripts/matrix/vulkan.py build DIR    # with the compiler
python scripts/matrix/vulkan.py run DIR      # on the GPU machine
"""

import sys
from functools import partial
from pathlib import Path
from unittest import mock

import timing
import torch
import transformers as hf

import anychip
from anychip.core.records import replace
from anychip.core.tolerances import difference
from anychip.targets import TARGETS, backend

SHAPE = (32, 128)
OURS = TARGETS["vulkan"]
THEIRS = replace(OURS, kernels=(), loops=replace(OURS.loops, counted=False))
STOCK = {
    "IREE, for any device": replace(THEIRS, flags=tuple(flag.replace("v1.3", "v1.6") for flag in OURS.flags)),
    "IREE, for Ampere": replace(THEIRS, flags=("--iree-hal-target-device=gpu=vulkan", "--iree-vulkan-target=ampere")),
}


def bert() -> hf.BertModel:
    torch.manual_seed(0)
    return hf.BertModel(hf.BertConfig()).eval()


def build(folder: Path) -> None:
    """IREE gets the exact shape, which suits it best."""
    folder.mkdir(parents=True, exist_ok=True)
    anychip.compile(torch.nn.Linear(8, 8), torch.ones(2, 8), targets="vulkan").save(folder / "nothing")
    with torch.device("meta"):
        model = bert()
    anychip.compile(model, targets="vulkan").save(folder / "anychip", weights=False)
    for name, target in STOCK.items():
        with (
            mock.patch.object(backend("vulkan"), "targets", [target]),
            mock.patch("anychip.lowering.iree.driver.rewrite_dispatches"),
        ):
            try:
                inputs = {"input_ids": torch.zeros(SHAPE, dtype=torch.long)}
                anychip.compile(model, (), inputs, {"input_ids": None}, "vulkan").save(folder / name, weights=False)
            except anychip.AnychipError as error:
                print(f"{name}: {error}")


@torch.no_grad()
def run(folder: Path) -> None:
    nothing = partial(anychip.load(folder / "nothing", "vulkan"), torch.ones(2, 8).numpy())
    print(f"A call that does next to nothing: {timing.medians({'': nothing})['']:.3f} ms", flush=True)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model, ids, contenders = bert(), torch.randint(30000, SHAPE), {}
    expected = model(ids).last_hidden_state.numpy(force=True)
    weights, ids = model.cpu().state_dict(), ids.cpu()
    for name in (name for name in ("anychip", *STOCK) if (folder / name).exists()):
        try:
            call = partial(anychip.load(folder / name, "vulkan", weights, check=False), input_ids=ids.numpy())
            print(f"{name}: {difference(call()['last_hidden_state'], expected)}", flush=True)
            contenders[name] = call
        except anychip.AnychipError as error:
            print(f"{name}: {error}")
    for name, ms in (times := timing.medians(contenders)).items():
        print(f"{name}: {ms:.1f} ms, {ms / times['anychip']:.2f}x ours")


if __name__ == "__main__":
    {"build": build, "run": run}[sys.argv[1]](Path(sys.argv[2]))
