"""The backend for Qualcomm's Hexagon NPU. See docs/npu.md.

A program becomes a `Listing` of ops, which needs no compiler to read. With weights, that becomes an ONNX graph, and
Qualcomm's compiler makes a `Binary` of it. A file holds the listing, and the binary for its own weights.
"""

from collections.abc import Sequence
from importlib.metadata import version

from msgspec import msgpack

from anychip.extend import Backend, Build, BuildOptions, BuiltModule, Device, Program, Target
from anychip_hexagon.chips import CHIPS


class HexagonBackend(Backend):
    name = "npu"
    targets = tuple(map(Target, CHIPS))
    # The number after the slash changes with the stored schemas, and with any rule whose old code was wrong.
    toolchain = f"onnxruntime-qnn {version('onnxruntime-qnn')}/1"

    def build(self, program: Program, target: Target, options: BuildOptions) -> Build:
        from anychip_hexagon.binary import compile_binary
        from anychip_hexagon.lowering import lower

        listing, sites = lower(program, target.name, options.dump)

        def generate() -> BuiltModule:
            weights, baked = options.weights, b""
            if weights:
                baked = msgpack.encode(compile_binary(listing, target.name, weights, options.dump))
            return self.built(target, msgpack.encode(listing), listing.weights.values(), sites, baked)

        return Build(generate)

    def discover(self) -> Sequence[Device]:
        from anychip_hexagon.device import discover

        return discover(self.name)
