"""The node cases that come with the onnx package, each with the answer that its specification gives."""

import warnings

import numpy as np
import onnx
import torch
from helpers.harness import CPU
from onnx import numpy_helper

import anychip
from anychip.core.dtypes import is_float, to_numpy, to_torch
from anychip.models.onnx.network import network


def cases():
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        every = collect_testcases()
    # A case with a random op expects one draw of NumPy's, which is no answer of the specification.
    return [case for case in every if not any(node.op_type.startswith("Random") for node in case.model.graph.node)]


def is_numeric(case):
    """Whether every input and output is a tensor of numbers or bools, in any type: no string, sequence or optional."""
    kinds = (value.type for value in (*case.model.graph.input, *case.model.graph.output))
    return all(kind.HasField("tensor_type") and kind.tensor_type.elem_type != onnx.TensorProto.STRING for kind in kinds)


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def check(case, folder, compiled=False):
    """Inputs that decide a shape are made constants, as they are in models. A refusal is an `AnychipError`."""
    given, expected = ([as_array(value) for value in side] for side in case.data_sets[0])
    for fixed in sorted({len(given), min(1, len(given)), 0}, reverse=True):
        model = onnx.ModelProto()
        model.CopyFrom(case.model)
        for value, array in list(zip(model.graph.input, given, strict=True))[fixed:]:
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), value.name))
        onnx.save(model, folder / "case.onnx")
        try:
            module = network(model, folder)
            inputs = [to_torch(np.array(array)) for array in given[:fixed]]
            with torch.no_grad():
                results = module(*inputs)
            break
        except anychip.CompileError as error:
            if "a tensor's values" not in str(error) or not fixed:
                raise
    if compiled:
        results = anychip.load(anychip.compile(folder / "case.onnx", inputs, targets=CPU, cache=False))(*inputs)
    for actual, wanted in zip(map(to_numpy, results.values()), map(np.asarray, expected), strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        if not is_float(wanted.dtype):
            np.testing.assert_array_equal(actual, wanted)
            continue
        relative, absolute = (2e-2, 4e-3) if wanted.itemsize == 2 else (1e-3, 1e-5)
        np.testing.assert_allclose(actual.astype(float), wanted.astype(float), relative, absolute)
