"""Trace `pack_padded_sequence`, recurrent layers and `pad_packed_sequence` without packing anything.

The data stays padded, and the layers get the lengths. A `PackedSequence` holds stand-ins for its `data` and its
`batch_sizes`, so a model that computes with those is refused.
"""

import math
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.utils import rnn
from torch.overrides import TorchFunctionMode

from anychip.errors import RefusalError
from anychip.frontend.exporting import recurrent
from anychip.frontend.fx import origins

_ADVICE = "Pass a PackedSequence only to an LSTM, a GRU, an RNN or pad_packed_sequence, and compute on padded tensors."


@torch.library.custom_op("anychip::packed", mutates_args=())
def _stand_in(like: Tensor, shape: list[int]) -> Tensor:
    return like.new_zeros(shape)


_stand_in.register_fake(lambda like, shape: like.new_empty(shape))


class _Sequences(NamedTuple):
    """What a stand-in is for. That of `batch_sizes` has nothing `padded`."""

    stand_in: Tensor
    lengths: Tensor
    padded: Tensor | None = None
    batch_first: bool = False


class _PackingMode(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, _Sequences] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if func is torch.sort and _locals_of(rnn.pack_padded_sequence):
            return _longest_first(args[0])
        if func is torch._pack_padded_sequence:
            return self._pack(*args, **kwargs)
        if func is torch._pad_packed_sequence:
            return _pad(*self._unpacked(*args[:2]), *args[2:], **kwargs)
        if func in recurrent.FUNCTIONS and len(args) > 3 and not isinstance(args[3], bool):
            padded, lengths, batch_first = self._unpacked(*args[:2])
            out, *last = recurrent.layers(recurrent.FUNCTIONS[func], padded, *args[2:], batch_first, lengths)  # type: ignore[call-arg]
            return self._data(out, lengths, batch_first), *last
        known = self._known.get(id(args[0])) if args else None
        answer = _size(known, func, *args[1:], *kwargs.values()) if known else None
        return func(*args, **kwargs) if answer is None else answer

    def _pack(self, input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        torch._check(lengths.shape[0] == input.shape[not batch_first], lambda: "there must be one length for each row")
        inside = (lengths > 0) & (lengths <= input.shape[batch_first])
        torch._assert_async(inside.all(), "pack_padded_sequence needs lengths from 1 to the padded length")
        if _locals_of(rnn.pack_padded_sequence).get("enforce_sorted", True):
            earlier = lengths[(torch.arange(lengths.shape[0]) - 1).clamp(min=0)]
            message = "pack_padded_sequence needs lengths in decreasing order, unless enforce_sorted is False"
            torch._assert_async((earlier >= lengths).all(), message)
        lengths = lengths.clamp(1, input.shape[batch_first])  # the call goes on after a fault
        batch_sizes = _stand_in(lengths, [1])
        self._known[id(batch_sizes)] = _Sequences(batch_sizes, lengths)
        return self._data(input, lengths, batch_first), batch_sizes

    def _data(self, padded: Tensor, lengths: Tensor, batch_first: bool) -> Tensor:
        data: Tensor = _stand_in(padded, [1, *padded.shape[2:]])
        self._known[id(data)] = _Sequences(data, lengths, padded, batch_first)
        return data

    def _unpacked(self, data: Tensor, batch_sizes: Tensor) -> tuple[Tensor, Tensor, bool]:
        rows, counts = self._known.get(id(data)), self._known.get(id(batch_sizes))
        if rows is None or counts is None or rows.padded is None or rows.lengths is not counts.lengths:
            raise RefusalError(
                f"Cannot compile a PackedSequence that is an input, or whose data has been changed.\n{_ADVICE}"
            )
        return rows.padded, rows.lengths, rows.batch_first


def _size(known: _Sequences, func: Any, *args: Any) -> Any:
    """The answer, if `func` asks for a size that the stand-in does not have."""
    name, others = getattr(func, "__name__", ""), known.stand_in.shape[1:]

    def rows() -> Any:
        if known.padded is not None:
            return _count(known.lengths.sum())
        total = _locals_of(rnn.pad_packed_sequence).get("total_length")  # `_pad` checks that it is enough
        return _count(known.lengths.max()) if total is None else total

    if name == "__getitem__" and known.padded is None and isinstance(args[0], int) and args[0] == 0:
        return known.lengths.shape[0]
    if name == "__len__" or (name == "size" and args and args[0] % known.stand_in.ndim == 0):
        return rows()
    if (name == "size" and not args) or getattr(func, "__self__", None) is Tensor.shape:
        return torch.Size([rows(), *others])
    return rows() * math.prod(others) if name in ("numel", "nelement") else None


def _count(number: Tensor) -> Any:
    count = number.item()
    torch._check(count >= 1)
    return count


def _longest_first(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """A stable sort that compares all pairs. The usual sort of a dynamic size takes many more kernels."""
    number = torch.arange(lengths.shape[0])
    ahead = (lengths > lengths[:, None]) | ((lengths == lengths[:, None]) & (number < number[:, None]))
    order = torch.where(ahead.sum(1) == number[:, None], number, 0).sum(1)
    return lengths[order], order


def _pad(
    padded: Tensor, lengths: Tensor, is_batch_first: bool, batch_first: bool, padding_value: float, total_length: Any
) -> tuple[Tensor, Tensor]:
    x, position = padded.transpose(0, 1) if is_batch_first else padded, torch.arange(total_length)
    if not statically_known_true(total_length == x.shape[0]):
        message = "pad_packed_sequence needs a total_length of at least the longest sequence's length"
        torch._assert_async((lengths <= total_length).all(), message)
        x = x.index_select(0, position.clamp(max=x.shape[0] - 1))
    past = (position[:, None] >= lengths)[(..., *[None] * (x.ndim - 2))]
    x = x.masked_fill(past, padding_value)
    return x.transpose(0, 1) if batch_first else x, lengths


def _locals_of(function: Any) -> dict[str, Any]:
    """The variables of the call of `function` that is running, if one is."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((frame.f_locals for frame in frames if frame.f_code is function.__code__), {})


@contextmanager
def tracing() -> Iterator[None]:
    """Enter this inside `RecurrentMode`, which takes the layers whose inputs are not packed."""
    usual = nn.RNNBase.get_expected_hidden_size

    def hidden_size(module: nn.RNNBase, input: Tensor, batch_sizes: Tensor | None) -> tuple[Any, ...]:
        """PyTorch's own would fix the batch size, with `int`."""
        count, batch, size = usual(module, input, None)
        return count, batch if batch_sizes is None else batch_sizes[0], size

    with mock.patch.object(nn.RNNBase, "get_expected_hidden_size", hidden_size), _PackingMode():
        yield


def refuse_other_uses(program: ExportedProgram) -> None:
    for graph in (each.graph for each in program.graph_module.modules() if isinstance(each, fx.GraphModule)):
        for node in graph.find_nodes(op="call_function", target=torch.ops.anychip.packed.default):
            for user in node.users:
                how = "returns" if user.op == "output" else "computes with"
                where = origins.of_node(node if user.op == "output" else user)
                raise RefusalError(f"The model {how} the data or batch_sizes of a PackedSequence {where}.\n{_ADVICE}")
