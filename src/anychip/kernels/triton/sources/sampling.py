# mypy: ignore-errors
"""Sampling, by the method of `kernels.dsl.sampling`. `parts` gets a row's edited scores.

SPLIT programs share a row. Each sweeps a slice of it, and they exchange their results through the end of `parts`. A
`team` is that place, and the first and the end of this program's tokens.
"""

import triton
import triton.language as tl

from anychip.core import paging
from anychip.kernels.dsl import sampling
from anychip.kernels.triton.sources import machine

HIDDEN, LARGEST = tl.constexpr(float("-inf")), tl.constexpr(2**31 - 1)
TEMPERATURE, TOP_P, TOP_K, KEY, OTHER_KEY, RUNNERS_UP, FIRST_EDIT, EDITS = map(tl.constexpr, range(paging.SETTINGS))
MIN_P, REPETITION, PRESENCE, FREQUENCY, PENALTIES = map(tl.constexpr, range(paging.PENALTIES + 1))
SETTINGS, CHOICE, MAX_DRAWS = map(tl.constexpr, (paging.SETTINGS, paging.CHOICE, sampling.MAX_DRAWS))
(SHIFT, MULTIPLIER), (NEXT_SHIFT, NEXT_MULTIPLIER) = (map(tl.constexpr, mixer) for mixer in paging.MIXERS)


