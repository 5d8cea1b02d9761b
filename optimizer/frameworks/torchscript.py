"""Files from `torch.jit.save`, which only PyTorch's older exporter reads."""

from collections.abc import Sequence
from typing import Any

import torch

from optimizer.frameworks import Exported, ExportRequest, SourceRunner, pytorch
from optimizer.runtime import InputError


def _load_module(request: ExportRequest) -> Any:
    pytorch.tolerate_torchvision()
    try:
        return pytorch.widen(torch.jit.load(request.source.path, map_location="cpu").eval())
    except (RuntimeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{request.source.path} cannot be loaded as TorchScript ({cause}).") from error


def load(request: ExportRequest, inputs: Sequence[str]) -> SourceRunner:
    return pytorch.runner(_load_module(request), inputs)


def export(request: ExportRequest) -> Exported:
    module, options = _load_module(request), request.options
    parameters = [argument.name for argument in module.forward.schema.arguments[1:]]
    prepared = pytorch.prepare(module, *pytorch.implied_example(parameters, request), options)
    try:
        return pytorch.with_checks(pytorch.trace_to_onnx(prepared, options.opset), prepared)
    except InputError as error:
        raise InputError(f"{error}\n  Or give its code, as `net.py:build`.") from error
