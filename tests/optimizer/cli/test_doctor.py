import json


def test_doctor_proves_the_cpu_target(project):
    code, output, _ = project.main("doctor", "--json", "--target", "onnxruntime-cpu")
    assert code == 0
    assert json.loads(output)["targets"]["onnxruntime-cpu"]["works"]
