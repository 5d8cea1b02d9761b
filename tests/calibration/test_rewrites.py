import numpy as np
import pytest

from calibration import half
from calibration.rewrites import channels_last, fusable, one_token, whole_rows
from tests.support import graphs
from tests.support.checks import count, on_one_token, rewrite_error
from tests.support.models import Bench


@pytest.mark.parametrize("lowering", ["fp32", "fp16", "int8"])
def test_the_layers_after_the_last_attention_compute_one_token(lowering):
    model = graphs.loaded(graphs.transformer())
    if lowering == "int8":
        quantizer = Bench(graphs.transformer(), graphs.tokens).quantizer("tensorrt")
        model = quantizer.finish(quantizer.chosen)[0]
    model = half.convert(model)[0] if lowering == "fp16" else model
    narrow = one_token.narrow(model)
    assert on_one_token(narrow) == ["out1", "up1", "down1"]
    assert rewrite_error(model, narrow) < 1e-4


@pytest.mark.parametrize("token", [0, 3, -1])
def test_a_token_is_picked_no_earlier_than_where_others_are_read(token):
    net = graphs.Net()
    shared = net.linear(net.input("x", ["batch", 5, 8]), 8, 8, "shared")
    placed = net.op("Add", net.linear(shared, 8, 8, "own"), net.normal(1, 5, 8))
    model = graphs.loaded(net.model(y=net.op("Gather", placed, token, axis=1), z=net.op("Relu", shared)))
    narrow = one_token.narrow(model)
    assert on_one_token(narrow) == ["own"]
    assert rewrite_error(model, narrow, {"x": net.normal(3, 5, 8).astype("f")}) < 1e-6


def test_no_token_is_picked_before_a_layer_that_mixes_them():
    net = graphs.Net()
    mixed = net.op("Softmax", net.linear(net.input("x", ["batch", 5, 8]), 8, 8), axis=1)
    assert one_token.narrow(graphs.loaded(net.model(y=net.op("Gather", mixed, 0, axis=1)))) is None


@pytest.mark.parametrize(("start", "left"), [(0, 0), (-4, 1)])
def test_a_mask_that_is_indexed_in_order_is_read_whole(start, left):
    net = graphs.Net()
    places = [
        net.op("Unsqueeze", net.op("Expand", net.op("Unsqueeze", net.op("Range", *span, 1), axes), [4, 1, 1, 6]), [-1])
        for span, axes in (((start, start + 4), [1, 2, 3]), ((0, 6), [0, 1, 2]))
    ]
    proto = net.model(y=net.op("GatherND", net.input("x", [4, 6]), net.op("Concat", *places, axis=-1)))
    rewritten = fusable.rewrite(graphs.loaded(proto))
    assert count(rewritten, "GatherND") == left
    assert rewrite_error(graphs.loaded(proto), rewritten, {"x": net.normal(4, 6).astype("f")}) == 0


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("shape", "left"), [((1, 4, 1, 1), 0), ((4, 1, 1), 0), ((4,), 1), ((1, 4, 4, 1), 1)])
def test_only_a_number_for_each_channel_joins_a_convolutions_bias(shape, left, biased):
    net = graphs.Net()
    bias = [net.normal(4)] if biased else []
    x = net.op("Conv", net.input("x", ["batch", 3, 4, 4]), net.normal(4, 3, 1, 1), *bias)
    model = net.model(y=net.op("Relu", net.op("Add", x, net.normal(*shape))))
    changed = fusable.rewrite(graphs.loaded(model))
    assert count(changed, "Add") == left
    assert rewrite_error(graphs.loaded(model), changed, graphs.images(2, 0, (3, 4, 4))) < 1e-6


@pytest.mark.parametrize(("top", "fused"), [(6.0, 1), (5.0, 0)])
def test_a_spelt_out_hard_swish_joins_its_convolution(top, fused):
    net = graphs.Net()
    shifted = net.op("Add", net.conv(net.input("x", ["batch", 3, 16, 16]), 3, 4), [0.7])
    model = net.model(
        y=net.op("Div", net.op("Mul", shifted, net.op("Clip", net.op("Add", shifted, 3.0), 0.0, top)), 6.0)
    )
    changed = fusable.rewrite(graphs.loaded(model))
    assert (count(changed, "HardSigmoid"), count(changed, "Add")) == (fused, 1 - fused)
    assert rewrite_error(graphs.loaded(model), changed, graphs.images(2, 0)) < 1e-6


@pytest.mark.parametrize(
    ("shape", "order", "transposes"),
    [
        ([0, 3, 4, 6, 8], [0, 1, 3, 4, 2], 2),
        ([0, 3, 4, 6, 8], [0, 3, 4, 1, 2], 2),
        # A shuffle of channels, and a Reshape that also cuts the rows anew.
        ([0, 3, 4, 6, 8], [0, 2, 1, 3, 4], 1),
        ([0, 3, 4, 8, 6], [0, 1, 3, 4, 2], 1),
    ],
)
def test_a_head_moves_its_channels_last_before_it_splits_them(shape, order, transposes):
    net = graphs.Net()
    split = net.op("Reshape", net.conv(net.input("x", [2, 3, 6, 8]), 3, 12), np.array(shape))
    model = graphs.loaded(net.model(y=net.op("Transpose", split, perm=order)))
    moved = channels_last.rewrite(model.clone())
    assert count(moved, "Transpose") == transposes
    assert rewrite_error(model, moved, {"x": net.normal(2, 3, 6, 8).astype("f")}) < 1e-6


@pytest.mark.parametrize(
    ("head", "splits"),
    [
        ({}, 0),
        ({"widths": (1, 3, 8)}, 0),
        ({"order": (1, 0, 2)}, 1),
        ({"order": (0, 1)}, 1),
        ({"factor": "part0"}, 1),
        ({"shape": (2, 12, 2), "axis": 1}, 1),
        ({"shape": ("batch", 6, 12)}, 1),
        ({"widths": (5, 5, 2)}, 1),
        ({"shape": (2, 6, 300), "widths": (2, 2, 296)}, 1),
    ],
)
def test_a_few_columns_of_short_rows_are_decoded_without_a_split(head, splits):
    model = graphs.loaded(graphs.split_head(**head))
    changed = whole_rows.rewrite(model.clone())
    assert count(changed, "Split") == splits
    rows = np.random.default_rng(0).uniform(1, 2, (2, *head.get("shape", (2, 6, 12))[1:]))
    assert rewrite_error(model, changed, {"x": rows.astype("f")}) == 0
