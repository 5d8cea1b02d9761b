"""Tells what a recipe's `model` is, without importing any framework."""

import zipfile
from pathlib import Path

from optimizer.core.options import locate, usercode
from optimizer.core.system import tools
from optimizer.frameworks import ExportOptions, ModelSource, hub
from optimizer.frameworks.model_files import ADAPTER, ModelFiles
from optimizer.frameworks.stated.sentence_transformers import read_head
from optimizer.runtime import InputError

_TORCH = ("torch", "onnxscript")
_TRANSFORMERS = ("transformers", *_TORCH)
_TENSORFLOW = ("tensorflow", "tf2onnx")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_ONNX = ("onnx/model.onnx", "model.onnx")
_KINDS = (
    "an `.onnx`, `.pt2`, TorchScript or `.keras` file, `net.py:build`, a Paddle, SavedModel or Hugging Face folder, "
    "`hf://org/name` or `timm://name`"
)


def paddle_program(folder: Path) -> Path | None:
    """Return the graph file of a Paddle model. Paddle 3 writes JSON, which only the weights beside it tell apart."""
    programs = [p for p in sorted(folder.glob("*.json")) if p.with_suffix(".pdiparams").is_file()]
    return next(iter(programs + sorted(folder.glob("*.pdmodel"))), None)


def _is_torchscript(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/constants.pkl") for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


def _only_onnx(model: ModelFiles) -> bool:
    return not any(map(model.has, _WEIGHTS)) and any(map(model.has, _ONNX))


def _identify_transformers(model: ModelFiles, options: ExportOptions, path: Path | None) -> ModelSource:
    """Choose the PyTorch weights, which the export can be checked against, or else an ONNX file beside them."""
    name, revision = (model.repository.name, model.repository.revision) if model.repository else (None, None)
    unwritable = [] if options.pooling == "none" or options.outputs else read_head(model)[1]
    if unwritable := [each for each in unwritable if each.key not in options.ignore]:
        if options.file is None and tools.version("sentence-transformers") and not _only_onnx(model):
            return ModelSource("sentence_modules", ("sentence-transformers", *_TRANSFORMERS), path, name, revision)
        raise InputError(
            f"{unwritable[0]} is obeyed only through Sentence Transformers itself, with the model's PyTorch weights. "
            'Give those, and in a checkout of optimize run: pip install ".[hf]"'
        )
    exportable = options.file is None and all(map(tools.version, _TRANSFORMERS)) and any(map(model.has, _WEIGHTS))
    file = None if exportable else next(filter(model.has, [options.file] if options.file else _ONNX), None)
    if file is None and options.file:
        raise InputError(f"{model.reference} has no file {options.file}. Correct `export.file`.")
    if file is None:
        return ModelSource("huggingface", _TRANSFORMERS + ("peft",) * model.has(ADAPTER), path, name, revision)
    if model.has(ADAPTER) and ADAPTER not in options.ignore:
        raise InputError(
            f"{ADAPTER}: an adapter cannot be applied to {file}. Give the base's PyTorch weights. "
            f"If the ONNX file has it merged, write `export: {{ignore: {ADAPTER}}}`."
        )
    return ModelSource("onnx_file", ("onnx",), model.file(file), name, revision)


def _identify_folder(model: ModelFiles, options: ExportOptions, path: Path) -> ModelSource:
    if paddle_program(path):
        return ModelSource("paddle", (), path)
    if (path / "saved_model.pb").is_file():
        return ModelSource("tensorflow", _TENSORFLOW, path)
    if "pretrained_cfg" in model.settings("config.json") and not _only_onnx(model):
        return ModelSource("timm_hub", ("timm", *_TORCH), path)
    if model.file("config.json") or model.modules:
        return _identify_transformers(model, options, path)
    raise InputError(f"{path} holds no kind of model that can be read. Give {_KINDS}.")


def identify(model: ModelFiles, options: ExportOptions) -> ModelSource:
    scheme, separator, _ = model.reference.partition("://")
    if separator and scheme not in hub.SCHEMES:
        raise InputError(f"`{scheme}://` is not a source of models. Give {_KINDS}.")
    if found := model.repository:
        if scheme == "timm" or "pretrained_cfg" in model.settings("config.json"):
            return ModelSource("timm_hub", ("timm", *_TORCH), name=found.name, revision=found.revision)
        return _identify_transformers(model, options, None)
    location, function = usercode.split(model.reference, "build")
    try:
        path = locate(location, model.folder)
    except ValueError as error:
        raise InputError(str(error)) from error
    if path.is_dir():
        return _identify_folder(model, options, path)
    match path.suffix.lower():
        case ".onnx":
            return ModelSource("onnx_file", ("onnx",), path)
        case ".pt2":
            return ModelSource("pytorch", _TORCH, path)
        case ".pt" | ".pth" | ".ts" | ".torchscript" | ".jit" if _is_torchscript(path):
            return ModelSource("torchscript", _TORCH, path)
        case ".pt" | ".pth" | ".ckpt" | ".safetensors" | ".bin":
            raise InputError(
                f"{path.name} is neither TorchScript nor any other whole model. If it holds weights, write "
                f"`model: net.py:Class` with `export: {{weights: {path.name}}}`. A YOLO's own tool writes ONNX."
            )
        case ".py":
            usercode.check(path, function)
            return ModelSource("torch_code", _TORCH, path, function)
        case ".keras" | ".h5":
            return ModelSource("tensorflow", _TENSORFLOW, path)
        case ".pdmodel" | ".pdiparams" | ".json" if paddle_program(path.parent):
            return ModelSource("paddle", (), path.parent)
    raise InputError(f"{path.name} is not a kind of model that can be read. Give {_KINDS}.")
