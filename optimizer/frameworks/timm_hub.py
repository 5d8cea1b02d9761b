"""`timm://name`: a pretrained image model."""

from __future__ import annotations

from dataclasses import replace

from optimizer.errors import InputError, suggest
from optimizer.frameworks import Exported, InputSpec, Request, hub, pytorch


def export(request: Request) -> Exported:
    pytorch.tolerate_torchvision()
    import timm

    source, options = request.source, request.options
    if hub.repository(source) is None:
        if not timm.is_model(source.name):
            raise InputError(f"timm has no model `{source.name}`. {suggest(source.name, timm.list_models())}")
        source = hub.pinned(replace(source, name=timm.get_pretrained_cfg(source.name).hf_hub_id))
    name = hub.repository(source)
    module = timm.create_model(f"hf-hub:{name}@{source.revision}", pretrained=True, exportable=True, **options.args)
    config = timm.data.resolve_model_data_config(module)
    specs = options.inputs or {"x": InputSpec(shape=("batch", *config["input_size"]))}
    exported = pytorch.convert(module, *pytorch.from_specs(specs), options)
    return replace(
        exported, notes=exported.notes | {"repository": name, "revision": source.revision, "preprocessing": config}
    )
