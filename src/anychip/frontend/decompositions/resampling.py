"""Interpolation and grid sampling as gathers."""

from anychip.frontend.decompositions.registry import aten, from_pytorch

from_pytorch(aten.upsample_bilinear2d, aten.upsample_bicubic2d, aten.upsample_trilinear3d, aten.grid_sampler_2d)
