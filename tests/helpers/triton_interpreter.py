"""Patches to Triton's interpreter, for a process that has TRITON_INTERPRET=1."""

import numpy as np

from anychip.core.records import replace


def mend_loop_bounds() -> None:
    """Triton 3.6's interpreter calls `int` on an array of one element, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    original = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch


def narrow_products() -> None:
    """The interpreter multiplies TF32 with all 23 bits, and bf16 as the integers that hold it."""
    from triton.runtime import interpreter

    original = interpreter.InterpreterBuilder.create_dot

    def seen(x, precision):
        if x.dtype.is_bf16():
            return interpreter.TensorHandle((x.data.astype("u4") << 16).view("f4"), interpreter.tl.float32)
        if x.dtype.is_fp32() and precision.name == "TF32":
            return interpreter.TensorHandle((x.data.view("u4") >> 13 << 13).view("f4"), x.dtype)
        return x

    def create_dot(self, a, b, total, precision, *others):
        return original(self, seen(a, precision), seen(b, precision), total, precision, *others)

    interpreter.InterpreterBuilder.create_dot = create_dot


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

    def reduce(self, given):
        """In place of one call of the combining function for each element."""
        function = {"maximum": np.max, "minimum": np.min, "mul": np.prod}.get(self.combine_fn.fn.__name__)
        if function is None:
            return one_by_one(self, given)
        return self.to_tensor(function(given[0].handle.data, axis=self.axis, keepdims=self.keep_dims), given[0].dtype)

    one_by_one, interpreter.ReduceOps.generic_reduce = interpreter.ReduceOps.generic_reduce, reduce
    interpreter.InterpretedFunction.__call__, interpreter.InterpretedFunction.run = call, run
