"""What a step's graph hands to its kernels. The driver runs nothing, and its memory is the host's."""

import ctypes
import json

import numpy as np
from helpers.fake_cuda import in_a_process, watch, with_driver

import anychip
from anychip.core import paging
from anychip.core.paging import Pages, SamplingRow, SequenceChunk
from anychip.runtime.replay.steps import padded_sizes


def test_kernels_find_each_steps_arrays_and_the_last_ones_choices(tmp_path):
    from cases import language_models

    model = language_models.build("llama", num_hidden_layers=1, head_dim=32)
    artifact = anychip.compile(model, targets="cuda:sm_90,rocm:gfx942", dtype="bf16")
    for module in artifact.step().modules:
        assert all(site.kernel for site in module.sites) and not module.notes
    artifact.save(tmp_path / "model.anychip")
    assert json.loads(in_a_process(with_driver(tmp_path), __file__)) == [1, 2, 2, 1, 2]


def words(address, count):
    return np.frombuffer((ctypes.c_int32 * count).from_address(address), np.int32)


def attention_launches() -> list:
    llm = anychip.LLM("model.anychip", "cuda", check=False)
    assert 0.6 < llm.stats().pages * llm.page_bytes / 2**22 < 0.9  # of what the driver says is free
    stepper, counts, caches = llm._engine._stepper, [], set()

    def addresses(kernel):
        return [places for name, _, places, *_ in seen if name.startswith(f"triton_{kernel}")]

    def choose(launch):
        if launch.kernel.startswith("triton_sampling"):
            words(launch.addresses[7], paging.CHOICE)[0] = 100 + len(counts)

    seen = watch(llm.artifact, llm.artifact.step(), choose)
    edited = SamplingRow(0.5, edits=paging.logit_edits(range(2000), 2, 3))
    lone, long = (
        [SequenceChunk([7], 20, [Pages([3, 4])], 1), SequenceChunk([-1], 0, [Pages([9])], 1)],
        [SequenceChunk(range(200), 0, [Pages(range(10, 23))], 1)],
    )
    for runs, rows in [
        (lone, [SamplingRow()] * 2),
        (long, [edited]),
        (lone + long * 9, [edited] * 11),
        (lone, [edited] * 2),
        (long, [SamplingRow()]),
    ]:
        seen.clear()
        ticket = stepper.start(batch := paging.make_batch(runs, rows))
        (store,), (sample,), attentions = addresses("store_pages"), addresses("sampling"), addresses("paged_attention")
        given = [*zip(store[2:5], (batch.positions, batch.starts, batch.table), strict=True)]
        given += [
            (attentions[0][5], batch.spans),
            (sample[1], batch.settings),
            *[(sample[2], batch.edits)] * (edited is rows[0]),
        ]
        for address, array in given:
            assert np.array_equal(words(address, array.size), array.ravel())
        assert not words(store[3], padded_sizes(batch)[0])[len(batch.tokens) :].any()  # padding goes to page 0
        caches |= {store[5], attentions[0][1]}
        assert ticket()[0, 0] == words(stepper._replayer._previous_address, 1)[0] == 100 + len(counts)
        counts.append(len(attentions))
        assert not addresses("store_codes") + addresses("fp8_decode") and len(addresses("join_parts")) == 1
    assert caches == {stepper._replayer._lasting["caches.0"]}
    seen.clear()
    finish = stepper.begin(paging.with_mask_numbers(paging.make_batch(lone, [SamplingRow()] * 2), [False, True]))
    assert addresses("paged_attention") and not addresses("sampling")
    seen.clear()
    finish(mask := np.arange(paging.mask_words(stepper.vocabulary), dtype=np.int32))()
    (sample,) = addresses("sampling")
    assert len(seen) == 1 and np.array_equal(words(sample[5], len(mask)), mask) and [*words(sample[6], 2)] == [0, 1]
    stepper.allocate([30])
    stepper.plant_kv_caches({"caches.0": np.ones((31, 2, 2, paging.PAGE, 32))})
    stepper.start(paging.make_batch(lone, [SamplingRow()] * 2))()
    assert (words(addresses("paged_attention")[-1][1], 9) == 0x3F803F80).all()  # ones in bf16
    assert (stepper.read_kv_caches()["caches.0"] == 1).all()
    stepper.use_fp8(True)
    stepper.allocate([30])
    seen.clear()
    stepper.start(paging.make_batch(lone, [SamplingRow()] * 2))()
    launched = [len(addresses(name)) for name in ("store_codes", "fp8_decode", "join_parts", "store_pages", "paged")]
    assert launched == [1, 1, 1, 0, 0]
    llm.close()
    with anychip.LLM("model.anychip", "cuda", check=False) as llm:
        llm._engine._stepper._replayer = (
            None  # as for a module that cannot be replayed: IREE launches, on another thread
        )
        assert len(llm.generate([5, 6, 7], max_tokens=3)[0].token_ids) == 3
    return counts


if __name__ == "__main__":
    print(json.dumps(attention_launches()))
