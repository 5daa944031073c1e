"""The recurrence of one LSTM, GRU or RNN layer. The projection of its inputs is a linear layer before it."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from anychip.core.shapes import Dim
from anychip.kernels import sites
from anychip.kernels.launch import Declined
from anychip.kernels.sites import Cell, GateOrder, gate_names
from anychip.ops.base.operator import Operator
from anychip.ops.base.pytorch import Tensor, functional, scan, torch
from anychip.ops.base.request import Operand, Request, describe

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op


def recurrence(
    gates: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, lengths: Tensor | None,
    projection: Tensor | None, cell: Cell, order: GateOrder, reverse: bool, batch_first: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The hidden state at every step, and the last state. `sites.Recurrence` describes the operands.

    It computes in the type of `state`, which is f32 in a 16-bit model.
    """
    directions, batch, width = state.shape

    def by_direction(x: Tensor | None, axis: int = 0) -> Any:
        return [None] * directions if x is None else x.to(state.dtype).chunk(directions, axis)

    inputs = by_direction(gates.permute(1, 0, 2) if batch_first else gates, 2)
    parts = zip(inputs, *map(by_direction, (state, weight, bias, projection)), strict=True)
    outputs, finals = [], []
    for side, (given, first, *weights) in enumerate(parts):
        step = partial(_step, cell, order, given, lengths, *weights)
        final, every = scan(step, first.reshape(batch, width), given.shape[0], weight.shape[1], reverse or side == 1)
        outputs.append(every)
        finals.append(final.unsqueeze(0))
    out = torch.cat(outputs, 2).to(gates.dtype)
    return out.permute(1, 0, 2) if batch_first else out, torch.cat(finals, 0)


def _step(
    cell: Cell, order: GateOrder, inputs: Tensor, lengths: Tensor | None, weight: Tensor, bias: Tensor | None,
    projection: Tensor | None, state: Tensor, time: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    names = gate_names(cell, order)

    def by_gate(sums: Tensor) -> dict[str, Tensor]:
        return dict(zip(names, sums.chunk(len(names), 1), strict=True))

    def products(x: Tensor) -> dict[str, Tensor]:
        sums = functional.linear(x, weight)
        return by_gate(sums if bias is None else sums + bias)

    hidden = state[:, : weight.shape[1]]
    given, past = by_gate(inputs.index_select(0, time).reshape(*inputs.shape[1:])), products(hidden)
    if cell == "lstm":
        i, f, g, o = (given[name] + past[name] for name in "ifgo")
        memory = f.sigmoid() * state[:, weight.shape[1] :] + i.sigmoid() * g.tanh()
        out = o.sigmoid() * memory.tanh()
        out = out if projection is None else functional.linear(out, projection)
        new = torch.cat([out, memory], 1)
    elif cell in ("gru", "gru_reset_first"):
        r, z = ((given[name] + past[name]).sigmoid() for name in "rz")
        n = (given["n"] + (r * past["n"] if cell == "gru" else products(r * hidden)["n"])).tanh()
        new = out = n + z * (hidden - n)
    else:
        total = given["h"] + past["h"]
        new = out = total.tanh() if cell == "tanh" else functional.relu(total)
    if lengths is None:
        return new, out
    running = (time < lengths.long()).unsqueeze(1)
    return torch.where(running, new, state), torch.where(running, out, 0.0)


class Recurrence(Operator):
    """The operator `anychip.recurrence`."""

    types = (
        "T[*steps, sums], T[sums, _], T[sums], float[directions, batch, width], i32[batch], T[_, _]"
        " -> T[*steps, _], float[directions, batch, width]"
    )
    label = "recurrence"

    def empty_results(self, *operands: Any) -> Any:
        gates, weight, _, state, *_ = operands
        return gates.new_empty(*gates.shape[:2], state.shape[0] * weight.shape[1]), state.new_empty(state.shape)

    def requests(
        self, op: "Op", gates: Operand, weight: Operand, bias: Operand, state: Operand, lengths: Operand,
        projection: Operand, cell: Cell, order: GateOrder, reverse: bool, batch_first: bool,
    ) -> Iterator[Request | Declined]:  # fmt: skip
        if not all(x is None or (x.value.type.is_static and 0 not in x.shape) for x in (weight, projection)):
            yield Declined("the hidden size is dynamic or zero")
            return
        sizes = {"length": gates.shape[batch_first], "batch": gates.shape[not batch_first]}
        site = sites.Recurrence(
            gates.dtype,
            describe(sizes),
            cell,
            weight.shape[1],
            order=order,
            bidirectional=state.shape[0] == 2,
            reverse=reverse,
            batch_first=batch_first,
            bias=bias is not None,
            lengths=lengths is not None,
            projection=0 if projection is None else projection.shape[1],
        )
        weights = {"weight": weight, "bias": bias, "projection": projection}
        yield Request(site, {"gates": gates, "state": state, "lengths": lengths, **weights}, sizes)

    def cost(self, op: "Op") -> Dim:
        rows, directions = op.operands[1].shape[0], op.operands[3].shape[0]
        return 2 * rows // directions if isinstance(rows, int) and isinstance(directions, int) else rows


RECURRENCE = Recurrence("anychip.recurrence", recurrence)
