"""Which optional Vulkan features a module's shaders use."""

import re
import struct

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
}


def features(code: bytes) -> frozenset[str]:
    used = {capability for head in _HEAD.findall(code) for _, capability in struct.iter_unpack("<II", head)}
    return frozenset(_FEATURES[capability] for capability in used & _FEATURES.keys())
