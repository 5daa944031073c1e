"""Patches to Triton's interpreter, for a process that has TRITON_INTERPRET=1."""

from anychip.core.records import replace


def mend_loop_bounds() -> None:
    """Triton 3.6's interpreter calls `int` on an array of one element, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    original = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch


def hasten() -> None:
    """The interpreter patches the language again at every call of a helper, and works out overflows that it ignores."""
    from triton.runtime import interpreter

    builder, patched = interpreter.interpreter_builder, set()
    builder.options = replace(builder.options, sanitize_overflow=False)
    first_call, launch = interpreter.InterpretedFunction.__call__, interpreter.InterpretedFunction.run

    def call(self, *args, **kwargs):
        if self.fn in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn)
        return first_call(self, *args, **kwargs)

    def run(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter.InterpretedFunction.__call__, interpreter.InterpretedFunction.run = call, run
