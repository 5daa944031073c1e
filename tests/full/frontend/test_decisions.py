"""Models that decide by their tensors' values: what they compute, and how their calls fail."""

import pytest
import torch
from cases import decisions
from helpers.harness import CPU, Lambda, assert_agrees, assert_same, dynamic, kernels
from torch import nn, randn
from torch._higher_order_ops import scan

import anychip
from anychip.frontend.decompositions import detection


@pytest.mark.parametrize("name", decisions.CASES)
def test_case(name, vulkan):
    torch.manual_seed(0)
    case = decisions.CASES[name]()
    artifact = assert_agrees(case.module, case.args, None, case.dynamic_shapes, case.other_args, (CPU, "vulkan"))
    assert not artifact.main.module("vulkan").no_plan
    assert ("vector.matmul" in kernels(artifact)) == hasattr(case.module, "linear")


def loaded(function, *args, axes=None, **options):
    return anychip.load(anychip.compile(Lambda(function), args, None, axes and dynamic(*axes), CPU, **options))


def test_a_clock_in_a_loop_stays_wide_in_16_bits():
    def run(x):
        return scan(lambda time, row: (time + 0.01, row * time.sin()), torch.zeros(()), x)[1]

    x = randn(3000, 8)
    assert_same(loaded(run, randn(5, 8), axes=[(0,)], dtype="f16")(x), run(x).half())


def test_an_index_out_of_range_ends_a_loop_that_would_never_end():
    def first_zero(x):
        return torch.while_loop(lambda i: x.index_select(0, i[None])[0] != 0, lambda i: (i + 1,), (torch.tensor(0),))

    model = loaded(first_zero, torch.tensor([3, 1, 0, 2]))
    with pytest.raises(anychip.InputError, match="outside 0 <= index < 4"):
        model(torch.ones(4, dtype=torch.long))
    assert model(torch.tensor([1, 0, 1, 1]))[0] == 1


def test_a_side_that_is_not_taken_raises_no_fault():
    def run(x, i):
        return torch.cond(i[0] < 4, lambda: x.index_select(0, i), lambda: x[:1] * 0, ())

    model = loaded(run, torch.arange(4.0), torch.tensor([2]))
    assert [model(torch.arange(4.0), torch.tensor([i])).item() for i in (3, 9)] == [3, 0]
    with pytest.raises(anychip.InputError, match="outside 0 <= index < 4"):
        model(torch.arange(4.0), torch.tensor([-7]))


@pytest.mark.parametrize("side", [-1, 2**18, 2**21, 2**32, 2**62])
def test_a_size_that_cannot_be_had_is_an_error_and_the_state_stays(side):
    def run(x, n, memory):
        memory.running_mean += 1
        return x.new_ones(n.item(), n.item()).cumsum(0), memory.running_mean * 1

    module = Lambda(run, memory=nn.BatchNorm1d(1))
    model = anychip.load(anychip.compile(module, (randn(1), torch.tensor(3)), targets=CPU))
    with pytest.raises(anychip.DeviceError if side == 2**18 else anychip.InputError, match=r"values|memory"):
        model(randn(1), torch.tensor(side))
    assert [x.tolist() for x in model(randn(1), torch.tensor(2))] == [[[1, 1], [2, 2]], [1]]


def test_selections_that_do_not_fit_together_are_errors():
    def run(x, y):
        z = x.clone()
        z[x > 0] = y[y > 0]
        return z, x[x > 0] + y[y > 0]

    model, x = loaded(run, randn(4).abs(), randn(4).abs()), torch.tensor([1.0, -1, 2, -1])
    assert [part.tolist() for part in model(x, -x)] == [[1, -1, 1, -1], [2, 3]]
    for y in (torch.ones(4), -torch.ones(4)):
        with pytest.raises(anychip.InputError):
            model(x, y)


def test_an_empty_selection_is_not_indexed():
    model = loaded(lambda x, i: x[x > 0][i], randn(4).abs(), torch.tensor([0]))
    with pytest.raises(anychip.InputError, match="empty tensor is indexed"):
        model(-torch.ones(4), torch.tensor([0]))


@pytest.mark.parametrize(("squeezes", "admitted"), [(False, True), (True, False)])
def test_an_inner_axis_may_shrink_to_one_unless_the_model_minds(squeezes, admitted):
    def run(x, layers):
        return layers(x).squeeze() if squeezes else layers(x).transpose(1, 2).flatten(1)

    module = Lambda(run, layers=nn.Sequential(nn.Conv1d(3, 8, 3, 2), nn.ReLU(), nn.Conv1d(8, 8, 3, 2)))
    model, x = anychip.load(anychip.compile(module, (randn(2, 3, 30),), None, dynamic((2,)), CPU)), randn(2, 3, 8)
    if admitted:
        assert_same(model(x), module(x).detach())
    else:
        with pytest.raises(anychip.InputError):
            model(x)


class Averaged(nn.Module):
    def forward(self, x):
        return x[x > 0].sum() / len(x), torch.arange(len(x[x > 0]))


def test_len_keeps_a_size_dynamic():
    assert_agrees(Averaged(), (randn(5),), None, ({0: torch.export.Dim.DYNAMIC},), [(randn(9),)])
    assert "len" not in globals()


def greedy(boxes, scores, groups, limit):
    kept = []
    for n in scores.argsort(descending=True, stable=True).tolist():
        others = boxes[[other for other in kept if groups[other] == groups[n]]]
        shared = (
            (torch.minimum(others[:, 2:], boxes[n, 2:]) - torch.maximum(others[:, :2], boxes[n, :2])).relu().prod(1)
        )
        areas = (others[:, 2:] - others[:, :2]).prod(1) + (boxes[n, 2:] - boxes[n, :2]).prod()
        kept += [n] * (not (shared / (areas - shared) > limit).any())
    return kept


