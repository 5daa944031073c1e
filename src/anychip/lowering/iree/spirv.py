"""The features and the float semantics that a module's shaders ask of a Vulkan driver."""

import re
import struct

from anychip.core.target import Target, matrix_feature
from anychip.kernels.dsl.shader import BF16_MARK

PHASE = "executable-targets"  # the last at which shaders are MLIR

# A SPIR-V module starts with its magic number and four more words, and then lists its capabilities.
_HEAD = re.compile(rb"\x03\x02\x23\x07\x00.\x01\x00.{12}((?:\x11\x00\x02\x00.{4})+)", re.DOTALL)
_FEATURES = {
    9: "shaderFloat16",
    10: "shaderFloat64",
    11: "shaderInt64",
    22: "shaderInt16",
    39: "shaderInt8",
    4433: "storageBuffer16BitAccess",
    4448: "storageBuffer8BitAccess",
    4466: "shaderSignedZeroInfNanPreserveFloat32",
    4467: "shaderRoundingModeRTEFloat16 shaderSignedZeroInfNanPreserveFloat16",
    5345: "vulkanMemoryModel",
    6019: "shaderIntegerDotProduct",
    6022: "cooperativeMatrix",
}
_BF16_MATRICES = 5118
_NEEDS = re.compile(r"(spirv\.module Logical \w+ requires #spirv\.vce<v[\d.]+, \[[^\]]*)\], \[([^\]]*)\]")
_ENTRY = re.compile(r"spirv\.ExecutionMode (@\S+) \"LocalSize\"")
_HALF = re.compile(r"spirv\.FConvert .*f16")
_SUM = re.compile(r"(%\w+) = spirv\.F(Add|Sub) (%[\w.+-]+), %[\w.+-]+(?= : )")


def features(code: bytes, target: Target) -> frozenset[str]:
    used = {capability for head in _HEAD.findall(code) for _, capability in struct.iter_unpack("<II", head)}
    tiles = [target.shaders.tile] if target.shaders and _BF16_MATRICES in used else []
    named = [name for capability in used & _FEATURES.keys() for name in _FEATURES[capability].split()]
    return frozenset([*named, *(matrix_feature(tile, "bf16") for tile in tiles)])


def complete_declarations(source: str) -> str:
    """Declare what IREE 3.14 leaves out of Vulkan's shaders, which are SPIR-V 1.6."""
    return "spirv.module".join(map(_completed, source.split("spirv.module")))


def _completed(text: str) -> str:
    """One shader. Matrices need Vulkan's memory model, in which a barrier orders only accesses that say so."""
    model, capabilities, extensions = "GLSL450", ["GroupNonUniform"], []
    if _HALF.search(text):  # without these, a driver may truncate to f16, and assume that it is finite
        capabilities.append("RoundingModeRTE")
        modes = (rf'spirv.ExecutionMode \1 "{mode}", 16\n' for mode in ("RoundingModeRTE", "SignedZeroInfNanPreserve"))
        text = _ENTRY.sub("".join(modes) + r"\g<0>", text)
    if "!spirv.coopmatrix<" in text:
        model, capabilities = "Vulkan", [*capabilities, "VulkanMemoryModel"]
        text = re.sub(r'(spirv\.(?:Load|Store) "Workgroup" [^:\[]*?) :', r'\1 ["NonPrivatePointer"] :', text)
        text = re.sub(r"(CooperativeMatrix(?:Load|Store) [^:]*Major>) :", r"\1, <NonPrivatePointer> :", text)
        text = text.replace("Release|WorkgroupMemory>", "Release|WorkgroupMemory|MakeAvailable|MakeVisible>")
    if (entry := _ENTRY.search(text)) and BF16_MARK in entry[1]:
        capabilities, extensions = (
            [*capabilities, "BFloat16TypeKHR", "BFloat16CooperativeMatrixKHR"],
            ["SPV_KHR_bfloat16"],
        )
        text = re.sub(r"(!spirv\.coopmatrix<\d+x\d+x)f16", r"\1bf16", text)

    def declared(match: re.Match[str]) -> str:
        both = zip(match.groups(), (capabilities, extensions), strict=True)
        lists = (", ".join(dict.fromkeys([*re.findall(r"\w+", old), *new])) for old, new in both)
        return " Logical {} requires #spirv.vce<v1.6, [{}], [{}]".format(model, *lists)

    return re.sub(r"^ Logical GLSL450 requires #spirv\.vce<v[\d.]+, \[([^\]]*)\], \[([^\]]*)\]", declared, text)


def preserve_special_values(source: str) -> str:
    """Declare `SignedZeroInfNanPreserve`.

    Unless it is told otherwise, a driver may assume that there are no NaNs or infinities.
    """

    def extended(match: re.Match[str]) -> str:
        return (
            f"{match[1]}, SignedZeroInfNanPreserve], [{', '.join(filter(None, (match[2], 'SPV_KHR_float_controls')))}]"
        )

    return _ENTRY.sub(r'spirv.ExecutionMode \1 "SignedZeroInfNanPreserve", 32\n\g<0>', _NEEDS.sub(extended, source))


def preserve_differences(source: str) -> str:
    """Forbid reassociation.

    NVIDIA's driver treats floats as real numbers, and so finds that `(a + b) - a` is `b`, which undoes Kahan's sums.

    `NoContraction` forbids that. It goes on each difference, and on each sum that something is subtracted from.
    """

    def in_function(text: str) -> str:
        minuends = {match[3] for match in _SUM.finditer(text) if match[2] == "Sub"}
        return _SUM.sub(lambda m: m[0] + " {no_contraction}" * (m[2] == "Sub" or m[1] in minuends), text)

    return "spirv.func".join(map(in_function, source.split("spirv.func")))


def preserve_updates(source: str) -> str:
    """Make a scatter's accesses volatile.

    NVIDIA's driver 580 otherwise loses some updates of one place that follow each other closely.
    """

    def in_function(text: str) -> str:
        if not re.match(r' @"?[\w$]*_scatter_', text):
            return text
        return re.sub(r'(spirv\.(?:Load|Store) "StorageBuffer" [^:\[]*?) :', r'\1 ["Volatile"] :', text)

    return "spirv.func".join(map(in_function, source.split("spirv.func")))
