"""Operands of paged attention and of the ops along runs in each of their forms, and their results by other code."""

import math

import torch
from helpers.harness import Lambda, assert_same
from torch import randn

import anychip
from anychip.core.paging import PAGE, SPAN
from anychip.ops.causal_convolution import CAUSAL_CONVOLUTION
from anychip.ops.gated_delta_rule import GATED_DELTA_RULE
from anychip.ops.paged_attention import PAGED_ATTENTION

# A sequence is its first position, its count and its end. Without a position, it attends across to that many keys.
_MIXED = [(200, 1, 0), (0, 1, 0), (0, 70, 0), (133, 3, 0), (190, 20, 0)]
_IMAGES = [(5, 70, 75), (40, 1, 0), (30, 1, 45), (100, 3, 103), (60, 12, 66)]
_ACROSS = [(None, 1, 300), (None, 70, 37), (None, 2, 65), (None, 1, 1), (None, 1, 0), (None, 9, 0)]
ATTENTIONS = {
    "ends": {"sequences": _IMAGES, "heads": 4, "kv_heads": 2, "size": 24, "ends": True},
    "ends in a window": {"sequences": _IMAGES, "heads": 2, "kv_heads": 2, "size": 32, "ends": True, "window": 21},
    "cross": {"sequences": _ACROSS, "heads": 2, "kv_heads": 2, "size": 64, "ends": True},
    "sinks and dropped pages": {
        "sequences": _MIXED,
        "heads": 6,
        "kv_heads": 1,
        "size": 16,
        "sinks": True,
        "window": 19,
    },
    "bias": {"sequences": _MIXED, "heads": 4, "kv_heads": 2, "size": 10, "distances": 37, "softcap": 3.0},
    "heads of 512": {"sequences": [(50, 1, 0), (3, 40, 0)], "heads": 2, "kv_heads": 1, "size": 512, "sinks": True},
    "heads of 300": {"sequences": [(50, 1, 0), (3, 40, 0)], "heads": 2, "kv_heads": 2, "size": 300},
}


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


def attention_operands(form, dtype, unwritten=math.nan):
    """The cache has `unwritten` wherever no token is. The table lacks the pages that a window has left behind."""
    heads, kv_heads, size, window = form["heads"], form["kv_heads"], form["size"], form.get("window", 0)
    positions, starts, ends, spans, filled = [], [], [], [], [0]
    for first, count, end in form["sequences"]:
        keys = end if first is None else max(first + count, end)
        dropped = max(first + 1 - window - SPAN - 1, 0) // PAGE if window else 0
        spans += [(len(positions) + done, min(count - done, SPAN)) for done in range(0, count, SPAN)]
        positions += [-SPAN] * count if first is None else range(first, first + count)
        starts += [len(filled) - dropped] * count
        ends += [end] * count
        filled += [min(keys - start, PAGE) for start in range(dropped * PAGE, keys, PAGE)]
    table = torch.cat([integers([0]), torch.randperm(len(filled) - 1).int() + 1])
    cache = torch.full((len(filled), 2, kv_heads, PAGE, size), unwritten)
    for page, count in zip(table, filled, strict=True):
        cache[page, :, :, :count] = randn(2, kv_heads, count, size)
    return (
        randn(1, heads, len(positions), size).to(dtype), cache.to(dtype), integers(positions), integers(starts), table,
        integers(spans), size**-0.5, window, form.get("softcap", 0.0),
        integers(ends) if form.get("ends") else None,
        (randn(heads) * 3).to(dtype) if form.get("sinks") else None,
        randn(heads, form["distances"]).to(dtype) if form.get("distances") else None,
    )  # fmt: skip


