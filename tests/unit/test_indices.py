"""Index arithmetic keeps its value however it is simplified, and its bounds hold."""

import itertools
import math

from hypothesis import given, settings
from hypothesis import strategies as st

from anychip.core.shapes import Product, parts
from anychip.kernels.loops.indices import Index, Loop, flatten, is_dense, unflatten

N = Product(1, ("n",))
DIMS = st.sampled_from([1, 2, 3, 4, 6, 12, N, N * 2])


def value(index, counters, n):
    def of(atom):
        if atom is None or isinstance(atom, Loop):
            return counters.get(atom, 1)
        return divmod(value(atom.numerator, counters, n), size(atom.divisor, n))[atom.remainder]

    return sum(factor * n ** len(names) * of(atom) for (atom, names), factor in index.terms.items())


def size(dim, n):
    return parts(dim)[0] * n ** len(parts(dim)[1])


def turns(loops, n):
    for each in itertools.product(*(range(size(loop.extent, n)) for loop in loops)):
        yield dict(zip(loops, each, strict=True))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(DIMS, DIMS), min_size=1, max_size=2), st.integers(0, 7), st.lists(DIMS, max_size=3), st.data()
)
def test_quotients_and_remainders_keep_their_values(terms, start, divisors, data):
    loops = [Loop((number,), extent) for number, (extent, _) in enumerate(terms)]
    index = first = sum((Index.of(loop) * step for loop, (_, step) in zip(loops, terms, strict=True)), Index.of(start))
    steps = [(divisor, data.draw(st.booleans())) for divisor in divisors]
    for divisor, remainder in steps:
        index = index % divisor if remainder else index // divisor
    for n in (1, 5):
        for counters in turns(loops, n):
            expected = value(first, counters, n)
            for divisor, remainder in steps:
                expected = divmod(expected, size(divisor, n))[remainder]
            assert value(index, counters, n) == expected
            assert value(index.bound(-1), {}, n) <= expected <= value(index.bound(1), {}, n)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(DIMS, min_size=1, max_size=4))
def test_flattening_undoes_unflattening(shape):
    position = Index.of(Loop((0,), math.prod(shape)))
    again = flatten(unflatten(position, shape), shape)
    assert all(value(again, counters, 3) == value(position, counters, 3) for counters in turns(position.atoms, 3))


def test_a_reshape_that_splits_no_loop_needs_no_division():
    i, j = Index.of(Loop((0,), N)), Index.of(Loop((1,), 6))
    assert unflatten(i * 6 + j, (N, 6)) == [i, j]
    assert is_dense(j * N + i, N * 6) and not is_dense(i * 12 + j, N * 6) and not is_dense(j, N * 6)
