"""`net.py:build`: a function of the user's that gives a PyTorch module.

The function may read anything, so no list of files can say whether its module has changed. Its traced program can: that
holds the weights, and whatever helper modules, attributes and the environment made of `forward`.
"""

import hashlib
import inspect
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.onnx._internal.exporter import _capture_strategies, _flags

from optimizer.core.options import usercode
from optimizer.frameworks import Exported, ExportRequest, SourceRunner, checkpoints, pytorch
from optimizer.frameworks.pytorch import Axes, PreparedModule
from optimizer.runtime import InputError, Signature, digests

# PyTorch's own operators. A program only names any other, so its text does not say what that computes.
_NAMESPACES = ("aten", "prims", "onnx", "onnx_symbolic", "higher_order", "torchvision", "quantized_decomposed")


def _build(request: ExportRequest) -> tuple[Any, Any, list[str]]:
    """Call the user's function. Return its module, its example inputs or None, and warnings about its weights."""
    source = request.source
    assert source.path is not None and source.name is not None
    pytorch.tolerate_torchvision()
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    with usercode.calling(source.path, source.name, request.folder, request.options.args) as result:
        module, given = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"{source.path.name}:{source.name} must return a torch.nn.Module, or one and example inputs.")
    module = pytorch.widen(module)
    if request.options.weights:
        return module, given, checkpoints.load_into(module, request.options.weights)
    untrained = (
        f"`{source.name}` is a class, and no weights are given, so the network is untrained unless it loads its own. "
        "Give them with `export: {weights: FILE}`"
    )
    return module, given, [untrained] if type(module).__name__ == source.name else []


def _as_batch(value: Any) -> Any:
    """Return a tensor. A list of images, which torchvision's detectors take, gives a batch of its first."""
    listed = isinstance(value, list) and value and isinstance(value[0], torch.Tensor)
    return value[0][None] if listed else torch.as_tensor(value)


def _example(module: Any, given: Any, request: ExportRequest) -> tuple[dict[str, Any], Axes]:
    """Return the module's inputs and their dynamic axes: from the options, else the example `given`, else the data."""
    declared = inspect.signature(module.forward).parameters.values()
    parameters = [parameter.name for parameter in declared if parameter.kind is not parameter.VAR_POSITIONAL]
    if given is None or request.options.inputs:
        return pytorch.implied_example(parameters, request)
    from_data = {tensor.name: tensor for tensor in request.data_inputs}
    if isinstance(given, Mapping):
        order = parameters if set(given) <= set(parameters) else given
        example = {name: given[name] for name in order if name in given}
    else:
        tensors = list(given) if isinstance(given, tuple | list) else [given]
        names = [*parameters, *(f"input_{index}" for index in range(len(parameters), len(tensors)))][: len(tensors)]
        if not set(names) <= from_data.keys() and len(from_data) == len(tensors) and all(from_data):
            names = list(from_data)
        example = dict(zip(names, tensors, strict=True))
    example = {name: _as_batch(value) for name, value in example.items()}
    return example, {name: {0: "batch"} for name, tensor in example.items() if tensor.ndim}


def _tensor_digest(tensor: Any) -> str:
    content = tensor.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(content).hexdigest()}"


def _digest(prepared: PreparedModule) -> str | None:
    """Return a digest of all that would be exported. None if tracing fails, or the program does not say all."""
    if prepared.by_sample:
        return None
    # The exporter's own first step, so that the module takes the branches that it would take there.
    capture = _flags.set_onnx_exporting_flag(_capture_strategies.TorchExportNonStrictStrategy())
    dynamic = prepared.dynamic_shapes(lambda _: torch.export.Dim.DYNAMIC)
    program = capture(prepared.module, prepared.arguments, None, dynamic).exported_program
    if program is None:
        return None
    graphs = [part for part in program.graph_module.modules() if isinstance(part, torch.fx.GraphModule)]
    nodes = [node for part in graphs for node in part.graph.nodes]
    tensors = {**program.state_dict, **program.constants}
    if any(getattr(node.target, "namespace", "aten") not in _NAMESPACES for node in nodes):
        return None
    if any(type(tensor) not in (torch.Tensor, torch.nn.Parameter) for tensor in tensors.values()):
        return None
    return digests.of_value(
        {
            "code": [part.code for part in graphs],
            # The ONNX nodes are named after these.
            "modules": [list(node.meta.get("nn_module_stack", {}).values()) for node in nodes],
            "signature": str(program.graph_signature),
            "ranges": str(program.range_constraints),
            "tensors": {name: _tensor_digest(tensor) for name, tensor in tensors.items()},
            "inputs": [[name, array.dtype.name, array.shape] for name, array in prepared.feed.items()],
            "axes": prepared.axes,
            "outputs": prepared.outputs,
        }
    )


def trace(request: ExportRequest) -> tuple[str | None, Signature]:
    """Run the function. Returns its program's digest, and as much of `request.data_inputs` as the export depends on."""
    module, given, _ = _build(request)
    prepared = pytorch.prepare(module, *_example(module, given, request), request.options)
    if given is None:
        return _digest(prepared), request.data_inputs
    return _digest(prepared), [replace(tensor, shape=None) for tensor in request.data_inputs]


def load(request: ExportRequest, inputs: Sequence[str]) -> SourceRunner:
    return pytorch.runner(_build(request)[0].eval().cpu(), inputs)


def export(request: ExportRequest) -> Exported:
    module, given, warnings = _build(request)
    prepared = pytorch.prepare(module, *_example(module, given, request), request.options)
    if request.program is not None and _digest(prepared) != request.program:
        raise InputError(
            f"`{request.source.name}` gave two different models in one run, so no export can be held against it. "
            "Seed what it draws at random, or have it load saved weights, and leave its files alone during a run."
        )
    return replace(pytorch.convert(prepared, request), warnings=warnings)
