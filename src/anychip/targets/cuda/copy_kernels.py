"""The PTX of the kernels that make a launch plan's copies and fills, such as `copy16` and `fill1`."""

THREADS = 256
WIDTHS = {16: "v4.b32", 4: "b32", 1: "b8"}  # bytes that a thread moves, widest first


def _kernel(name: str, width: int) -> str:
    """One kernel's PTX. It takes a target, a source or four bytes, and a length. Each thread moves one piece."""
    piece = "{%r1, %r2, %r3, %r4}" if width == 16 else "%r1"
    read = f"add.u64 %source, %source, %at; ld.global.{WIDTHS[width]} {piece}, [%source];"
    repeat = "cvt.u32.u64 %r1, %source; mov.b32 %r2, %r1; mov.b32 %r3, %r1; mov.b32 %r4, %r1;"
    if width == 1:
        repeat += " cvt.u32.u64 %r2, %at; and.b32 %r2, %r2, 3; shl.b32 %r2, %r2, 3; shr.b32 %r1, %r1, %r2;"
    return f""".visible .entry {name}{width}(.param .u64 target, .param .u64 source, .param .u64 length) {{
      .reg .u64 %source, %target, %length, %at; .reg .b32 %r<5>; .reg .pred %past;
      ld.param.u64 %target, [target]; ld.param.u64 %source, [source]; ld.param.u64 %length, [length];
      mov.u32 %r1, %tid.x; mul.wide.u32 %at, %r1, {width};
      mov.u32 %r1, %ctaid.x; mad.wide.u32 %at, %r1, {width * THREADS}, %at;
      setp.ge.u64 %past, %at, %length; @%past ret;
      {read if name == "copy" else repeat}
      add.u64 %target, %target, %at; st.global.{WIDTHS[width]} [%target], {piece};
      ret;
    }}"""


IMAGE = "\n".join(
    [".version 7.0\n.target sm_70\n.address_size 64", *(_kernel(n, w) for n in ("copy", "fill") for w in WIDTHS)]
).encode()
