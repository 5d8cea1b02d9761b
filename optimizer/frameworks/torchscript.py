"""Files from `torch.jit.save`, which only PyTorch's older exporter reads."""

import io
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch

from optimizer.frameworks import Exported, ExportRequest, SourceRunner, pytorch
from optimizer.runtime import InputError

# The newest that this exporter writes.
_LAST_OPSET = 20


def _load_module(request: ExportRequest) -> Any:
    pytorch.tolerate_torchvision()
    try:
        return torch.jit.load(request.source.path, map_location="cpu").eval()
    except (RuntimeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{request.source.path} cannot be loaded as TorchScript ({cause}).") from error


def load(request: ExportRequest, inputs: Sequence[str]) -> SourceRunner:
    return pytorch.runner(_load_module(request), inputs)


def export(request: ExportRequest) -> Exported:
    module, options = _load_module(request), request.options
    if options.opset > _LAST_OPSET:
        raise InputError(f"TorchScript exports at opset {_LAST_OPSET} at most. Lower `export.opset`.")
    parameters = [argument.name for argument in module.forward.schema.arguments[1:]]
    prepared = pytorch.prepare(module, *pytorch.implied_example(parameters, request), options)
    file = io.BytesIO()
    try:
        torch.onnx.export(
            module,
            prepared.arguments,
            file,
            dynamo=False,
            input_names=list(prepared.feed),
            output_names=prepared.outputs,
            dynamic_axes={name: dict(axes) for name, axes in prepared.axes.items()},
            opset_version=options.opset,
        )
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"PyTorch cannot export the model: {cause}\n  Give its code, as `net.py:build`.") from error
    model = ir.from_proto(onnx.load_from_string(file.getvalue()))
    # This exporter states an output's axes as it saw them, dynamic or not.
    for value in model.graph.outputs:
        value.shape = None if value.shape is None else ir.Shape([None] * len(value.shape))
    return pytorch.with_checks(model, prepared)
