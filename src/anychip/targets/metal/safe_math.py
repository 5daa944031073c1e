"""Turn fast math off from within a shader's source.

IREE 3.14 leaves Metal's compiler at its default, which is fast math, and has no option for it. The compiler may then
assume that there are no NaNs or infinities, ignore the sign of zero, and reorder sums. Masks, guards and Kahan's sums
depend on all of those.

Two pragmas make the shader's own arithmetic exact. They do not reach Metal's library, so its functions are replaced
by the `precise` ones, or by a line of our own where it has none.
"""

import re

MIN_MACOS, MIN_DARWIN = 15, 24  # an older compiler ignores the pragmas

_PRAGMAS = "#pragma METAL fp math_mode(safe)\n#pragma METAL fp contract(off)\n"
_AFTER_INCLUDES = "using namespace metal;\n"

# The functions that have a `precise` form, with their parameters. That form takes no halves.
_PRECISE = {
    **dict.fromkeys(("abs", "ceil", "floor", "fract", "rint", "round", "trunc", "sqrt", "rsqrt"), "x"),
    **dict.fromkeys(("exp", "exp2", "log", "log2", "sin", "cos", "tan", "sinh", "cosh", "tanh"), "x"),
    **dict.fromkeys(("asin", "acos", "atan", "asinh", "acosh", "atanh"), "x"),
    **dict.fromkeys(("atan2", "fmod", "pow", "powr", "min", "max"), "xy"),
    **dict.fromkeys(("fma", "clamp"), "xyz"),
}
_ALSO_FOR_INTEGERS = ("abs", "min", "max", "clamp")
_LANES = {"2": "xy", "3": "xyz", "4": "xyzw"}
_INFINITY = "T(as_type<float>(0x7f800000u))"
_OWN = {
    "isnan": "template<typename T> auto safe_isnan(T x) -> decltype(x != x) { return x != x; }",
    "isinf": "template<typename T> auto safe_isinf(T x) -> decltype(x != x)"
    f" {{ return x == {_INFINITY} || x == -{_INFINITY}; }}",
    "isunordered": "template<typename T> auto safe_isunordered(T x, T y) -> decltype(x != x)"
    " { return x != x || y != y; }",
    "select": "\n".join(
        f"template<typename T> T safe_select(T x, T y, bool{width} c)"
        f" {{ return T({', '.join(f'c.{lane} ? y.{lane} : x.{lane}' for lane in lanes)}); }}"
        for width, lanes in _LANES.items()
    ),
    "dot": "\n".join(
        f"static inline {element} safe_dot({element}{width} x, {element}{width} y)"
        f" {{ return {' + '.join(f'x.{lane} * y.{lane}' for lane in lanes)}; }}"
        for element in ("float", "half")
        for width, lanes in _LANES.items()
    ),
}
_CALL = re.compile(rf"(?<!kernel void )\b(?:fast::|precise::)?({'|'.join([*_PRECISE, *_OWN])})\(")


def with_safe_math(source: str) -> str:
    """The source that SPIRV-Cross wrote, with IEEE's arithmetic whatever the compiler's options are."""
    includes, end, body = source.partition(_AFTER_INCLUDES)
    if not end:
        raise ValueError("a shader's source is not as SPIRV-Cross writes it")
    body = body.replace("return fma(l, r, T(0));", "return l * r;")  # its product without contraction loses -0
    replacements = [_OWN.get(name) or _precise(name) for name in sorted(set(_CALL.findall(body)))]
    return "\n".join([_PRAGMAS + includes + end, *replacements, _CALL.sub(r"safe_\1(", body)])


def _precise(name: str) -> str:
    """The overloads of `safe_<name>`."""

    def each(form: str) -> str:
        return ", ".join(map(form.format, _PRECISE[name]))

    lines = [
        f"static inline {kind} safe_{name}({each(kind + ' {}')})"
        f" {{ return {kind}(precise::{name}({each('float' + width + '({})')})); }}"
        for width in ("", *_LANES)
        for kind in (f"float{width}", f"half{width}")
    ]
    if name in _ALSO_FOR_INTEGERS:
        lines.append(f"template<typename T> T safe_{name}({each('T {}')}) {{ return {name}({each('{}')}); }}")
    return "\n".join(lines)
