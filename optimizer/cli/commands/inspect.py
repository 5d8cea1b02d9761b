"""`optimize inspect`"""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optimizer.backends import Survey, layers
from optimizer.backends.tensorrt import inspector
from optimizer.cli.terminal import print_json, table
from optimizer.errors import InputError, SetupError
from optimizer.release.loading import pick, read_manifest
from optimizer.release.report.summary import mix
from optimizer.storage import onnx_files
from optimizer.storage.files import read_text
from optimizer.system import cuda, tools

_KEYS = ("layers", "precision", "conversions", "emulated")


def _asked(path: Path) -> list[layers.Layer]:
    from calibration.graphs import graph

    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    return layers.asked_of(graph.normalize(onnx_files.read(path)[0]), [], {})


def _onnx(path: Path) -> dict[str, Any]:
    """As ONNX Runtime builds it on this CPU, if it can."""
    import tempfile

    from calibration.graphs import graph
    from optimizer.backends.onnxruntime import cpu_backend, optimized_graph

    asked = _asked(path)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # Saved again so that unnamed nodes have the same names on both sides.
        graph.save(graph.normalize(graph.load(path)), Path(folder, "model.onnx"))
        try:
            survey = optimized_graph.survey(Path(folder, "model.onnx"), None, {})
        except cpu_backend.REFUSALS:
            survey = Survey()
    return layers.surveyed(asked, survey) | {"id": f"{path.name}, as ONNX Runtime builds it on this CPU"}


def _plan_json(path: Path) -> str:
    from optimizer.backends.tensorrt import backend, runner, versions

    backends = [name for name in ("tensorrt", "tensorrt-rtx") if tools.version(name)] or ["tensorrt"]
    tools.require(backends, "reading a plan")
    cuda.use(0)
    problems = []
    for found in map(versions.flavour, backends):
        try:
            return backend.inspector_json(runner.deserialize(path, found), found)
        except SetupError as error:
            problems.append(str(error))
    raise SetupError("\n".join(problems))


def _tensorrt(path: Path, model: Path | None) -> dict[str, Any]:
    try:
        found = inspector.parse(read_text(path) if path.suffix.lower() == ".json" else _plan_json(path))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is not TensorRT's layer information ({error!r}). Write it with `--exportLayerInfo`."
        ) from error
    survey = inspector.survey(found)
    if model is not None:
        return layers.surveyed(_asked(model), survey) | {"id": path.name}
    # Without the model there is no telling what was asked, or how much each layer computes.
    shown = [layer for layer in found if not layer.conversion and layer.kind != "NoOp"]
    rows = [
        {"name": " + ".join(x.nodes), "op": x.kind or "-", "share": None, "asked": "-", "built": x.precision}
        for x in shown
    ]
    return {"id": path.name, "layers": rows, "precision": None, "conversions": survey.conversions, "emulated": False}


def _print(found: Mapping[str, Any]) -> None:
    rows = [
        (x["name"], x["op"], "-" if x["share"] is None else f"{x['share']:.1%}", x["asked"], x["built"], _remark(x))
        for x in found["layers"]
    ]
    print(f"{found['id']}\n\n{table(('Layer', 'Operator', 'Compute', 'Asked', 'Built', 'Note'), rows)}\n")
    if found["precision"] is None:
        counts = Counter(layer["built"] for layer in found["layers"]).most_common()
        print(
            f"Layers: {', '.join(f'{count} {name}' for name, count in counts)}. Pass --model for shares of the compute."
        )
    else:
        print(f"Compute: {mix(found['precision'])}", *layers.caveats(found), sep="\n")
    for kind, title in (
        ("quantize", "Q/DQ that runs as a layer of its own"),
        ("reformat", "Reformat layers and casts"),
    ):
        if names := [entry["name"] for entry in found["conversions"] if entry["kind"] == kind]:
            print(
                f"{title}: {len(names)}",
                *(f"  {name}" for name in names[:10]),
                *["  ..."] * (len(names) > 10),
                sep="\n",
            )
    print()


def _remark(layer: Mapping[str, Any]) -> str:
    if layer["asked"] == "int8" and layer["built"] not in ("int8", "unknown"):
        return "its Q/DQ did not fuse"
    return "runs on the CPU" if layer.get("on_cpu") else str(layer.get("reason", ""))


def main(arguments: Namespace) -> None:
    path: Path = arguments.path
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_dir() or path.name == "manifest.json":
        manifest = read_manifest(path if path.is_dir() else path.parent, allow_failed=True)
        engines = [pick(manifest, arguments.engine)] if arguments.engine else manifest["engines"]
        found = [{key: engine[key] for key in ("id", *_KEYS)} for engine in engines]
    elif path.suffix.lower() == ".onnx":
        found = [_onnx(path)]
    elif path.suffix.lower() in (".json", ".plan", ".engine", ".trt"):
        found = [_tensorrt(path, arguments.model)]
    else:
        raise InputError(f"{path} is not an `.onnx`, `.plan`, `.engine` or `.json` file, nor an output folder.")
    if arguments.json:
        print_json(found)
    else:
        for entry in found:
            _print(entry)
