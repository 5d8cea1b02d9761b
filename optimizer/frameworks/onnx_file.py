"""Models that are ONNX already."""

from __future__ import annotations

import posixpath
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optimizer.frameworks import Exported, Request
from optimizer.frameworks.hub import Repository
from optimizer.storage import onnx_files
from optimizer.tensors import signature

if TYPE_CHECKING:
    import onnx_ir as ir

# Per-channel Q/DQ starts here.
_LEAST_OPSET = 13


def outline(path: Path) -> dict[str, Any]:
    return signature.describe(onnx_files.parse(path))


def _untie_axes(model: ir.Model) -> None:
    """Rename output axes that share a name, in place: they may differ in size, and a runtime would share memory."""
    import onnx_ir as ir

    known = {size for value in model.graph.inputs for size in value.shape or ()}
    uses = Counter(size for value in model.graph.outputs for size in value.shape or () if not isinstance(size, int))
    tied = {size for size, count in uses.items() if count > 1 and size.value and size not in known}
    for value in (value for node in model.graph for value in node.outputs if tied.intersection(value.shape or ())):
        value.shape = ir.Shape([f"{size}_{value.name}" if size in tied else size for size in value.shape or ()])


def _fetch_weights(repository: Repository, path: Path) -> None:
    """Download the files that the graph itself names, which then lie beside it."""
    folder = path.parent.as_posix().partition(repository.revision or "")[2]
    for name in onnx_files.external_names(path):
        repository.download(posixpath.normpath(f"{folder}/{name}").lstrip("/"))


def export(request: Request) -> Exported:
    from calibration.graphs import graph
    from optimizer.tensors import feeds, trials

    assert request.source.path is not None
    if request.source.name and request.source.revision:
        _fetch_weights(Repository(request.source.name, request.source.revision), request.source.path)
    model, files = onnx_files.read(request.source.path)
    notes = {"framework": "onnx", "source_opset": graph.opset(model)}
    inputs = signature.from_json(signature.describe(model)["inputs"])
    old = graph.opset(model) < _LEAST_OPSET
    free = any(isinstance(size, str) for tensor in inputs for size in (tensor.shape or ())[1:])
    check = trials.find(request.source.path, inputs) if old or free else None
    shapes = {name: list(array.shape) for name, array in check[0].items()} if check else {}
    _untie_axes(model)
    if old:
        model = graph.raise_opset(graph.normalize(model), _LEAST_OPSET)
    accepted = {} if shapes == feeds.filled(inputs, 2, 64) or not free else shapes
    checks = [check] if check and old else []
    return Exported(model, checks, discovered=files, notes=notes, accepted=accepted)
