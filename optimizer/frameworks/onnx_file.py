"""Models that are ONNX already."""

from __future__ import annotations

import shutil
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optimizer.core.storage import onnx_files
from optimizer.core.storage.atomic import replacing
from optimizer.core.system import host
from optimizer.core.tensors.description import describe_model
from optimizer.frameworks import Exported, ExportRequest
from optimizer.frameworks.hub import Repository
from optimizer.runtime import Tensor, digests
from optimizer.runtime.generation import cache_inputs
from optimizer.runtime.tensors import tensors_from_json

if TYPE_CHECKING:
    import onnx_ir as ir

# Per-channel Q/DQ starts here.
_MIN_OPSET = 13


def outline(path: Path) -> dict[str, Any]:
    return describe_model(onnx_files.parse(path))


def input_tensors(model: ir.Model) -> list[Tensor]:
    return tensors_from_json(describe_model(model)["inputs"])


def name_dynamic_axes(model: ir.Model) -> None:
    """Name the inputs' dynamic axes `batch` and `<input>_<axis>`, and leave the outputs' unnamed, in place."""
    import onnx_ir as ir

    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.shape:
            names = ["batch", *(f"{value.name}_{axis}" for axis in range(1, len(value.shape)))]
            sizes = zip(value.shape, names if value.is_graph_input() else [None] * len(names), strict=True)
            value.shape = ir.Shape([size if isinstance(size, int) and size >= 0 else name for size, name in sizes])


def _untie_axes(model: ir.Model) -> None:
    """Rename output axes that share a name, in place: they may differ in size, and a runtime would share memory."""
    import onnx_ir as ir

    known = {size for value in model.graph.inputs for size in value.shape or ()}
    uses = Counter(size for value in model.graph.outputs for size in value.shape or () if not isinstance(size, int))
    tied = {size for size, count in uses.items() if count > 1 and size.value and size not in known}
    for value in (value for node in model.graph for value in node.outputs if tied.intersection(value.shape or ())):
        value.shape = ir.Shape([f"{size}_{value.name}" if size in tied else size for size in value.shape or ()])


def _copy_with_weights(repository: Repository, path: Path, folder: Path) -> Path:
    """Return the model, copied to `folder` with any external weights: no runtime follows the Hub cache's links."""
    home = path.parent.as_posix().partition(repository.revision or "")[2]
    found = {name: repository.download(f"{home}/{name}".lstrip("/")) for name in onnx_files.external_names(path)}
    if not found:
        return path
    for name, file in {**found, path.name: path}.items():
        if file and not (folder / name).exists():
            with replacing(folder / name) as partial:
                shutil.copyfile(file, partial)
    return folder / path.name


def export(request: ExportRequest) -> Exported:
    from calibration.graphs import graph
    from optimizer.core.tensors import feeds, trials

    source, path = request.source, request.source.path
    assert path is not None
    if source.name and source.revision:
        copy = host.cache_folder() / "downloads" / digests.of_value(str(path))
        path = _copy_with_weights(Repository(source.name, source.revision), path, copy)
    model, files = onnx_files.read(path)
    notes = {"framework": "onnx", "source_opset": graph.opset(model)}
    inputs = input_tensors(model)
    old = graph.opset(model) < _MIN_OPSET
    free = any(isinstance(size, str) for tensor in inputs for size in (tensor.shape or ())[1:])
    # The shapes of a trial with an empty cache say nothing of those that a decoder takes.
    free = free and not cache_inputs(inputs)
    check = trials.find(path, inputs) if old or free else None
    shapes = {name: list(array.shape) for name, array in check[0].items()} if check else {}
    _untie_axes(model)
    if old:
        model = graph.raise_opset(graph.normalize(model), _MIN_OPSET)
    accepted = {} if shapes == feeds.fill_shapes(inputs, 2, 64) or not free else shapes
    checks = [check] if check and old else []
    return Exported(model, checks, discovered=files, notes=notes, accepted=accepted)
