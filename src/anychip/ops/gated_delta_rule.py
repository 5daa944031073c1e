"""The gated delta rule of linear attention. `sites.GatedDeltaRule` describes the operands."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from anychip.core.shapes import Dim
from anychip.kernels import sites
from anychip.kernels.launch import Declined
from anychip.ops.base.operator import Operator
from anychip.ops.base.pytorch import Tensor, loop, torch
from anychip.ops.base.request import Operand, Request, describe, strided
from anychip.ops.base.runs import RUNS, first_states, membership, pieces, saved

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op

_STATES = "f32[slots, heads, key_size, value_size]"
_CHUNK = 64


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, runs: Tensor, saves: Tensor,
    normalizes: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The new states, and each token's result. Compiled code changes the old states in place."""
    tokens, heads, value_size = v.shape
    inside, offset, slot = membership(runs, tokens)
    queries, keys = (x.unsqueeze(3) for x in _prepared(q, k, heads, states.dtype, normalizes))
    decays, rates = (x.reshape(tokens, heads, 1, 1) for x in (g.exp(), beta))
    given = queries, keys, v.to(states.dtype).unsqueeze(2), decays, rates, offset, slot, saves.long()

    def step(token: Tensor, state: Tensor, kept: Tensor, out: Tensor) -> list[Tensor]:
        query, key, value, decay, rate, its_offset, its_slot, save = (x.index_select(0, token) for x in given)
        state = torch.where((its_offset == 0).reshape(1, 1, 1, 1), first_states(states, its_slot), state) * decay
        state = state + key * ((value - (key * state).sum(2, keepdim=True)) * rate)
        result = (query * state).sum(2, keepdim=False)
        return [state, saved(kept, states, save, state), out.index_put((token,), result)]

    empty = states.new_zeros(1, *states.shape[1:]), states, states.new_zeros(tokens, heads, value_size)
    _, kept, out = loop(step, tokens, empty)
    return kept, torch.where(inside.reshape(tokens, 1, 1), out, 0.0).to(v.dtype)


def _prepared(q: Tensor, k: Tensor, heads: int, dtype: Any, normalizes: bool) -> tuple[Tensor, Tensor]:
    """The queries and the keys of every head, scaled."""
    q, k = q.to(dtype), k.to(dtype)
    if normalizes:
        q, k = (x * ((x * x).sum(2, keepdim=True) + sites.L2_EPSILON).rsqrt() for x in (q, k))
    if q.shape[1] != heads:
        q, k = (x.repeat_interleave(heads // x.shape[1], 1) for x in (q, k))
    return q * q.shape[2] ** -0.5, k


def _chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """Several tokens at once, with the heads first.

    Each token's correction to the state is linear in those of the earlier ones, so they solve a triangular system.
    """
    length = g.shape[1]
    between = g.expand(-1, -1, length).tril(-1).cumsum(1).exp().tril()  # the decay from each token to each later one
    so_far = g.cumsum(1).exp()
    wanted = beta * (v - so_far * (k @ state))
    corrections = torch.linalg.solve_triangular(beta * between * (k @ k.mT), wanted, upper=False, unitriangular=True)
    out = so_far * (q @ state) + (between * (q @ k.mT)) @ corrections
    return so_far[:, -1:] * state + (between[:, -1:] * k.mT) @ corrections, out


class GatedDeltaRule(Operator):
    """The operator `anychip.gated_delta_rule`."""

    types = (
        "T[tokens, key_heads, key_size], T[tokens, key_heads, key_size], T[tokens, heads, value_size],"
        f" f32[tokens, heads], f32[tokens, heads], {_STATES}, {RUNS} -> {_STATES}, T[tokens, heads, value_size]"
    )
    label, strided = "delta rule", True

    def simulate(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, runs: Tensor, saves: Tensor,
        normalizes: bool = False,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """In chunks, as matrix products."""
        given = (
            *_prepared(q, k, v.shape[1], states.dtype, normalizes),
            v.to(states.dtype),
            g[..., None],
            beta[..., None],
        )
        kept, out, slots = states.clone(), states.new_zeros(v.shape), saves.tolist()
        for first, count, slot in runs.tolist():
            state = states[slot] if slot else torch.zeros_like(states[0])
            for piece in pieces(first, count, slots, _CHUNK):
                state, results = _chunk(state, *(x[piece].transpose(0, 1) for x in given))
                out[piece] = results.transpose(0, 1)
                if save := slots[piece.stop - 1]:
                    kept[save] = state
        return kept, out.to(v.dtype)

    @property
    def _eager(self) -> Any:
        return self.simulate

    def requests(
        self, op: "Op", q: Operand, k: Operand, v: Operand, g: Operand, beta: Operand, states: Operand, runs: Operand,
        saves: Operand, normalizes: bool,
    ) -> Iterator[Request | Declined]:  # fmt: skip
        shape = v.shape[1], k.shape[1], k.shape[2], v.shape[2]
        if not all(isinstance(size, int) and size for size in shape):
            yield Declined("the number or the size of the heads is dynamic or zero")
            return
        if shape[0] % shape[1]:
            yield Declined(f"{shape[0]} heads do not divide among {shape[1]} key heads")
            return
        sizes = {"tokens": v.shape[0], "runs": runs.shape[0]}
        heads = {name: x.unsqueeze(0).permute(0, 2, 1, 3) for name, x in {"q": q, "k": k, "v": v}.items()}
        buffers = {name: strided(name, x, sizes) for name, x in heads.items()}
        buffers |= {"g": g, "beta": beta, "run_list": runs, "saves": saves}
        site = sites.GatedDeltaRule(v.dtype, describe(sizes), *shape, normalizes)
        yield Request(site, buffers, sizes, into=states)

    def cost(self, op: "Op") -> Dim:
        return 7 * op.operands[0].shape[0]


GATED_DELTA_RULE = GatedDeltaRule("anychip.gated_delta_rule", gated_delta_rule)
