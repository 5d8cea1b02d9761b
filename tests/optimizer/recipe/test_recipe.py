import json

import jsonschema
import pytest
import yaml

from optimizer import InputError
from optimizer.pipeline.planning.dag import plan_steps
from optimizer.recipe.parse import read_recipe
from optimizer.recipe.schema import json_schema
from tests.support.project import ROOT

HEAD = "model: model.onnx\ndata:\n  calibration: {npz: calibration.npz}\n  validation: {npz: validation.npz}\n"


def steps(project, text, **options):
    return plan_steps(read_recipe(project.file("recipe.yaml", HEAD + text), **options))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "passes:\n  - calibrate\n  - int8:\n      metod: mse\n",
            r"recipe.yaml:8: passes\[1\].int8.metod .* `method`\?",
        ),
        ("passes:\n  - biuld\n", r"recipe.yaml:6: .* Did you mean `build`\?"),
        ("passes:\n  - int8: {method: mes}\n", "Did you mean `mse`"),
        ("target: tensort\n", "recipe.yaml:5: .*`tensorrt`"),
        ("name: a\nname: b\n", "recipe.yaml:6: `name` is already given on line 5"),
        ("passes:\n  - fp16: {needs: build}\n  - build\n", "cycle"),
        ("passes:\n  - build: {needs: nothing}\n", "no entry has the id `nothing`"),
        ("passes:\n  - int8\n  - build\n", "Put `calibrate` before it"),
        ("passes:\n  - simplify\n", "builds no engine"),
        (
            "passes:\n  - fp16\n  - simplify: {needs: export}\n  - build: {needs: [fp16, simplify]}\n",
            "both give its model",
        ),
        ("passes:\n  - build: {id: a}\n  - build: {id: a}\n", "already taken"),
        ("name: ${nmae}\nvars: {name: x}\n", "Did you mean `name`"),
        ("name: ${env:OPTIMIZE_TEST_UNSET}\n", "is not set"),
        ("passes:\n\t- build\n", "recipe.yaml:6: this is not valid YAML"),
        ("passes:\n  - build\n  - parity: {metrics: {top1: {min: 0.5}}}\n", "top1 needs labels"),
        ("version: 2\n", "version"),
        ("version: '1'\n", "Remove its quotes"),
        (
            "vars:\n  a: &a [x, x, x, x]\n"
            + "".join(f"  {b}: &{b} [{f'*{a}, ' * 9}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)),
            "100,000 values",
        ),
        ("vars: " + "[" * 60 + "]" * 60, "32 levels"),
        ("#" * 1_100_000, "at most 1,000,000 bytes"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_name_their_place_and_the_way_out(project, text, message):
    with pytest.raises(InputError, match=message):
        steps(project, text)


def test_the_dag_fans_out_at_the_first_pass_that_depends_on_the_target(project):
    text = "target: [onnxruntime-cpu, tensorrt]\n"
    text += "passes: [simplify, calibrate, int8, build, {fp16: {needs: calibrate, target: tensorrt}}, build]"
    found = steps(project, text)
    assert {
        "simplify",
        "calibrate",
        "int8@onnxruntime-cpu",
        "int8@tensorrt",
        "fp16",
        "build-2@tensorrt",
    } <= found.keys()
    assert "build-2@onnxruntime-cpu" not in found
    assert sum(step.name == "parity" for step in found.values()) == 3


def test_gates_do_not_wait_for_each_other(project):
    found = steps(project, "passes: [build, inspect, parity, benchmark]")
    assert not any(need.startswith(("inspect", "parity")) for need in found["benchmark@onnxruntime-cpu"].waits_for)


def test_set_and_target_override_the_recipe(project):
    text = "vars: {how: mse}\ntarget: {l4: {backend: tensorrt, gpu: L4}, cpu: onnxruntime-cpu}\n"
    text += "passes:\n  - calibrate\n  - int8:\n      method: ${how}\n  - build\n"
    found = steps(project, text, overrides={"how": "ENTROPY"}, only=["l4"])
    assert (found["int8@l4"].options.method, found["int8@l4"].target.gpu) == ("entropy", "L4")
    assert "int8@cpu" not in found
    with pytest.raises(InputError, match="Did you mean `how`"):
        steps(project, text, overrides={"hwo": "mse"})


@pytest.mark.parametrize(("target", "lowered"), [("onnxruntime-cpu", "int8"), ("tensorrt", "fp16")])
def test_the_default_pipeline_suits_the_target(project, target, lowered):
    names = {step.name for step in steps(project, f"target: {target}").values()}
    assert names & {"int8", "fp16"} == {lowered}
    assert {"simplify", "build", "inspect", "parity", "benchmark"} <= names


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_means_the_same(project, encoding):
    project.file("数据 1/v.npz", (project.folder / "validation.npz").read_bytes())
    text = "model: .\\model.onnx\ndata: {validation: {npz: 数据 1\\v.npz, label: label}}\n"
    text += "passes:\n  - fp16: {dtype: FP16}\n  - build\n"
    text += "  - parity: {metrics: {top1: {max_drop: 1%}, max_abs_error: {max: 1e-3}}}\n"
    recipe = read_recipe(project.file("recipe.yaml", text.replace("\n", "\r\n").encode(encoding)))
    found = recipe.entries["parity"].options.metrics
    assert (found.top1[0].max_drop, found.max_abs_error[0].max) == (0.01, 0.001)
    assert recipe.data["validation"].npz == project.folder / "数据 1" / "v.npz"
    assert plan_steps(recipe)["fp16"].options.dtype == "fp16"


@pytest.mark.parametrize("path", sorted((ROOT / "recipes").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_schema_admits_every_shipped_recipe(path):
    jsonschema.validate(yaml.safe_load(path.read_text()), json_schema())


def test_the_printed_schema_refuses_a_misspelt_option(project):
    schema = json.loads(project.main("schema")[1])
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"model": "m.onnx", "passes": [{"int8": {"metod": "mse"}}]}, schema)


@pytest.mark.parametrize(
    ("first", "following", "limit"),
    [
        ("x" * 500_000, "'" + "${@}" * 10 + "'", "1,000,000 bytes"),
        ("é" * 60, "'" + "${@}" * 10 + "'", "1,000,000 bytes"),
        (str([0] * 5000), str(["${@}"] * 10), "100,000 values"),
        ("{" + "k" * 1000 + ": 0}", str(["${@}"] * 10), "1,000,000 bytes"),
        ("[" * 20 + "]" * 20, "[[[['${@}']]]]", "32 levels"),
    ],
    ids=["text", "bytes", "lists", "keys", "depth"],
)
def test_variables_cannot_expand_past_the_limits(project, first, following, limit):
    lines = [f"  a{level + 1}: {following.replace('@', f'a{level}')}\n" for level in range(4)]
    with pytest.raises(InputError, match=f"expand too far, past {limit}"):
        steps(project, f"name: ${{a4}}\nvars:\n  a0: {first}\n{''.join(lines)}")


def test_aliases_cannot_repeat_a_long_text_past_the_limit(project):
    with pytest.raises(InputError, match="past 1,000,000 bytes"):
        steps(project, f"name: [&long {'x' * 100_000}, {'*long, ' * 20}]")
