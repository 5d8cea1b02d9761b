"""`timm://name`: a pretrained image model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from optimizer.frameworks import Exported, ExportRequest, InputSpec, SourceRunner, pytorch
from optimizer.runtime import InputError


def load_pretrained(request: ExportRequest) -> tuple[Any, dict[str, Any]]:
    """Return the model, and how its images are prepared."""
    pytorch.tolerate_torchvision()
    import timm

    # A head that `args` replaces is drawn at random, and must be the same each time that it is loaded.
    torch.manual_seed(0)
    source, options = request.source, request.options
    where = f"local-dir:{source.path}" if source.path else f"hf-hub:{source.name}@{source.revision}"
    try:
        module = timm.create_model(where, pretrained=True, exportable=True, **options.args)
    except (OSError, RuntimeError, KeyError, TypeError) as error:
        raise InputError(f"timm cannot load {source.name or source.path}: {error}") from error
    return module, timm.data.resolve_model_data_config(module)


def load(request: ExportRequest, inputs: Sequence[str]) -> SourceRunner:
    module, _ = load_pretrained(request)
    return pytorch.runner(module.eval().cpu(), inputs)


def export(request: ExportRequest) -> Exported:
    options = request.options
    module, config = load_pretrained(request)
    specs = options.inputs or {"x": InputSpec(shape=("batch", *config["input_size"]))}
    exported = pytorch.convert(pytorch.prepare(module, *pytorch.example_from_specs(specs), options), request)
    return replace(exported, notes=exported.notes | {"preprocessing": config})
