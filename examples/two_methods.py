"""One file with two entries, which holds the weights once. Run it with `python examples/two_methods.py`."""

from pathlib import Path

import torch
from torch import Tensor, nn

import anychip


class Siamese(nn.Module):
    """Both methods read `tower`, and `compare` also reads what `remember` has kept."""

    def __init__(self) -> None:
        super().__init__()
        self.tower = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 64))
        self.register_buffer("query", torch.zeros(64))

    def remember(self, x: Tensor) -> None:
        self.query.copy_(self.tower(x))

    def compare(self, xs: Tensor) -> Tensor:
        return self.tower(xs) @ self.query


def make() -> dict:
    """For `anychip compile examples/two_methods.py:make -o siamese.anychip`."""
    torch.manual_seed(0)
    methods = {
        "remember": ((torch.randn(256),),),
        "compare": ((torch.randn(4, 256),), None, ({0: torch.export.Dim("batch")},)),
    }
    return {"model": Siamese(), "methods": methods}


if __name__ == "__main__":
    anychip.compile(**make()).save(path := Path("siamese.anychip"))
    model, xs = anychip.load(path), torch.randn(3, 256)
    model.remember(xs[1])
    print("scores:", model.compare(xs))
    print("state:", {name: value.shape for name, value in model.state_dict().items()})
    weights = sum(tensor.nbytes for tensor in Siamese().state_dict().values())
    print(f"weights: {weights:,} bytes in the module, {model.artifact.size('weight/'):,} in the file")
