"""Metal source as C++, and a module's shaders as a shared library."""

import functools
import itertools
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

_FLAGS = ("-std=c++20", "-O1", "-ffast-math", "-ffp-contract=fast", "-march=native", "-w")
_FLAGS += ("-fwrapv", "-fsigned-char", "-fno-strict-aliasing", "-fno-exceptions", "-U_FORTIFY_SOURCE")
# Without the start files, whose fast math would make the whole process flush subnormal floats.
_LINKING = ("-shared", "-fPIC", "-fvisibility=hidden", "-nostartfiles", "-Wl,--no-undefined")
# The flags that a pragma in the source stands for. GCC's own pragmas do not wholly undo its fast math.
_PRAGMAS = {
    "#pragma METAL fp math_mode(safe)": ("-fno-fast-math", "-fno-math-errno"),
    "#pragma METAL fp contract(off)": ("-ffp-contract=off",),
}

_SUBSTITUTIONS = (
    (r"^#(include|pragma) .*", ""),
    (r"\[\[clang::optnone\]\]", "[[gnu::noipa]]"),
    (r"^(template<typename T, size_t Num>)\nstruct (spvUnsafeArray)\n(?s:.*?)^\};", r"\1 using \2 = Array<T, Num>;"),
    (r"^    threadgroup (.+) (\w+);", r"    auto &\2 = shared<\1>(shared_bytes);"),
    (r"^kernel (void )\w+(\(.*\)\n\{)", r"static \1body\2 size_t shared_bytes = 0;"),
    (r"\b(device|thread|constant|threadgroup|coherent|volatile) ", ""),
    (r" \[\[(?!gnu)[^\]]*\]\]", ""),
    (r"\b\d+\.\d+(e[+-]?\d+)?\b", r"\g<0>f"),  # Metal has no doubles
    (r"\.([xyzw]{2,4})\b", lambda match: f".swizzle<{', '.join(str('xyzw'.index(lane)) for lane in match[1])}>()"),
)


@dataclass(frozen=True)
class Pipeline:
    """A shader, and what IREE stores beside it."""

    name: str
    source: str
    threads: tuple[int, int, int]
    constants: int
    bindings: int


def _shader(pipeline):
    """C++ that defines `dispatch`, the function that IREE calls for each threadgroup."""
    source = pipeline.source
    arguments = re.findall(r"(\w+)&? \w+ \[\[([\w()]+)\]\]", re.search(r"^kernel void .*", source, re.M)[0])
    buffers = re.findall(r"^    (?:\w+ )*?device (\w+)\* \w+ \[\[id\((\d+)\)\]\];", source, re.M)
    for name in set(re.findall(r"\bdevice (_\d+)\*", source)):
        source = re.sub(rf"(struct {name}\n\{{\n    )(\w+) _m0\[1\];", r"\1Buffer<\2> _m0;", source)
    for pattern, replacement in _SUBSTITUTIONS:
        source = re.sub(pattern, replacement, source, flags=re.M)
    bound = ", ".join(f"({kind} *)&its.buffers[{binding}]" for kind, binding in buffers)
    values = {"buffer(0)": "set", "buffer(3)": "*({} *)its.constants"}
    passed = ", ".join(values.get(role, f"its.{role}").format(kind) for kind, role in arguments)
    barriers = str("threadgroup_barrier" in source).lower()
    return f"""{source}
        static void thread(const Thread &its) {{ spvDescriptorSetBuffer0 set{{{bound}}}; body({passed}); }}
        static int dispatch(const void *, const DispatchState *state, const WorkgroupState *group) {{
          return emulator::dispatch("{pipeline.name}", thread, {barriers}, uint3{pipeline.threads}, state, group);
        }}"""


@functools.cache
def shared_library(pipelines):
    """The bytes of a library that exports each of the `pipelines` under its name."""
    shaders = "\n".join(f"namespace shader{n} {{\n{_shader(each)}\n}}" for n, each in enumerate(pipelines))
    functions = ", ".join(f"shader{n}::dispatch" for n in range(len(pipelines)))
    attributes = ", ".join(f"{{0, 0, {each.constants}, {each.bindings}, 1, 1, 1}}" for each in pipelines)
    names = ", ".join(f'"{each.name}"' for each in pipelines)
    text = f"""#include "executable.h"
        using emulator::Array, emulator::Buffer, emulator::shared;
        using emulator::DispatchState, emulator::Thread, emulator::WorkgroupState;
        {shaders}
        static const emulator::Header header{{}};
        static const emulator::Dispatch functions[] = {{{functions}}};
        static const emulator::Attributes attributes[] = {{{attributes}}};
        static const char *const names[] = {{{names}}};
        static const emulator::Library library{{&header, {{}}, {len(pipelines)}, functions, attributes, 0, 0, names}};
        extern "C" [[gnu::visibility("default")]] const void *iree_hal_executable_library_query() {{
          return &library;
        }}"""
    asked = [flags for pragma, flags in _PRAGMAS.items() if all(pragma in each.source for each in pipelines)]
    command = ["g++", *_FLAGS, *itertools.chain(*asked), *_LINKING, f"-I{Path(__file__).parent}", "-xc++", "-"]
    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.run([*command, "-oshaders.so"], input=text, text=True, capture_output=True, cwd=folder)
        assert not process.returncode, f"The Metal source does not compile as C++:\n{process.stderr[:4000]}"
        return Path(folder, "shaders.so").read_bytes()
