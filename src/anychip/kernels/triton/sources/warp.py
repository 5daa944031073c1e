# mypy: ignore-errors
"""NVIDIA's instructions on one word for each thread. A word of a product's operand holds two 16-bit floats."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def load_once(pointer, BYTES: gl.constexpr):
    """A tuple of words. The assembler would move a read-only load past the wait for the previous kernel."""
    LOAD: gl.constexpr = "ld.global.L1::no_allocate"
    address = pointer.to(gl.int64)
    if BYTES == 16:
        text: gl.constexpr = LOAD + ".v4.b32 {$0, $1, $2, $3}, [$4];"
        words = gl.inline_asm_elementwise(text, "=r,=r,=r,=r,l", [address], (gl.int32,) * 4, False, 1)
    elif BYTES == 8:
        text: gl.constexpr = LOAD + ".v2.b32 {$0, $1}, [$2];"
        words = gl.inline_asm_elementwise(text, "=r,=r,l", [address], (gl.int32,) * 2, False, 1)
    else:
        text: gl.constexpr = LOAD + (".b32" if BYTES == 4 else ".u16") + " $0, [$1];"
        words = (gl.inline_asm_elementwise(text, "=r,l", [address], gl.int32, False, 1),)
    return words


@gluon.jit
def from_lane(word, lane):
    """The word of that lane, among this thread's four."""
    text: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 0x1C1F, -1;"
    return gl.inline_asm_elementwise(text, "=r,r,r", [word, lane], gl.int32, False, 1)


@gluon.jit
def permute(low, high, selector):
    """Four of the eight bytes, one for each nibble of the selector."""
    return gl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], gl.int32, True, 1)


@gluon.jit
def multiply(upper, lower, given, sums, DTYPE: gl.constexpr):
    """`mma.sync` of 16 x 16 by 16 x 8. The left side's two halves and the right side have two words each."""
    TYPES: gl.constexpr = ".f16.f16" if gl.float16 == DTYPE else ".bf16.bf16"
    return gl.inline_asm_elementwise(
        "mma.sync.aligned.m16n8k16.row.col.f32" + TYPES + ".f32 {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9},"
        " {$10, $11, $12, $13};",
        "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
        [upper[0], lower[0], upper[1], lower[1], given[0], given[1], sums[0], sums[1], sums[2], sums[3]],
        (gl.float32, gl.float32, gl.float32, gl.float32), False, 1,
    )  # fmt: skip


@gluon.jit
def int4_pair(word, zero, scale):
    """`(code - zero) * scale` for the codes 0 and 4, which become the last bits of floats that count in ones."""
    HALF: gl.constexpr = scale.dtype == gl.float16
    TYPE: gl.constexpr = "f16x2" if HALF else "bf16x2"
    return gl.inline_asm_elementwise(
        "{ .reg .b32 r, both; lop3.b32 r, $1, 0xF000F, " + ("0x64086408" if HALF else "0x43084308") + ", 0x6A;"
        " mov.b32 both, {$2, $2}; sub." + TYPE + " r, r, both; mov.b32 both, {$3, $3}; mul." + TYPE + " $0, r, both; }",
        "=r,r,h,h", [word, zero.to(gl.int16) + (0x6408 if HALF else 0x4308), scale], gl.int32, True, 1,
    )  # fmt: skip


@gluon.jit
def int8_pair(word, DTYPE: gl.constexpr):
    """The codes 0 and 2. A bf16 has room for seven bits, so the sign chooses what is subtracted from those."""
    if gl.float16 == DTYPE:
        text: gl.constexpr = "sub.f16x2 $0, $1, $2;"
        sides = [word & 0xFF00FF ^ 0x64806480, word * 0 + 0x64806480]
    else:
        text: gl.constexpr = "sub.bf16x2 $0, $1, $2;"
        sides = [word & 0x7F007F | 0x43004300, word & 0x800080 | 0x43004300]
    return gl.inline_asm_elementwise(text, "=r,r,r", sides, gl.int32, True, 1)


@gluon.jit
def fp8_pair(word):
    """The codes 0 and 1, in f16."""
    return gl.inline_asm_elementwise("cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", [word.to(gl.int16)], gl.int32, True, 1)
