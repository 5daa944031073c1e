"""The ATen ops that this backend has, as NumPy functions of the ops' arguments."""

import math

import numpy as np

DTYPES = {"f32": np.float32, "i64": np.int64, "i32": np.int32, "bool": np.bool_}


def softmax(x, axis, _):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def gelu(x, approximate):
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2)))


FUNCTIONS = {
    "aten.size.int": lambda x, axis: x.shape[axis],
    "aten.mul.int": lambda a, b: a * b,
    "aten.view": np.reshape,
    "aten.permute": np.transpose,
    "aten.transpose.int": np.swapaxes,
    "aten.unsqueeze": np.expand_dims,
    "aten.cat": np.concatenate,
    "aten.to.dtype": lambda x, *_: x,  # every result is given its declared type
    "aten.mm": np.matmul,
    "aten.matmul": np.matmul,
    "aten.linear": lambda x, weight, bias: x @ weight.T + (0 if bias is None else bias),
    "aten.relu": lambda x: np.maximum(x, 0),
    "aten.gelu": gelu,
    "aten.tanh": np.tanh,
    "aten.exp": np.exp,
    "aten.neg": np.negative,
    "aten.rsqrt": lambda x: 1 / np.sqrt(x),
    "aten.sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "aten._softmax": softmax,
    "aten.sum.dim_IntList": lambda x, axes, keep, _: x.sum(tuple(axes) if axes else None, keepdims=keep),
    "aten.mean.dim": lambda x, axes, keep, _: x.mean(tuple(axes) if axes else None, keepdims=keep),
}
for kind in ("Tensor", "Scalar"):
    FUNCTIONS[f"aten.add.{kind}"] = lambda a, b, alpha: a + alpha * b
    FUNCTIONS[f"aten.sub.{kind}"] = lambda a, b, alpha: a - alpha * b
    FUNCTIONS[f"aten.mul.{kind}"] = np.multiply
    FUNCTIONS[f"aten.div.{kind}"] = np.true_divide
