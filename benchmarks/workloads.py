"""The models that the benchmarks use, each as a folder with model.onnx, calibration.npz and validation.npz."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np

import optimizer
from optimizer.frameworks import onnx_file
from optimizer.recipe.parse import read_recipe
from optimizer.runtime.tensors import tensors_from_json

_IMAGENET = {"classes": "${data}/imagenet/classes.txt"}
_RESNET = _IMAGENET | {"resize": 256, "crop": 224, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_VIT = _RESNET | {"mean": 0.5, "std": 0.5}
_TOKENS = {"max_length": 64, "pad": "max_length"}
_SENTENCES = _TOKENS | {"text": "${data}/sst2/train_1000.tsv", "column": "sentence", "limit": 256}
_SST2 = _TOKENS | {"text": "${data}/sst2/dev.tsv", "column": "sentence"}
_STSB = _TOKENS | {"text": "${data}/stsb/dev.tsv", "column": ["sentence1", "sentence2"], "pairs": "separate"}


def _images(model: str, options: dict[str, Any]) -> dict[str, Any]:
    sets = {name: options | {"images": f"${{data}}/imagenet/{name}"} for name in ("calibration", "validation")}
    return {"model": model, "data": sets}


def _text(model: str, validation: dict[str, Any], **export: Any) -> dict[str, Any]:
    return {"model": f"hf://{model}", "data": {"calibration": _SENTENCES, "validation": validation}, "export": export}


WORKLOADS = {
    "resnet18": _images("timm://resnet18.a1_in1k", _RESNET),
    "resnet50": _images("timm://resnet50.a1_in1k", _RESNET),
    "vit": _images("hf://google/vit-base-patch16-224", _VIT),
    "distilbert": _text("distilbert/distilbert-base-uncased-finetuned-sst-2-english", _SST2 | {"label": "label"}),
    "minilm": _text("sentence-transformers/all-MiniLM-L6-v2", _STSB),
    "minilm-states": _text("Xenova/all-MiniLM-L6-v2", _STSB | {"label": "score"}),
    "t5": _text("google-t5/t5-small", _SST2 | {"limit": 64}, architecture="T5EncoderModel"),
    "gpt2": _text("openai-community/gpt2", _SST2 | {"limit": 16, "max_length": 32}),
    "distilgpt2": _text("distilbert/distilgpt2", _SST2 | {"limit": 16}),
}


def write_recipe(path: Path, **recipe: Any) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(recipe, indent=1, default=str))
    return path


def prepare(name: str, data: Path, work: Path) -> Path:
    """Every tool starts from the same exported and simplified file, and the same arrays."""
    folder, workload = work.absolute() / name, WORKLOADS[name]
    if not (folder / "model.onnx").exists():
        export(workload, folder)
    if not (folder / "validation.npz").exists():
        _write_arrays(workload, data, folder)
    return folder


def export(workload: dict[str, Any], folder: Path) -> None:
    # A deferred build publishes the graph as it stands. One for the CPU would be rewritten for ONNX Runtime's kernels.
    passes = [{"export": workload.get("export")}, "simplify", {"build": {"validate": "deferred"}}]
    recipe = write_recipe(
        folder / "export.yaml",
        model=workload["model"],
        target="onnxruntime-cuda",
        data={"validation": {"random": 2}},
        passes=passes,
    )
    engine = optimizer.run(recipe, folder / "export", cache_dir=folder / "cache")["engines"][0]
    shutil.move(folder / "export" / engine["path"], folder / "model.onnx")
    for scratch in ("export", "cache"):
        shutil.rmtree(folder / scratch)


def _write_arrays(workload: dict[str, Any], data: Path, folder: Path) -> None:
    inputs = tensors_from_json(onnx_file.outline(folder / "model.onnx")["inputs"])
    # Only a tokenizer has to come from the hub.
    model = workload["model"] if "text" in workload["data"]["validation"] else "model.onnx"
    recipe = write_recipe(folder / "data.yaml", vars={"data": data.absolute()}, model=model, data=workload["data"])
    for role, data_set in read_recipe(recipe).data.items():
        batches = list(data_set.batches(inputs))
        arrays = {key: np.concatenate([batch.feed[key] for batch in batches]) for key in batches[0].feed}
        if role == "validation" and data_set.labelled:
            arrays["label"] = np.concatenate([batch.labels for batch in batches])
        np.savez(folder / f"{role}.npz", **arrays)
