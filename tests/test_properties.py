import functools
import json

import graphs
import numpy as np
import onnx
import onnx_ir as ir
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as some

from calibration import half, int8, widen
from calibration.collect import collect
from calibration.histogram import Histogram
from calibration.schemes import SCHEMES
from calibration.session import Session
from calibration.statistics import Statistics
from optimizer import InputError, digests, metrics
from optimizer.pipeline.dag import plan_steps
from optimizer.pipeline.keys import Keys
from optimizer.recipe.parse import read_recipe


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


WORDS = "build int8 fp16 parity calibrate select shapes package regression id needs target metrics top1 min max_drop"
WORDS += " profiles data npz random validation calibration tensorrt method budget x ${x} 1% custom function slices"
VALUES = some.recursive(
    some.none()
    | some.booleans()
    | some.integers(-2, 99)
    | some.floats()
    | some.sampled_from(WORDS.split())
    | some.text(max_size=4),
    lambda inner: (
        some.lists(inner, max_size=3) | some.dictionaries(some.sampled_from(WORDS.split()), inner, max_size=2)
    ),
    max_leaves=8,
)


@seeded(600)
@given(
    key=some.sampled_from(["passes"] * 4 + ["data", "target", "vars", "name", "version"]),
    value=VALUES,
    name=some.sampled_from(WORDS.split()[:9]),
)
def test_any_recipe_is_planned_or_refused_with_its_place(isolated, key, value, name):
    value = ["calibrate", "build", {name: value}] if key == "passes" else value
    isolated.path.write_text(yaml.safe_dump(yaml.safe_load(isolated.write().path.read_text()) | {key: value}))
    try:
        assert plan_steps(read_recipe(isolated.path))
    except InputError as error:
        assert str(error).startswith(f"{isolated.path}:")


OPTIONS = some.fixed_dictionaries(
    {
        "method": some.sampled_from(["mse", "minmax"]),
        "equalize": some.booleans(),
        "exclude": some.lists(some.sampled_from("ab"), max_size=1),
    }
)


@seeded(60)
@given(
    first=OPTIONS, second=OPTIONS, name=some.sampled_from(["one", "two"]), limit=some.floats(0, 1), flow=some.booleans()
)
def test_a_key_follows_the_options_and_not_their_spelling_ids_or_thresholds(isolated, first, second, name, limit, flow):
    def keys(options, gate):
        passes = ["calibrate", {"int8": options}, "build", {"parity": gate}]
        written = yaml.safe_load(isolated.write(json.dumps(passes)).path.read_text())
        isolated.path.write_text(yaml.safe_dump(written, default_flow_style=flow and bool(gate), sort_keys=bool(gate)))
        recipe = read_recipe(isolated.path)
        return [digests.of_value(Keys(recipe).fingerprint(step, {})) for step in plan_steps(recipe).values()]

    respelt = second | {"id": name, "method": second["method"].upper(), "timeout": 5}
    assert (keys(first, {}) == keys(respelt, {"metrics": {"cosine": {"min": limit}}})) == (first == second)


@seeded(200)
@given(seed=some.integers(0, 999), powers=some.lists(some.integers(-30, 30), min_size=1, max_size=5))
def test_merged_histograms_equal_the_histogram_of_everything(seed, powers):
    random = np.random.default_rng(seed)
    parts = [(random.standard_normal((20, 3)) * 10.0**power * (power % 7 > 0)).astype(np.float32) for power in powers]
    whole, merged = Histogram.empty(3), Histogram.empty(3)
    whole.add(np.concatenate(parts), axis=1)
    for index in random.permutation(len(parts)):
        (part := Histogram.empty(3)).add(parts[index], axis=1)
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
        quantizer = int8.Quantizer(model, statistics, SCHEMES[scheme], int8.Settings())
        converted.append((quantizer.finish(quantizer.chosen)[0], 0.15))
    for result, tolerance in converted:
        onnx.checker.check_model(ir.to_proto(result), full_check=True)
        session = Session(widen.widen(result, keep_rounding=True), simulate=True, optimize=False)
        assert metrics.distance(expected, session.run(samples)) < tolerance
