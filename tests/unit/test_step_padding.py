"""The sizes that a step is padded to, so that few graphs serve all batches."""

import numpy as np

from anychip.core import paging
from anychip.core.paging import Pages, SamplingRow, SequenceChunk
from anychip.runtime.replay.steps import padded_sizes


def test_padding_keeps_long_spans_apart_from_lone_tokens():
    shapes = set()
    for lone in range(1, 300, 7):
        for long in (0, 2, 64, 65, 1000):
            runs = [SequenceChunk([0], 0, [Pages([1])], 1)] * lone + [
                SequenceChunk([0] * long, 0, [Pages([1])], 0)
            ] * bool(long)
            shapes.add(sizes := padded_sizes(batch := paging.make_batch(runs, [SamplingRow()] * lone)))
            assert np.all(np.array(sizes) >= [len(batch.tokens), len(batch.spans), lone])
            assert (sizes[0] > sizes[1]) == bool(long)
    assert len(shapes) < 80


def test_a_span_may_have_many_rows():
    assert padded_sizes(paging.make_batch([SequenceChunk([0] * 70, 0, [Pages([1])], 70)], []))[2] >= 70


def test_a_large_batch_is_padded_little():
    for count in range(600, 2048, 37):
        sizes = padded_sizes(paging.make_batch([SequenceChunk([0], 0, [Pages([1])], 1)] * count, []))
        assert count <= min(sizes) == max(sizes) <= 1.125 * count
