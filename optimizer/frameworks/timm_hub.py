"""`timm://name`: a pretrained image model."""

from __future__ import annotations

from dataclasses import replace

from optimizer.errors import InputError
from optimizer.frameworks import Exported, InputSpec, Request, pytorch


def export(request: Request) -> Exported:
    pytorch.tolerate_torchvision()
    import timm

    source, options = request.source, request.options
    where = f"local-dir:{source.path}" if source.path else f"hf-hub:{source.name}@{source.revision}"
    try:
        module = timm.create_model(where, pretrained=True, exportable=True, **options.args)
    except (OSError, RuntimeError, KeyError, TypeError) as error:
        raise InputError(f"timm cannot load {source.name or source.path}: {error}") from error
    config = timm.data.resolve_model_data_config(module)
    specs = options.inputs or {"x": InputSpec(shape=("batch", *config["input_size"]))}
    exported = pytorch.convert(module, *pytorch.from_specs(specs), options)
    return replace(exported, notes=exported.notes | {"preprocessing": config})
