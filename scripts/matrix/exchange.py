"""Check how tensors cross to and from a CUDA device: without copies, in order, and without touching the caller's.

python scripts/matrix/exchange.py build FILE    # with the compiler
python scripts/matrix/exchange.py run FILE      # on the GPU machine, with torch and CuPy
"""

import sys

import numpy as np
import torch

import anychip


class Probe(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.linear = torch.nn.Embedding(10, 64), torch.nn.Linear(64, 64)

    def forward(self, x, ids):
        y = self.linear(x + self.table(ids))
        return y, y, x, x.index_put((ids[:1] * 0,), y[:1]), y > 0, ids.to(torch.uint8) + 200


def inputs(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(rows, 64), torch.randint(10, (rows,))


@torch.no_grad()
def run(path: str) -> None:
    import cupy

    module, model = Probe(), anychip.load(path, "cuda")
    print(model)
    x, ids = inputs(37)
    expected = module(x, ids)

    def check(name: str, results: list[torch.Tensor]) -> None:
        torch.testing.assert_close([result.cpu() for result in results], list(expected), rtol=1e-4, atol=1e-4)
        print(f"{name}: right")

    check("numpy", [torch.from_numpy(result) for result in model(x.numpy(), ids.numpy())])
    on_gpu = x.cuda(), ids.cuda()
    results = model(*on_gpu)
    assert all(result.is_cuda for result in results) and on_gpu[0].cpu().equal(x)
    assert len({tensor.data_ptr() for tensor in (*results, *on_gpu)}) == len(results) + 2
    check("torch", results)
    misaligned = torch.cat([torch.zeros(1), x.flatten()]).cuda()[1:].view_as(x)
    check("torch, misaligned and int32", model(misaligned, on_gpu[1].int()))
    check("torch, strided and mixed with numpy", model(on_gpu[0].T.contiguous().T, ids.numpy()))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        check("torch, input still being written", model(on_gpu[0] + 0, on_gpu[1]))
    results = model(cupy.asarray(x.numpy()), cupy.asarray(ids.numpy()))
    assert all(isinstance(result, cupy.ndarray) for result in results)
    check("cupy", [torch.from_numpy(result.get()) for result in results])
    with np.testing.assert_raises(anychip.InputError):
        model(on_gpu[0], on_gpu[1] + 10**9)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        model(*on_gpu)
    uploads = [event.key for event in profile.key_averages() if "HtoD" in event.key]
    assert not uploads, uploads
    kept = model(*on_gpu)
    model.close()
    check("after close", kept)


if __name__ == "__main__":
    if sys.argv[1] == "build":
        rows = {0: torch.export.Dim("rows")}
        anychip.compile(Probe(), inputs(5), None, (rows, rows), "cpu,cuda,vulkan").save(sys.argv[2])
    else:
        run(sys.argv[2])
