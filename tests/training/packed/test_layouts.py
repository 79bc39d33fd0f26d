from itertools import pairwise
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from nbkit.data.example import Example
from nbkit.training.packed.attention import packed_attention
from nbkit.training.packed.attention_layouts import _CALL_SCORES
from nbkit.training.packed.packing import pack
from tests.training.packed.layouts import LAYOUTS, attending_by

CPU = torch.device("cpu")
# Two token values, so that the prefix tree branches often and at every depth.
part = st.lists(st.integers(0, 1), min_size=1, max_size=8)
heads = st.sampled_from([(2, 2), (4, 2), (3, 1), (8, 1)])
quick = settings(max_examples=60, deadline=None, derandomize=True)


def pairs_of(lengths):
    return [
        Example.of([n] * prompt, [101] * chosen, [102] * rejected)
        for n, (prompt, chosen, rejected) in enumerate(lengths)
    ]


def states(row, heads, key_heads):
    torch.manual_seed(0)
    shapes = [(1, count, row.inputs["input_ids"].numel(), 4) for count in (heads, key_heads, key_heads)]
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def attend(row, *inputs):
    return packed_attention(torch.nn.Module(), *inputs, None, packed_layout=row.inputs["packed_layout"])[0]


def prefix_mask(row):
    """From the row's depths alone: a position sees itself, and the last position before it at each smaller depth."""
    depths, path = row.inputs["position_ids"][0].tolist(), []
    mask = torch.zeros(len(depths), len(depths), dtype=torch.bool)
    for position, depth in enumerate(depths):
        path = [*path[:depth], position]
        mask[position, path] = True
    return mask


@pytest.mark.parametrize("layout", LAYOUTS)
@quick
@given(st.lists(st.builds(Example.of, part, part, part), min_size=1, max_size=5), heads, st.integers(1, 20))
def test_each_layout_gives_the_outputs_and_gradients_of_one_mask_over_the_row(layout, pairs, heads, block):
    with mock.patch.multiple("nbkit.training.packed.attention_layouts", _BLOCK=block, _SHORT=0), attending_by(layout):
        row = pack(pairs, CPU, prompts=True)
        inputs = states(row, *heads)
        found = attend(row, *inputs)
    expected = scaled_dot_product_attention(*inputs, attn_mask=prefix_mask(row), enable_gqa=True).transpose(1, 2)
    torch.testing.assert_close(found, expected)
    weights = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, weights) for output in (found, expected)))


@quick
@given(st.lists(st.tuples(*[st.integers(1, 300)] * 3), min_size=1, max_size=4), heads)
def test_the_layout_taken_keeps_no_more_than_the_one_planned_for(lengths, heads):
    row = pack(pairs_of(lengths), CPU, prompts=True)

    def kept():
        """The values in queries, keys, values and outputs. Masks are kept once for all layers."""
        sizes = {}

        def note(tensor):
            if tensor.shape[-1] == 4 and tensor.is_floating_point():
                sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            attend(row, *states(row, *heads))
        return sum(sizes.values())

    taken = kept()
    with attending_by("sequences"):
        assert 0 < taken <= kept()


@quick
@given(st.lists(st.tuples(*[st.integers(1, 1200)] * 3), min_size=1, max_size=4))
def test_blocks_make_no_more_calls_than_sequences_unless_each_saves_its_cost(lengths):
    layout = pack(pairs_of(lengths), CPU, prompts=True).inputs["packed_layout"]
    shapes = layout.blocks.shapes
    saved = [layout.blocks.size * count * (longer - keys) for (_, longer), (count, keys) in pairwise(shapes)]
    assert len(shapes) <= len(layout.sequences.shapes) or min(saved) > _CALL_SCORES


@pytest.mark.parametrize(("lengths", "calls"), [((300, 100, 100), 1), ((1000, 100, 100), 2)])
def test_blocks_take_a_further_call_only_where_it_saves_much_padding(lengths, calls):
    layout = pack(pairs_of([lengths]), CPU, prompts=True).inputs["packed_layout"]
    assert (len(layout.sequences.shapes), len(layout.cheaper_blocks(32, 8).shapes)) == (1, calls)


@pytest.mark.parametrize(
    ("lengths", "heads", "by_blocks"),
    [
        ([(200, 100, 100)] * 4, (9, 3), True),
        ([(200, 100, 100)] * 4, (9, 9), False),  # the gathered keys would outweigh the sequences
        ([(200, 100, 100)] * 40, (9, 3), False),  # and here the masks would be too large
        ([(2000, 1000, 1000)], (28, 4), False),
    ],
)
def test_blocks_are_for_short_pairs(lengths, heads, by_blocks):
    assert bool(pack(pairs_of(lengths), CPU, prompts=True).inputs["packed_layout"].cheaper_blocks(*heads)) == by_blocks


def test_a_long_pair_does_not_even_list_its_blocks():
    assert pack(pairs_of([(20_000, 5_000, 5_000)]), CPU, prompts=True).inputs["packed_layout"].blocks is None


def test_blocks_that_are_not_taken_leave_nothing_quadratic_on_the_device():
    row = pack(pairs_of([(2000, 1000, 1000)]), CPU, prompts=True)
    attend(row, *states(row, 2, 2))
    sizes = [
        value.numel() for value in vars(row.inputs["packed_layout"].blocks).values() if isinstance(value, torch.Tensor)
    ]
    assert max(sizes) < 1.1 * row.inputs["input_ids"].numel()