@triton.jit
def sampling(
    logits, settings, edits, penalties, latest, masks, mask_numbers, out, parts,
    COUNT: tl.constexpr, BLOCK: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    SLICE: tl.constexpr = (COUNT + 16 * SPLIT - 1) // (16 * SPLIT) * 16
    row, begin = (tl.program_id(0) // SPLIT).to(tl.int64), tl.program_id(0) % SPLIT * SLICE
    mail = parts + (tl.num_programs(0) // SPLIT).to(tl.int64) * COUNT + row * (2 * SPLIT)
    team = mail, begin, tl.minimum(begin + SLICE, COUNT)
    logits, scores = logits + row * COUNT, parts + row * COUNT
    settings, out = settings + row * SETTINGS, out + row * CHOICE
    temperature, edit_count = _float(tl.load(settings + TEMPERATURE)), tl.load(settings + EDITS)
    peak, chosen = _best_after(logits, -HIDDEN, -1, team, BLOCK, SPLIT)
    normaliser = peak + tl.log(_mass_above(logits, HIDDEN, peak, 1.0, team, BLOCK, SPLIT))
    newest = tl.full((), -1, tl.int32)
    if penalties is not None:
        penalties += row * PENALTIES
        newest = tl.where(_penalty(penalties, REPETITION) > 0, tl.load(latest + row), -1)
    number = tl.zeros((), tl.int32)
    if masks is not None:
        number = tl.load(mask_numbers + row)
        masks += (number - 1).to(tl.int64) * ((COUNT + 31) // 32)

    min_p = _penalty(penalties, MIN_P)
    if (edit_count > 0) | (newest >= 0) | (number > 0):
        for first in range(team[1], team[2], BLOCK):
            values, tokens = _read(logits, first, team, BLOCK)
            _store(scores, tokens, values, tokens < team[2], masks, number)
        tl.debug_barrier()
        own_edits = edits + 3 * tl.load(settings + FIRST_EDIT)
        _edit(logits, scores, own_edits, edit_count, penalties, newest, masks, number, team)
        tl.debug_barrier()
        top, chosen = _best_after(scores, -HIDDEN, -1, team, BLOCK, SPLIT)
        if temperature > 0:
            chosen = _draw(scores, settings, top, 1 / temperature, chosen, min_p, team, BLOCK, SPLIT)
    elif temperature > 0:
        chosen = _draw(logits, settings, peak, 1 / temperature, chosen, min_p, team, BLOCK, SPLIT)

    tl.store(out, chosen, begin == 0)
    tl.store(out + 1, (tl.load(logits + chosen).to(tl.float32) - normaliser).to(tl.int32, bitcast=True), begin == 0)
    last, token = tl.full((), -HIDDEN, tl.float32), tl.full((), -1, tl.int32)
    for place in range(tl.load(settings + RUNNERS_UP)):
        last, token = _best_after(logits, last, token, team, BLOCK, SPLIT)
        tl.store(out + 2 * place + 2, token, begin == 0)
        tl.store(out + 2 * place + 3, (last - normaliser).to(tl.int32, bitcast=True), begin == 0)


@triton.jit
def _penalty(penalties, COLUMN: tl.constexpr):
    return tl.zeros((), tl.float32) if penalties is None else _float(tl.load(penalties + COLUMN))


@triton.jit
def _store(scores, tokens, values, own, mask, mask_number):
    """A token that the row's mask rules out gets -inf, whatever its value."""
    if mask is not None:
        words = tl.load(mask + (tokens >> 5), own & (mask_number > 0), -1)
        values = tl.where((words >> (tokens & 31)) & 1 != 0, values, HIDDEN)
    tl.store(scores + tokens, values, own)


@triton.jit
def _edit(logits, scores, edits, count, penalties, newest, mask, mask_number, team):
    """The `newest` token is first taken to be new, and an edit for it then overwrites that."""
    repetition = _penalty(penalties, REPETITION)
    presence, frequency = _penalty(penalties, PRESENCE), _penalty(penalties, FREQUENCY)
    is_own = (newest >= team[1]) & (newest < team[2])
    if is_own:
        score = _edited(tl.load(logits + newest), repetition, 0 - (frequency + presence))
        _store(scores, newest, score, is_own, mask, mask_number)
    tl.debug_barrier()
    for first in range(0, count, 1024):
        number = first + tl.arange(0, 1024)
        tokens = tl.load(edits + 3 * number, number < count, -1)
        divisor = _float(tl.load(edits + 3 * number + 1, number < count, 1))
        addend = _float(tl.load(edits + 3 * number + 2, number < count, 0))
        addend -= tl.where(tokens == newest, frequency + tl.where(divisor > 0, presence, 0.0), 0.0)
        divisor, own = tl.where(tokens == newest, repetition, tl.abs(divisor)), (tokens >= team[1]) & (tokens < team[2])
        _store(scores, tokens, _edited(tl.load(logits + tokens, own, 0), divisor, addend), own, mask, mask_number)


@triton.jit
def _edited(logit, divisor, addend):
    score = logit.to(tl.float32)
    return tl.where(score < 0, score * divisor, tl.div_rn(score, divisor)) + addend


@triton.jit
def _draw(scores, settings, top, rate, chosen, min_p, team, BLOCK: tl.constexpr, SPLIT: tl.constexpr):
    top_p = _float(tl.load(settings + TOP_P))
    floor = _below_top_k(scores, tl.load(settings + TOP_K), team, BLOCK, SPLIT)
    nucleus = tl.full((), -HIDDEN, tl.float32)
    if top_p < 1:
        nucleus = _mass_above(scores, floor, top, rate, team, BLOCK, SPLIT) * top_p
    least = tl.where(min_p > 0, tl.minimum(tl.log(tl.maximum(min_p, 1e-37)), 0.0), HIDDEN)
    left = tl.full((), MAX_DRAWS, tl.int32)
    while left > 0:
        peaks, owners = tl.full((BLOCK,), HIDDEN, tl.float32), tl.zeros((BLOCK,), tl.int32)
        for first in range(team[1], team[2], BLOCK):
            values, tokens = _read(scores, first, team, BLOCK)
            scaled = (values - top) * rate
            noisy = scaled - tl.log(_exponential(tokens, settings))
            better = (values > floor) & (scaled >= least) & (noisy > peaks)
            peaks, owners = tl.where(better, noisy, peaks), tl.where(better, tokens, owners)
        _, token = _winner(peaks, owners, team, SPLIT)
        floor, above = tl.load(scores + token, cache_modifier=".cg").to(tl.float32), tl.zeros((), tl.float32)
        if top_p < 1:
            above = _mass_above(scores, floor, top, rate, team, BLOCK, SPLIT)
        chosen, left = tl.where(above < nucleus, token, chosen), tl.where(above < nucleus, 0, left - 1)
    return chosen


@triton.jit
def _below_top_k(scores, wanted, team, BLOCK: tl.constexpr, SPLIT: tl.constexpr):
    low = _ordered(tl.full((), HIDDEN, tl.float32).to(tl.int32, bitcast=True))
    high = tl.where(wanted > 0, -1 - low, low)
    while low + 1 < high:
        middle, counts = (low & high) + ((low ^ high) >> 1), tl.zeros((BLOCK,), tl.int32)
        for first in range(team[1], team[2], BLOCK):
            values, _ = _read(scores, first, team, BLOCK)
            counts += (values > _float(_ordered(middle))).to(tl.int32)
        above = tl.sum(counts)
        if SPLIT > 1:
            above = tl.sum(_exchanged(0.0, above, team, SPLIT)[1])
        low, high = tl.where(above < wanted, low, middle), tl.where(above > wanted, high, middle)
    return _float(_ordered(low))


@triton.jit
def _best_after(row, last, last_token, team, BLOCK: tl.constexpr, SPLIT: tl.constexpr):
    """The greatest value that ranks below the last one, and its token."""
    peaks, owners = tl.full((BLOCK,), HIDDEN, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(team[1], team[2], BLOCK):
        values, tokens = _read(row, first, team, BLOCK)
        better = ((values < last) | ((values == last) & (tokens > last_token))) & (values > peaks)
        peaks, owners = tl.where(better, values, peaks), tl.where(better, tokens, owners)
    return _winner(peaks, owners, team, SPLIT)


@triton.jit
def _winner(peaks, owners, team, SPLIT: tl.constexpr):
    peak = tl.max(peaks)
    owner = tl.min(tl.where(peaks == peak, owners, LARGEST))
    if SPLIT > 1:
        theirs, their_owners = _exchanged(peak, owner, team, SPLIT)
        peak = tl.max(theirs)
        owner = tl.min(tl.where(theirs == peak, their_owners, LARGEST))
    return peak, owner


@triton.jit
def _mass_above(row, bound, top, rate, team, BLOCK: tl.constexpr, SPLIT: tl.constexpr):
    """NaN if any value is."""
    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(team[1], team[2], BLOCK):
        values, _ = _read(row, first, team, BLOCK)
        sums += tl.where(values <= bound, 0.0, tl.exp((values - top) * rate))
    mass = tl.sum(sums)
    if SPLIT > 1:
        mass = tl.sum(_exchanged(mass, 0, team, SPLIT)[0])
    return mass


@triton.jit
def _exchanged(number, whole, team, SPLIT: tl.constexpr):
    """Each program's float and integer. All get the same, and so take the same branches."""
    numbers, wholes = team[0], team[0].to(tl.pointer_type(tl.int32)) + SPLIT
    tl.store(numbers + tl.program_id(0) % SPLIT, number)
    tl.store(wholes + tl.program_id(0) % SPLIT, whole)
    machine.wait_for_cluster()
    every = tl.load(numbers + tl.arange(0, SPLIT), volatile=True), tl.load(wholes + tl.arange(0, SPLIT), volatile=True)
    machine.wait_for_cluster()
    return every


@triton.jit
def _read(row, first, team, BLOCK: tl.constexpr):
    tokens = tl.multiple_of(first, 16) + tl.arange(0, BLOCK)
    return tl.load(row + tokens, tokens < team[2], HIDDEN).to(tl.float32), tokens


@triton.jit
def _exponential(tokens, settings):
    bits = _mixed(_mixed(tokens ^ tl.load(settings + KEY)) ^ tl.load(settings + OTHER_KEY))
    uniform = tl.minimum((_shifted(bits, 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return tl.where(uniform < 2.0**-6, uniform * (1 + uniform * (0.5 + uniform * (1 / 3))), -tl.log(1 - uniform))


@triton.jit
def _mixed(bits):
    bits = (bits ^ _shifted(bits, SHIFT)) * MULTIPLIER
    return (bits ^ _shifted(bits, NEXT_SHIFT)) * NEXT_MULTIPLIER


@triton.jit
def _shifted(bits, BY: tl.constexpr):
    return (bits.to(tl.uint32, bitcast=True) >> BY).to(tl.int32, bitcast=True)


@triton.jit
def _ordered(bits):
    return bits ^ ((bits >> 31) & LARGEST)


@triton.jit
def _float(bits):
    return bits.to(tl.float32, bitcast=True)
