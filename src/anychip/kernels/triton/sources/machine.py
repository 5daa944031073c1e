# mypy: ignore-errors
"""NVIDIA's instructions that Triton has no word for."""

import triton
import triton.language as tl


@triton.jit
def processors():
    return tl.inline_asm_elementwise("mov.u32 $0, %nsmid;", "=r", [], dtype=tl.int32, is_pure=True, pack=1)


@triton.jit
def workers(RESIDENT: tl.constexpr = 1):
    """The programs of a persistent kernel that get work. On a smaller card, the surplus would run afterwards, alone."""
    return tl.minimum(tl.num_programs(0), processors() * RESIDENT)


@triton.jit
def own_share(count):
    """How many of `count` pieces of work are this program's, if the workers take them in turn."""
    return tl.where(tl.program_id(0) < workers(), (count - tl.program_id(0) + workers() - 1) // workers(), 0)


@triton.jit
def wait_for_cluster():
    """Until all the programs of this cluster are here. What they stored can then be read."""
    tl.inline_asm_elementwise(
        "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned; mov.u32 $0, 0;",
        "=r,~{memory}", [], dtype=tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def thread():
    """Triton takes it for a scalar, so only an instruction of our own may use it."""
    return tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], dtype=tl.int32, is_pure=True, pack=1)


@triton.jit
def prefetch(pointer, count, wanted):
    """Start bringing `count` bytes into the L2 cache. That and the address are multiples of 16."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $3, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
        "=r,l,r,r", [pointer.to(tl.int64), tl.cast(count, tl.int32), wanted.to(tl.int32)],
        dtype=tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def wait_for_previous():
    """Until the previous kernel has ended. In a kernel that does not call this, it is the first instruction."""
    tl.inline_asm_elementwise(
        "griddepcontrol.wait;\nmov.u32 $0, 0;", "=r,~{memory}", [], dtype=tl.int32, is_pure=False, pack=1
    )


@triton.jit
def unpack_pair(byte, zero, scale, WORDS: tl.constexpr):
    """`(code - zero) * scale` for the two int4 codes in a byte, computed side by side.

    Conversions from integers are slow. So a code is put into the last bits of a float in which those count as ones.
    WORDS is quicker if a thread's bytes lie four to a register.
    """
    HALF: tl.constexpr = scale.dtype == tl.float16
    TYPE: tl.constexpr = "f16x2" if HALF else "bf16x2"
    BITS: tl.constexpr = "0x64086408" if HALF else "0x43084308"
    return tl.inline_asm_elementwise(
        "{ .reg .b32 r, both; lop3.b32 r, $2, 0xF000F, " + BITS + ", 0x6A; mov.b32 both, {$3, $3}; sub." + TYPE
        + " r, r, both; mov.b32 both, {$4, $4}; mul." + TYPE + " r, r, both; mov.b32 {$0, $1}, r; }",
        "=h,=h,r,h,h", [_spread(byte, WORDS), zero.to(tl.int16) + (0x6408 if HALF else 0x4308), scale],
        dtype=(scale.dtype, scale.dtype), is_pure=True, pack=1,
    )  # fmt: skip


@triton.jit
def unpack_fp4_pair(byte, scale, WORDS: tl.constexpr):
    """`code * scale` in bf16 for the two e2m1 codes in a byte. With a code's bits, a bf16 is 2 ** 126 times smaller."""
    return tl.inline_asm_elementwise(
        "{ .reg .b32 r, both; and.b32 r, $2, 0xF000F; mul.lo.u32 r, r, 0x1040; and.b32 r, r, 0x81C081C0;"
        " mov.b32 both, 0x7E807E80; mul.bf16x2 r, r, both; mov.b32 both, {$3, $3}; mul.bf16x2 r, r, both;"
        " mov.b32 {$0, $1}, r; }",
        "=h,=h,r,h", [_spread(byte, WORDS), scale], dtype=(scale.dtype, scale.dtype), is_pure=True, pack=1,
    )  # fmt: skip


@triton.jit
def unpack_fp8_pair(pair, CONVERTS: tl.constexpr):
    """The low and the high e4m3 code of each int16, in f16. With a code's bits, an f16 is 256 times smaller."""
    BY_HARDWARE: tl.constexpr = (
        "{ .reg .b32 r; .reg .b16 low, high; prmt.b32 r, $2, 0, 0x3120; mov.b32 {low, high}, r;"
        " cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high; }"
    )
    BY_BITS: tl.constexpr = (  # each code's sign is spread over the byte above it, and then all but one copy is cleared
        "{ .reg .b32 a, b, both; prmt.b32 a, $2, 0, 0xA280; prmt.b32 b, $2, 0, 0xB391; shl.b32 a, a, 7;"
        " shl.b32 b, b, 7; and.b32 a, a, 0xBF80BF80; and.b32 b, b, 0xBF80BF80; mov.b32 both, 0x5C005C00;"
        " mul.f16x2 $0, a, both; mul.f16x2 $1, b, both; }"
    )
    return tl.inline_asm_elementwise(
        BY_HARDWARE if CONVERTS else BY_BITS, "=r,=r,r", [pair], dtype=(tl.float16, tl.float16), is_pure=True, pack=2
    )


@triton.jit
def _spread(byte, WORDS: tl.constexpr):
    """A word for each byte, whose halves end with its two codes."""
    if WORDS:
        spread = tl.inline_asm_elementwise(
            "{ .reg .b32 w, high; mov.b32 w, $4; shr.u32 high, w, 4; prmt.b32 $0, w, high, 0x400;"
            " prmt.b32 $1, w, high, 0x501; prmt.b32 $2, w, high, 0x602; prmt.b32 $3, w, high, 0x703; }",
            "=r,=r,=r,=r,r", [byte], dtype=tl.int32, is_pure=True, pack=4,
        )  # fmt: skip
    else:
        spread = byte.to(tl.uint8, bitcast=True).to(tl.int32) * 0x1001
    return spread
