import json

import yaml
from hypothesis import given
from hypothesis import strategies as some

from optimizer import InputError
from optimizer.pipeline.caching.keys import Fingerprinter
from optimizer.pipeline.planning.dag import plan_steps
from optimizer.recipe.parse import read_recipe
from optimizer.runtime import digests
from tests.support.checks import seeded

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
        return [digests.of_value(Fingerprinter(recipe).fingerprint(step, {})) for step in plan_steps(recipe).values()]

    respelt = second | {"id": name, "method": second["method"].upper(), "timeout": 5}
    assert (keys(first, {}) == keys(respelt, {"metrics": {"cosine": {"min": limit}}})) == (first == second)
