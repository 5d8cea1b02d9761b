"""Graphs of every form, and releases of earlier versions."""

import tarfile

import numpy as np
import onnx
import tritonclient.http as triton

import optimizer
from tests.support import graphs
from tests.support.project import ROOT
from tests.support.server import publish, serve

DATA = {"validation": {"npz": "calibration.npz"}}
GRAPHS = {
    "scalar": "(float[batch, 2] x, float gain) => (float[batch, 2] y) { y = Mul(x, gain) }",
    "column": "(float[batch] x) => (float[batch] y) { y = Mul(x, x) }",
    "fixed": "(float[2, 2] x) => (float[2, 2] y) { y = Mul(x, x) }",
    "words": "(string[batch, 2] x) => (float[batch, 2] y) { y = Cast <to = 1> (x) }",
}


def test_scalars_columns_fixed_batches_and_strings_are_served_as_triton_would(project):
    numbers, folders = np.random.default_rng(0).random((32, 2), np.float32), []
    data = {"column": {"x": numbers[:, 0]}, "words": {"x": numbers.astype(str)}}
    for name, text in GRAPHS.items():
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {name} {text}')
        onnx.save(model, project.folder / "model.onnx")
        np.savez(
            project.folder / "calibration.npz",
            **data.get(name, {"x": numbers}),
            **{"gain": np.float32(3)} if name == "scalar" else {},
        )
        folders.append(publish(project, name, data=DATA, task="none"))
    project.use(graphs.cnn(), graphs.images)
    folders.append(publish(project, "vino", target="openvino"))
    with serve(project, *folders) as server, triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:

        def infer(name, **arrays):
            kinds = {key: "BYTES" if array.dtype == object else "FP32" for key, array in arrays.items()}
            given = [triton.InferInput(key, a.shape, kinds[key]).set_data_from_numpy(a) for key, a in arrays.items()]
            return client.infer(name, given).as_numpy("y")

        assert np.allclose(infer("scalar", x=numbers, gain=np.float32([2])), 2 * numbers)
        assert client.get_model_metadata("column")["outputs"][0]["shape"] == [-1, 1]
        assert np.allclose(infer("column", x=numbers[:, :1]), numbers[:, :1] ** 2)
        assert np.allclose(infer("fixed", x=numbers[:2]), numbers[:2] ** 2)
        assert infer("words", x=np.array([[b"1.5", b"2"]], object)).tolist() == [[1.5, 2]]
        assert np.allclose(infer("vino", x=project.samples["x"][:5]), project.expected["y"][:5], atol=1e-3)
        for folder in folders:
            assert "concurrent_replay" in project.gates(optimizer.verify(folder, url=server.url))


def test_an_earlier_versions_release_is_served_and_verified(project):
    with tarfile.open(ROOT / "tests/data/released/c0cbd1e/releases.tar.xz") as archive:
        archive.extractall(project.folder / "old", filter="data")
    for name in ("text-generation", "detection"):
        with serve(project, folder := project.folder / "old" / name) as server:
            assert project.gates(optimizer.verify(folder, url=server.url))["concurrent_results"]["passed"]
