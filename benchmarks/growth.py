"""How time and memory grow with the samples, the nodes and the size of a model, and the size of an item.

    python benchmarks/growth.py --data DIR --work DIR [samples judging nodes size text audio boxes context]

Memory is the peak of the largest process, with one step at a time. `size` needs about 25 GB of disk.
"""

import shutil
from pathlib import Path
from typing import Any

import growth_items
import measuring
import numpy as np
import onnx
from onnx import helper, numpy_helper
from workloads import prepare, write_recipe

# `simplify` is onnxsim's work, and the gates' is the runtime's.
OWN = ("export", "shapes", "calibrate", "int8", "fp16")
DATA = {"calibration": {"npz": "samples.npz"}, "validation": {"npz": "samples.npz", "limit": 8}}
PASSES = ["shapes", "calibrate", "int8", "build", "inspect", measuring.OPEN_GATE]
HALF = [{"fp16": {"needs": "calibrate"}}, "build", measuring.OPEN_GATE]

OWN_CODE = """
def same(outputs):
    return outputs
def error(outputs, reference, labels):
    return abs(outputs["y"] - reference["y"]).max((1, 2))
"""
OWN_GATE = {"postprocess": "own.py:same", "metrics": {"custom": {"function": "own.py:error", "max": 1}}}


def _run(folder: Path, passes: list[Any], model: Any = "model.onnx", data: Any = DATA) -> tuple[dict[str, Any], int]:
    shutil.rmtree(folder / "cache", ignore_errors=True)
    return measuring.optimize(write_recipe(folder / "growth.yaml", model=model, data=data, passes=passes))


def _chain(folder: Path, blocks: int, width: int) -> int:
    """Residual blocks of four nodes, with their weights in a second file. Returns the weights' bytes."""
    random, nodes, weights, value = np.random.default_rng(0), [], [], "x"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "weights").open("wb") as file:
        for n in range(blocks):
            matrix = random.standard_normal((width, width), np.float32) / np.float32(width**0.5 * blocks)
            place = {"location": "weights", "offset": file.tell(), "length": file.write(matrix.tobytes())}
            stored = onnx.TensorProto(name=f"w{n}", dims=matrix.shape, data_type=onnx.TensorProto.FLOAT)
            stored.data_location = onnx.TensorProto.EXTERNAL
            stored.external_data.extend(onnx.StringStringEntryProto(key=k, value=str(v)) for k, v in place.items())
            weights += [stored, numpy_helper.from_array(matrix[0].copy(), f"b{n}")]
            nodes += [
                helper.make_node("MatMul", [value, f"w{n}"], [f"m{n}"]),
                helper.make_node("Add", [f"m{n}", f"b{n}"], [f"a{n}"]),
                helper.make_node("Relu", [f"a{n}"], [f"r{n}"]),
                helper.make_node("Add", [value, f"r{n}"], [value := f"y{n}"]),
            ]
    ports = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", 4, width])] for name in ("x", value)
    ]
    graph = helper.make_graph(nodes, "chain", *ports, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    np.savez(folder / "samples.npz", x=random.standard_normal((32, 4, width), np.float32))
    return (folder / "weights").stat().st_size


def samples(data: Path, work: Path) -> None:
    source, folder, rows = prepare("resnet18", data, work), work / "samples", []
    arrays = dict(np.load(source / "calibration.npz"))
    folder.mkdir(exist_ok=True)
    for copies in (1, 10):
        np.savez(folder / "samples.npz", **{name: np.concatenate([array] * copies) for name, array in arrays.items()})
        manifest, peak = _run(folder, PASSES, source / "model.onnx")
        rows.append({"samples": 256 * copies, "seconds": measuring.seconds(manifest, "calibrate"), "gib": peak / 2**30})
    measuring.print_ratios(rows)


def judging(data: Path, work: Path) -> None:
    """On a vocabulary-sized output of 2 MB a sample, by the default gates and by a user's functions."""
    random, folder = np.random.default_rng(0), work / "judging"
    folder.mkdir(parents=True, exist_ok=True)
    weights = numpy_helper.from_array(random.standard_normal((64, 32000), np.float32), "w")
    ports = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", 16, width])]
        for name, width in (("x", 64), ("y", 32000))
    ]
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "head", *ports, [weights])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    onnx.save(model, folder / "model.onnx")
    (folder / "own.py").write_text(OWN_CODE)
    for gate in ({}, OWN_GATE):
        rows = []
        for count in (64, 640):
            np.savez(folder / "samples.npz", x=random.standard_normal((count, 16, 64), np.float32))
            _, peak = _run(folder, ["build", {"parity": gate}], data={"validation": {"npz": "samples.npz"}})
            cached = sum(path.stat().st_size for path in (folder / "cache").rglob("*") if path.is_file())
            rows.append(
                {"samples": count, "gib": peak / 2**30, "cache_over_outputs": cached / (count * 16 * 32000 * 4)}
            )
        measuring.print_ratios(rows)


def nodes(data: Path, work: Path) -> None:
    rows = []
    for count in (2000, 20000):
        _chain(work / "nodes", count // 4, 32)
        manifest, _ = _run(work / "nodes", PASSES + HALF)
        times = {name: measuring.seconds(manifest, name) for name in OWN}
        rows.append({"nodes": count} | times | {"all": sum(times.values())})
    measuring.print_ratios(rows)


def size(data: Path, work: Path) -> None:
    count = _chain(work / "size", 180, 2048)
    manifest, peak = _run(work / "size", ["simplify", *PASSES, "benchmark", *HALF])
    seconds = sum(step["seconds"] for step in manifest["steps"])
    measuring.print_table([{"gb": count / 1e9, "peak_gb": peak / 1e9, "ratio": peak / count, "seconds": seconds}])


def main() -> None:
    ways = {"samples": samples, "judging": judging, "nodes": nodes, "size": size}
    ways |= {
        way.__name__: way for way in (growth_items.text, growth_items.audio, growth_items.boxes, growth_items.context)
    }
    given = measuring.arguments(__doc__, list(ways)).parse_args()
    for name in given.models:
        ways[name](given.data, given.work.absolute())
        shutil.rmtree(given.work / name)


if __name__ == "__main__":
    main()
