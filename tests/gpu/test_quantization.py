"""Each scheme is near the float model, and gives the CPU's results."""

from functools import partial

import pytest
import torch
from cases.quantized import FLOORS, Convolutions, Layers, decibels

import anychip
from anychip.core.tolerances import OP_TOLERANCES, TOLERANCES, difference

KINDS = [*((scheme, Layers) for scheme in FLOORS), ("w8a8", Convolutions)]
CASES = [(scheme, kind, dtype) for scheme, kind in KINDS for dtype in ("f32", "f16")]


@pytest.mark.parametrize(("scheme", "kind", "dtype"), CASES)
@torch.no_grad()
def test_scheme(scheme, kind, dtype, device, built):
    module = kind()

    def compile(targets):
        options = {"targets": ["cpu:x86-64-v3", *targets], "dtype": dtype, "quantize": scheme}
        return anychip.compile(module, module.inputs(9), None, module.shapes, **options)

    path = built(f"{scheme}.{kind.__name__}.{dtype}", compile)
    model, cpu = (anychip.load(path, each, module.state_dict()) for each in (device, "cpu"))
    assert model.status.startswith("checked")
    tolerance = max(TOLERANCES[dtype], OP_TOLERANCES.get(scheme, 0))
    for count in (1, 10, 141, 3000) if kind is Layers else (3,):
        found, on_cpu, exact = (each(*inputs) for inputs in [module.inputs(count)] for each in (model, cpu, module))
        for name in exact:
            assert difference(found[name].numpy(), on_cpu[name].numpy()).relative <= tolerance, (count, name)
            assert decibels(found[name], exact[name]) > FLOORS[scheme], (count, name)


@pytest.mark.parametrize("scheme", ["int4", "mxfp4"])
@pytest.mark.backends("cuda")
@torch.no_grad()
def test_many_rows_give_what_few_do(scheme, device, built):
    """On Hopper, a large layer is then unpacked first."""
    module = torch.nn.Sequential(torch.nn.Linear(1056, 2056), torch.nn.GELU(), torch.nn.Linear(2056, 1024)).bfloat16()
    x, shapes = torch.randn(1000, 1056).bfloat16(), {"input": {0: torch.export.Dim("rows")}}
    compile = partial(anychip.compile, module, (x[:9],), None, shapes, quantize=scheme)
    path = built(f"{scheme}.large", lambda targets: compile(targets=targets))
    model = anychip.load(path, device, module.state_dict())
    many, few = model(x), torch.cat([model(part) for part in x.split(250)])
    assert difference(many.float().numpy(), few.float().numpy()).relative <= 2**-8
