import json

from optimizer import GateError


def test_inspect_gates_on_what_was_built(project):
    head = "[calibrate, int8: {exclude: reduce}, build, parity: {metrics: {cosine: {min: 0.9}}}, "
    project.fails(GateError, r"Not in int8: reduce \(fp32", head + "inspect: {min_share: {int8: 0.9}}]")
    project.fails(GateError, "`red\\*` must be int8", head + "inspect: {require: {'red*': int8}}]")
    project.run(head + "inspect: {require: {expand: int8}}]")
    output = project.main("inspect", project.out)[1]
    assert "excluded by the recipe" in next(line for line in output.split("\n") if line.startswith("reduce"))
    assert json.loads(project.main("inspect", project.folder / "model.onnx", "--json")[1])[0]["precision"] == {
        "fp32": 1
    }
