import functools

import numpy as np
import onnx
import onnx_ir as ir
from hypothesis import given
from hypothesis import strategies as some

from calibration import half
from calibration.graphs.session import Session
from calibration.quantize import int8
from calibration.quantize.schemes import SCHEMES
from calibration.rewrites import widen
from calibration.statistics import Statistics
from calibration.statistics.collect import collect
from calibration.statistics.histogram import LogHistogram
from optimizer.core.tensors.comparison import distance
from optimizer.runtime import digests
from tests.support import graphs
from tests.support.checks import seeded


@seeded(200)
@given(seed=some.integers(0, 999), powers=some.lists(some.integers(-30, 30), min_size=1, max_size=5))
def test_merged_histograms_equal_the_histogram_of_everything(seed, powers):
    random = np.random.default_rng(seed)
    parts = [(random.standard_normal((20, 3)) * 10.0**power * (power % 7 > 0)).astype(np.float32) for power in powers]
    whole, merged = LogHistogram.empty(3), LogHistogram.empty(3)
    whole.add(np.concatenate(parts))
    for index in random.permutation(len(parts)):
        (part := LogHistogram.empty(3)).add(parts[index])
        merged.merge(part)
    assert (merged.top, merged.counts.tolist()) == (whole.top, whole.counts.tolist())


def random_graph(seed, kinds):
    net = graphs.Net(seed)
    made = [net.conv(net.input("x", ["batch", 3, 8, 8]), 3, 16)]
    for kind in kinds:
        a, b = made[-1], made[net.random.integers(len(made))]
        builders = {
            "Conv": functools.partial(net.conv, a, 16, 16, gains=net.random.uniform(0.3, 2, 16)),
            "depthwise": functools.partial(net.conv, a, 16, 16, group=16),
            "Add": functools.partial(net.op, "Add", a, b),
            "gate": lambda a=a, b=b: net.op("Mul", a, net.op("Sigmoid", b)),
            "Concat": lambda a=a, b=b: net.conv(net.op("Concat", a, b, axis=1), 32, 16, 1),
            "MaxPool": functools.partial(net.op, "MaxPool", a, kernel_shape=[3, 3], pads=[1] * 4),
            "MatMul": functools.partial(net.linear, a, 8, 8),
            "Clip": functools.partial(net.op, "Clip", a, 0.0, 6.0),
            "huge": lambda a=a: net.op("Mul", net.op("Mul", a, 3e4), 1 / 3e4),
        }
        made.append(builders.get(kind, functools.partial(net.op, kind, a))())
    return graphs.loaded(net.model(y=made[-1], z=made[net.random.integers(len(made) - 1)]))


KINDS = ["Conv", "depthwise", "Add", "gate", "Concat", "MaxPool", "MatMul", "Clip", "huge", "Relu", "HardSwish"]


@seeded(60)
@given(seed=some.integers(0, 999), kinds=some.lists(some.sampled_from(KINDS), min_size=1, max_size=7))
def test_random_graphs_stay_valid_and_close_in_int8_and_fp16(tmp_path, seed, kinds):
    model, samples = random_graph(seed, kinds), graphs.images(64, seed, (3, 8, 8))
    needs, expected = int8.needs(model) | half.needs(model), Session(model).run(samples)
    statistics, merged = collect(model, needs, graphs.batched(samples)), Statistics()
    for shard in range(3):
        collect(model, needs, graphs.batched(samples), shard=(shard, 3)).save(tmp_path / f"{shard}.npz", partial=True)
        merged.merge(Statistics.load(tmp_path / f"{shard}.npz"))
    for name, found in (("whole", statistics), ("merged", merged)):
        found.save(tmp_path / f"{name}.npz")
    assert digests.of_file(tmp_path / "whole.npz") == digests.of_file(tmp_path / "merged.npz")
    converted = [(half.convert(model, peaks=statistics.peaks())[0], 0.01)]
    for scheme in ("cpu", "tensorrt"):
        quantizer = int8.Quantizer(model, statistics, SCHEMES[scheme], int8.Int8Settings())
        converted.append((quantizer.finish(quantizer.chosen)[0], 0.15))
    for result, tolerance in converted:
        onnx.checker.check_model(ir.to_proto(result), full_check=True)
        session = Session(widen.widen(result, keep_rounding=True), simulate=True, optimize=False)
        assert distance(expected, session.run(samples)) < tolerance
