"""A Sentence Transformers model with modules that `pooling` cannot write, traced whole through its own library."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from optimizer.frameworks import Exported, ExportRequest, InputSpec, SourceRunner, pytorch
from optimizer.frameworks.stated.sentence_transformers import MODEL_FILE, is_cross_encoder
from optimizer.runtime import InputError

_TOKENS = InputSpec(shape=("batch", "sequence"), dtype="int64", example=(2, 16))


def load_model(request: ExportRequest) -> Any:
    """Return it in FP32, as the class that it was saved from."""
    pytorch.tolerate_torchvision()
    import sentence_transformers as library

    files, location = request.files, request.files.location
    settings = {"attn_implementation": "eager", "dtype": torch.float32} | request.options.args
    sparse = files.settings(MODEL_FILE).get("model_type") == "SparseEncoder"
    kind = library.SparseEncoder if sparse else library.SentenceTransformer
    kind = library.CrossEncoder if is_cross_encoder(files) else kind
    where, revision = location["pretrained_model_name_or_path"], location["revision"]
    return kind(where, revision=revision, device="cpu", model_kwargs=settings).eval()


class _Embedder(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, wrapped: Any, inputs: Sequence[str]) -> None:
        super().__init__()
        self.wrapped, self.inputs = wrapped, list(inputs)

    def forward(self, *tensors: Any) -> dict[str, Any]:
        features, modules = dict(zip(self.inputs, tensors, strict=True)), list(self.wrapped)
        if type(modules[0]).__name__ == "StaticEmbedding":
            # Its own takes a batch as one row of tokens with offsets.
            mask = features["attention_mask"][..., None]
            rows = torch.nn.functional.embedding(features["input_ids"], modules.pop(0).embedding.weight)
            features["sentence_embedding"] = (rows * mask).sum(1) / mask.sum(1).clamp(min=1)
        for module in modules:
            features = module(features)
        return {"embedding": features["sentence_embedding"][:, : getattr(self.wrapped, "truncate_dim", None)]}


def _load(request: ExportRequest) -> Any:
    files = request.files
    if (kind := files.settings(MODEL_FILE).get("model_type")) not in (None, "SentenceTransformer", "SparseEncoder"):
        raise InputError(f"`{kind}` in {MODEL_FILE} cannot be exported with the modules that follow its encoder.")
    if (first := files.modules[0][0]) not in ("Transformer", "MLMTransformer", "StaticEmbedding"):
        raise InputError(f"`{first}` in modules.json cannot be exported as the first module. Give an encoder.")
    try:
        return load_model(request)
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"Sentence Transformers cannot load {files.reference}: {error}") from error


def load(request: ExportRequest, inputs: Sequence[str]) -> SourceRunner:
    return pytorch.runner(_Embedder(_load(request), inputs).eval(), inputs)


def export(request: ExportRequest) -> Exported:
    example, axes = pytorch.example_from_specs({"input_ids": _TOKENS, "attention_mask": _TOKENS})
    example["attention_mask"][0, -3:] = 0
    modules = ", ".join(name for name, _ in request.files.modules)
    embedder = _Embedder(_load(request), list(example))
    try:
        exported = pytorch.convert(pytorch.prepare(embedder, example, axes, request.options), request)
    except InputError as error:
        raise InputError(f"the modules {modules} of modules.json: {error}") from error
    return replace(exported, notes=exported.notes | {"modules": modules})
