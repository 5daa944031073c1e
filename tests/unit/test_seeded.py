"""Files store answers for seeded values, so those may never change."""

from anychip.core.program import Source
from anychip.support import checksums
from anychip.weights import seeded


def test_the_values_are_those_that_files_were_made_with():
    names = {"a.weight": (70, 33), "a.bias": (70,), "norm.weight": (33,)}
    arrays = [seeded.Sources()(Source((name,), "f32", shape)) for name, shape in names.items()]
    arrays += [seeded.operand(name, "bf16", (2, 5, 9)) for name in ("0:", "1:rows", "2:images", "3:multipliers")]
    assert checksums.fingerprint(map(checksums.checksum, arrays)) == "a8b15d69ea2f62700c234e6e594a3c05"