def test_suppression_is_greedy_across_tiles():
    def given(count):
        corners = torch.randint(40, (count, 2)).float()
        return (
            torch.cat([corners, corners + torch.randint(5, 15, (count, 2))], 1),
            randn(count),
            torch.randint(2, (count,)),
        )

    def run(boxes, scores, groups):
        chosen = scores > -1
        return detection.batched_nms(boxes[chosen], scores[chosen], groups[chosen], 0.31)

    model = loaded(run, *given(9), axes=[(0,)] * 3)
    for count, shift in [(1, 9), (5, -9), (256, 9), (900, 0)]:
        boxes, scores, groups = given(count)
        chosen = (scores := scores + shift) > -1
        assert model(boxes, scores, groups).tolist() == greedy(boxes[chosen], scores[chosen], groups[chosen], 0.31)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x * 2 if x.shape == (24, 24) else x + 0, (24, 24)),
        (lambda x: x.clamp(max=5) if x.shape[0] % 4 == 0 else x + 0, (8, 6)),
        (lambda x: x * 2 if x.shape[0] // 3 == 1 and x.shape[1] == 9 else x + 0, (3, 9)),
    ],
)
def test_a_size_that_the_model_asks_about_stays_refused(function, shape):
    with pytest.raises(anychip.InputError, match="where"):
        loaded(function, randn(7, 6), axes=[(0, 1)])(torch.ones(shape))


def test_a_scan_carries_the_result_of_a_branch(vulkan):
    def run(x, rows):
        def step(carried, row):
            total = carried + row
            return torch.cond(row[0] > 0, lambda v: v * x, lambda v: v - x, (total,)), -total

        return scan(step, x.clone(), rows)

    first, *others = [(randn(n, 4), randn(3, 4)) for n in (6, 2, 30)]
    assert_agrees(Lambda(run), first, None, dynamic((0,), ()), others, (CPU, "vulkan"))


def test_a_selection_from_selected_rows():
    def positive(x):
        rows = x[x[:, 0] > 0]
        return rows[rows > 0]

    assert_agrees(Lambda(positive), (randn(6, 4),), None, dynamic((0,)), [(randn(40, 4),), (-torch.ones(3, 4),)])


@pytest.mark.parametrize("in_place", [True, False])
def test_a_body_that_changes_a_buffer_is_told_what_to_do(in_place):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.count = nn.Buffer(torch.zeros(4))

        def counted(self, x):
            if in_place:
                self.count.add_(1)
            else:
                self.count = self.count + 1
            return x + self.count

        def forward(self, x):
            return torch.cond(x.sum() > 0, self.counted, lambda x: x * 2, (x,))

    with pytest.raises(anychip.CompileError, match=r"it changes a buffer\.\nReturn the new value"):
        anychip.compile(Counting(), torch.ones(4), targets=CPU)


def test_a_fixed_bound_after_a_batch_axis():
    module = Lambda(lambda x, linear: (linear(x[:, :10]), x[:, -10:] * 2), linear=nn.Linear(4, 4))
    assert_agrees(module, (randn(2, 6, 4),), None, dynamic((1,)), [(randn(2, n, 4),) for n in (2, 10, 11, 50)])


@pytest.mark.parametrize(
    ("function", "selected"),
    [
        (lambda x: x[(x[:, 0] > 0).nonzero().squeeze()].mean(0), 1),
        (lambda x: x[x[:, 0] > 0].squeeze(0).sum(0), 1),
        (lambda x: x * (12 // x[x[:, 0] > 0].shape[0]), 0),
        (lambda x: x * (12 % x[x[:, 0] > 0].shape[0]), 0),
        (lambda x: x * (1 / x[x[:, 0] > 0].shape[0]), 0),
    ],
)
def test_a_count_that_the_trace_does_not_cover_is_an_error(function, selected):
    def given(count):
        return randn(6, 8).abs() * torch.where(torch.arange(6) < count, 1, -1)[:, None]

    model, x = loaded(function, given(3)), given(5)
    assert_same(model(x), function(x))
    with pytest.raises(anychip.InputError):
        model(given(selected))


def test_pytorchs_own_questions_about_a_selection_get_answers():
    def run(x):
        kept = x[x[:, 0] > -1]
        return kept.logsumexp(0), torch.nn.functional.scaled_dot_product_attention(x[None], kept[None], kept[None])

    assert_agrees(Lambda(run), (randn(16, 8),), other_args=[(randn(16, 8),)])


def test_a_loop_converges_in_16_bits():
    def run(x):
        return torch.while_loop(lambda y: (y * y - x).abs().max() > 1e-2, lambda y: ((y + x / y) / 2,), (x.clone(),))[0]

    x = torch.rand(8) + 1
    torch.testing.assert_close(loaded(run, x, dtype="f16")(x).float(), x.sqrt(), atol=1e-2, rtol=0)


def test_a_bound_after_a_mask_of_two_axes_is_not_clipped_to_another_axis():
    mask = [[True, False], [True, True]]
    module = Lambda(lambda x: x.permute(2, 3, 0, 1)[mask, :, :4].sum(0))
    assert_agrees(module, (randn(6, 9, 2, 2),), None, dynamic((0, 1)), [(randn(3, 9, 2, 2),)])


def test_a_list_of_places_is_limited_like_any_other_size():
    model = loaded(lambda x, n: x.nonzero_static(size=n.item()), randn(4), torch.tensor(3))
    with pytest.raises(anychip.InputError, match="too large"):
        model(randn(4), torch.tensor(2**62))
