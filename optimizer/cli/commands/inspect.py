"""`optimize inspect`"""

import tempfile
from argparse import Namespace
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calibration.precisions import PRECISIONS, UNKNOWN
from optimizer.backends import Inspection, layers
from optimizer.backends.description import Layer, LayerTable
from optimizer.backends.tensorrt import inspector
from optimizer.cli.terminal import print_json, table
from optimizer.core.storage import onnx_files
from optimizer.core.system import tools
from optimizer.release.manifest import EngineEntry
from optimizer.release.reading import read_manifest
from optimizer.release.report.summary import format_shares
from optimizer.runtime import InputError, SetupError
from optimizer.runtime.engines import cuda
from optimizer.runtime.engines.tensorrt_library import import_tensorrt
from optimizer.runtime.files import read_text
from optimizer.runtime.manifest import pick

_TITLES = {"quantize": "Q/DQ that runs as a layer of its own", "reformat": "Reformat layers and casts"}
_MOST_LISTED = 10


@dataclass(frozen=True)
class _LayerReport:
    id: str
    table: LayerTable
    # Without the model there is no telling what was asked, or how much each layer computes.
    has_shares: bool = True

    def to_json(self) -> dict[str, Any]:
        found = {"id": self.id} | self.table.to_json()
        if not self.has_shares:
            found |= {"layers": [layer.to_json() | {"share": None} for layer in self.table.layers], "precision": None}
        return found


def _requested_layers(path: Path) -> list[Layer]:
    from calibration.graphs import graph

    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    return layers.compute_layers(graph.normalize(onnx_files.read(path)[0]), [], {})


def _inspect_onnx(path: Path) -> _LayerReport:
    """Return the model's layers as ONNX Runtime builds them on this CPU, if it can."""
    from calibration.graphs import graph
    from optimizer.backends.onnxruntime import optimized_graph
    from optimizer.runtime.engines.onnxruntime import REFUSALS

    asked = _requested_layers(path)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # Saved again so that unnamed nodes have the same names on both sides.
        graph.save(graph.normalize(graph.load(path)), Path(folder, "model.onnx"))
        try:
            inspection = optimized_graph.inspect(Path(folder, "model.onnx"), None, {})
        except REFUSALS:
            inspection = Inspection()
    return _LayerReport(f"{path.name}, as ONNX Runtime builds it on this CPU", layers.as_built(asked, inspection))


def _plan_json(path: Path) -> str:
    from optimizer.runtime.engines import tensorrt

    backends = [name for name in ("tensorrt", "tensorrt-rtx") if tools.version(name)] or ["tensorrt"]
    tools.require(backends, "reading a plan")
    cuda.use(0)
    problems = []
    for found in map(import_tensorrt, backends):
        try:
            return tensorrt.inspector_json(tensorrt.deserialize(path, found), found)
        except SetupError as error:
            problems.append(str(error))
    raise SetupError("\n".join(problems))


def _inspect_tensorrt(path: Path, model: Path | None) -> _LayerReport:
    try:
        found = inspector.parse(read_text(path) if path.suffix.lower() == ".json" else _plan_json(path))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not TensorRT's layer information ({error!r}). Use `--exportLayerInfo`.") from error
    inspection = inspector.inspect(found)
    if model is not None:
        return _LayerReport(path.name, layers.as_built(_requested_layers(model), inspection))
    rows = [
        Layer(name=" + ".join(layer.nodes), op=layer.kind or "-", share=0, asked="-", built=layer.precision)
        for layer in found
        if not layer.conversion and layer.kind != "NoOp"
    ]
    listed = LayerTable(layers=rows, precision={}, conversions=inspection.conversions, emulated=False)
    return _LayerReport(path.name, listed, has_shares=False)


def _inspect_published(engine: EngineEntry) -> _LayerReport:
    return _LayerReport(engine.id, LayerTable(**{key: getattr(engine, key) for key in LayerTable.model_fields}))


def _print(found: _LayerReport) -> None:
    share = "{:.1%}" if found.has_shares else "-"
    rows = [(x.name, x.op, share.format(x.share), x.asked, x.built, _remark(x)) for x in found.table.layers]
    print(f"{found.id}\n\n{table(('Layer', 'Operator', 'Compute', 'Asked', 'Built', 'Note'), rows)}\n")
    if found.has_shares:
        print(f"Compute: {format_shares(found.table.precision)}", *layers.caveats(found.table), sep="\n")
    else:
        counts = Counter(layer.built for layer in found.table.layers).most_common()
        listed = ", ".join(f"{count} {name}" for name, count in counts)
        print(f"Layers: {listed}. Pass --model for shares of the compute.")
    for kind, title in _TITLES.items():
        if names := [conversion.name for conversion in found.table.conversions if conversion.kind == kind]:
            print(f"{title}: {len(names)}", *(f"  {name}" for name in names[:_MOST_LISTED]), sep="\n")
            if len(names) > _MOST_LISTED:
                print("  ...")
    print()


def _remark(layer: Layer) -> str:
    asked = PRECISIONS.get(layer.asked)
    if asked and asked.quantized and layer.built not in (asked.name, UNKNOWN):
        return "its Q/DQ did not fuse"
    return "runs on the CPU" if layer.on_cpu else layer.reason or ""


def main(arguments: Namespace) -> None:
    path: Path = arguments.path
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_dir() or path.name == "manifest.json":
        manifest = read_manifest(path if path.is_dir() else path.parent, allow_failed=True)
        engines = [pick(manifest.engines, arguments.engine)] if arguments.engine else manifest.engines
        found = [_inspect_published(engine) for engine in engines]
    elif path.suffix.lower() == ".onnx":
        found = [_inspect_onnx(path)]
    elif path.suffix.lower() in (".json", ".plan", ".engine", ".trt"):
        found = [_inspect_tensorrt(path, arguments.model)]
    else:
        raise InputError(f"{path} is not an `.onnx`, `.plan`, `.engine` or `.json` file, nor an output folder.")
    if arguments.json:
        print_json([entry.to_json() for entry in found])
    else:
        for entry in found:
            _print(entry)
