"""Generated text as a Triton function."""

import functools
import hashlib
import linecache
from typing import Any


@functools.cache
def function(name: str, text: str, gluon: bool = False, **others: Any) -> Any:
    """The function that `text` defines, which may call `others`. Triton reads its source, so that becomes a file's."""
    import triton

    from anychip.kernels.triton.sources import elementary, inlined, sums, tiles

    file = f"<anychip {hashlib.sha256(text.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    scope = {"__name__": __name__, "tl": triton.language, "elementary": elementary, **others}
    scope |= {"carry": sums.carry, "activate": tiles.activate, "Inlined": inlined.Inlined}
    exec(compile(text, file, "exec"), scope)
    if gluon:
        from triton.experimental.gluon import jit

        return jit(scope[name])
    return triton.jit(scope[name])
