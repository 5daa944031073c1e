"""Traced code has the kernels of the ordinary code."""

import torch
from torch import nn

import anychip
from anychip.comparison import traced_code
from anychip.core.records import replace


def test_tracing_keeps_the_kernels_of_a_gpu():
    layer = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
    artifact = anychip.compile(layer, (torch.randn(2, 8, 64),), targets=["cuda:sm_80"], dtype="f16")
    (ordinary,) = artifact.main.modules
    (rebuilt,) = (
        traced_code.builder(artifact)(artifact, artifact.main, ordinary.target).entries["forward-traced"].modules
    )
    for traced_site, site in zip(rebuilt.sites, ordinary.sites, strict=True):
        stores_more = site.op == "norm" or "an epilogue" in site.detail  # the sum with a residual, or a layer's result
        assert site == (replace(traced_site, symbol=site.symbol) if stores_more else traced_site)
    assert rebuilt.bindings == ordinary.bindings
    assert any(site.op == "attention" and site.kernel for site in rebuilt.sites)
