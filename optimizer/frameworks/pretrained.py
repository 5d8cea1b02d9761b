"""Loads a Transformers model as its users do, with the head that its config names and any PEFT adapter."""

import re
from typing import Any

import torch

from optimizer.core.system import tools
from optimizer.frameworks import ExportRequest, pytorch
from optimizer.frameworks.model_files import ADAPTER, ModelFiles
from optimizer.runtime import InputError

# By PEFT's `task_type`: the head that it puts on the base, whatever the base was saved with.
_ADAPTER_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "FEATURE_EXTRACTION": "AutoModel",
}


def _adapter_labels(files: ModelFiles) -> dict[str, int]:
    """Return the `num_labels` of the head that an adapter holds, which its base's config does not know."""
    from safetensors import safe_open

    if (path := files.file("adapter_model.safetensors")) is None:
        return {}
    with safe_open(path, "pt") as weights:
        heads = [name for name in weights.keys() if re.search(r"\.(classifier|score)(\.out_proj)?\.weight$", name)]  # noqa: SIM118
        return {"num_labels": weights.get_slice(heads[0]).get_shape()[0]} if heads else {}


def _class_name(request: ExportRequest) -> str:
    files = request.files
    if request.options.architecture:
        return request.options.architecture
    # Sentence Transformers runs the bare encoder, whatever head its config names.
    if any(kind == "Pooling" for kind, _ in files.modules) and request.options.pooling != "none":
        config = files.settings("config.json")
        saved = next(iter(config.get("architectures") or ()), "")
        bare = "AutoModelForTextEncoding" if config.get("is_encoder_decoder") else "AutoModel"
        return saved if saved.endswith("EncoderModel") else bare
    adapted = _ADAPTER_CLASSES.get(files.settings(ADAPTER).get("task_type", "")) if files.base else None
    return adapted or next(iter(files.settings("config.json").get("architectures") or ()), "AutoModel")


def _with_adapter(module: Any, files: ModelFiles) -> Any:
    """Return the base with its adapter merged into its weights."""
    import peft

    location = files.location
    if (config := peft.PeftConfig.from_pretrained(**location)).is_prompt_learning:
        raise InputError(f"{ADAPTER}: a `peft_type` of {config.peft_type.value} is no change to weights. Use LoRA.")
    where = location.pop("pretrained_model_name_or_path")
    return peft.PeftModel.from_pretrained(module, where, **location).merge_and_unload()


def load_pretrained(request: ExportRequest) -> tuple[Any, list[str]]:
    """Return the model in FP32, and the names of the weights that its checkpoint lacks."""
    pytorch.tolerate_torchvision()
    import transformers

    # Those are drawn at random, and must be the same each time that it is loaded.
    torch.manual_seed(0)
    files, name = request.files, _class_name(request)
    if not hasattr(transformers, name):
        raise InputError(f"Transformers has no class `{name}`. Name one: `export: {{architecture: ...}}`.")
    # Eager attention exports as the plain MatMul and Softmax that runtimes fuse.
    settings = {"attn_implementation": "eager", "dtype": torch.float32} | (files.base or files).location
    if adapted := files.file(ADAPTER):
        tools.require(["peft"], f"the adapter in {files.reference}")
    if files.base and (labels := _adapter_labels(files)) and labels["num_labels"] != len(files.classes()):
        settings |= labels | {"ignore_mismatched_sizes": True}
    settings |= {key: value for key, value in request.options.args.items() if key != "use_cache"}
    try:
        module, report = getattr(transformers, name).from_pretrained(**settings, output_loading_info=True)
        if files.base:
            module = _with_adapter(module, files)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"Transformers cannot load {files.reference}: {error}") from error
    for key, value in request.options.generation.items():
        setattr(module.generation_config, key, value)
    return module.eval(), [] if adapted else sorted(report["missing_keys"])