def attended(q, cache, positions, starts, table, _, scale, window, softcap, ends=None, sinks=None, bias=None):
    """Token by token, in f64."""
    rows = []
    for token, position in enumerate(positions.tolist()):
        end = max(position + 1, 0 if ends is None else int(ends[token]))
        keys = torch.arange(max(position + 1 - window, 0) if window else 0, end)
        found = cache[table[starts[token] + keys // PAGE].long(), :, :, keys % PAGE].double()
        k, v = found.repeat_interleave(q.shape[1] // cache.shape[2], 2).permute(1, 2, 0, 3)
        scores = (k @ q[0, :, token, :, None].double())[..., 0] * scale
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        scores = scores if bias is None else scores + bias[:, (position - keys).clamp(0, bias.shape[1] - 1)]
        scores = scores if sinks is None else torch.cat([scores, sinks[:, None]], 1)
        rows.append((scores.softmax(1)[:, None, : len(keys)] @ v)[:, 0])
    return torch.stack(rows)[None]


# Runs that go on in their own slot, start from zeros, share a snapshot, and save snapshots. Tokens 0, 81 and the last
# two are in none.
_RUNS = integers([(1, 1, 3), (2, 70, 1), (72, 2, 0), (74, 7, 5), (82, 1, 5), (83, 5, 0), (0, 0, 0), (0, 0, 0)])
_SAVES = {1: 3, 2: 8, 40: 1, 71: 2, 73: 4, 75: 9, 80: 6, 82: 7}
_TOKENS, _SLOTS = 90, 11
_ONE_RUN = integers([(0, _TOKENS, 0), *[(0, 0, 0)] * (len(_RUNS) - 1)])
RECURRENT = {
    "delta rule": {"heads": 2, "key_heads": 1, "key_size": 128, "value_size": 128, "normalizes": True},
    "delta rule, odd sizes": {"heads": 3, "key_heads": 3, "key_size": 10, "value_size": 70, "normalizes": False},
    "causal convolution": {"channels": 1024, "taps": 4, "dilation": 1, "bias": False, "activation": "silu"},
    "causal convolution, dilated": {"channels": 77, "taps": 3, "dilation": 3, "bias": True, "activation": "identity"},
}


def recurrent_operands(name, dtype):
    """The operator and its operands. Slot 0, and the tokens that are in no run, have NaN."""
    form = RECURRENT[name]
    indices = _RUNS, integers([_SAVES.get(token, 0) for token in range(_TOKENS)])

    def tokens(*shape):
        return randn(_TOKENS, *shape).index_fill(0, torch.tensor([0, 81, 88, 89]), math.nan)

    def states(*shape):
        return randn(_SLOTS, *shape).index_fill(0, torch.tensor([0]), math.nan)

    if name.startswith("delta rule"):
        heads, key_heads, key_size, value_size, normalizes = form.values()
        q, k = (tokens(key_heads, key_size).mul(1 if normalizes else 0.3).to(dtype) for _ in range(2))
        gates = -tokens(heads).square() / 8, tokens(heads).sigmoid()
        given = q, k, tokens(heads, value_size).to(dtype), *gates, states(heads, key_size, value_size)
        return GATED_DELTA_RULE, (*given, *indices, normalizes)
    channels, taps, dilation, bias, activation = form.values()
    weights = randn(channels, taps).to(dtype), randn(channels).to(dtype) if bias else None
    given = tokens(channels).to(dtype), *weights, states((taps - 1) * dilation, channels).to(dtype)
    return CAUSAL_CONVOLUTION, (*given, *indices, activation, dilation)


def exact(operator, operands):
    """Both results in f64."""
    return operator.simulate(*(x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in operands))


def by_transformers(operator, *operands):
    """Both results, token by token."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    def delta_rule(state, token):
        given = (x[None, token, None] for x in operands[:5])
        options = {"initial_state": state[None], "output_final_state": True, "use_qk_l2norm_in_kernel": operands[-1]}
        out, state = qwen.torch_recurrent_gated_delta_rule(*given, **options)
        return state[0], out[0, 0]

    def convolution(state, token):
        x, weight, bias, *_, activation, dilation = operands
        inputs = torch.cat([state, x[token, None]])
        out = qwen.causal_conv1d_fn(inputs.T[None], weight, bias, "silu" if activation == "silu" else None, dilation)
        return inputs[1:], out[0, :, -1]

    step, at, like = (delta_rule, 5, operands[2]) if operator is GATED_DELTA_RULE else (convolution, 3, operands[0])
    states, runs, saves = operands[at : at + 3]
    kept, out = states.clone(), torch.zeros_like(like)
    for first, count, slot in runs.tolist():
        state = states[slot].nan_to_num()
        for token in range(first, first + count):
            state, out[token] = step(state, token)
            if saves[token]:
                kept[saves[token]] = state
    return kept, out


def every_call(dtype, unwritten=math.nan):
    """The operator and the operands of each form of all three ops."""
    torch.manual_seed(0)
    calls = [(PAGED_ATTENTION, attention_operands(form, dtype, unwritten)) for form in ATTENTIONS.values()]
    return calls + [recurrent_operands(name, dtype) for name in RECURRENT]


def compiled(calls, targets):
    """One module of them all. Only two operands of each are inputs, since the check would make up wild indices."""
    ops = [operator.torch_op for operator, _ in calls]

    def run(given, as_one_run):
        runs = torch.where(as_one_run, _ONE_RUN, _RUNS)
        rests = ([runs if x is _RUNS else x for x in operands[2:]] for _, operands in calls)
        return [op(*first, *rest) for op, first, rest in zip(ops, given, rests, strict=True)]

    example = [tuple(x.nan_to_num() for x in operands[:2]) for _, operands in calls]
    return anychip.compile(Lambda(run), (example, torch.tensor(False)), targets=targets)


def assert_results(model, calls):
    given = [operands[:2] for _, operands in calls]
    model(given, torch.tensor(True))  # so that memory which a kernel fails to write does not have zeros
    for (operator, operands), found in zip(calls, model(given, torch.tensor(False)), strict=True):
        dtype = operands[0].dtype
        if operator is PAGED_ATTENTION:
            assert_same(found, attended(*operands).to(dtype))
        else:
            states, out = exact(operator, operands)
            assert_same(found, (states.to(torch.float32 if operator is GATED_DELTA_RULE else dtype), out.to(dtype)))


def assert_every_form(target, dtype, has_kernels=True):
    artifact = compiled(calls := every_call(dtype, math.nan if has_kernels else 0.0), target)
    assert {bool(site.kernel) for module in artifact.main.modules for site in module.sites} == {has_kernels}
    assert_results(anychip.load(artifact), calls)
    return artifact
