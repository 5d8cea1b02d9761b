"""The configuration of DeepStream's `nvinfer`, which computes `net-scale-factor * (pixel - offsets)`."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import PositiveInt

from calibration.precisions import FP16, FP32, INT8
from optimizer.backends.engine import BuiltEngine
from optimizer.core.options import AnyCase, InputPath, Options
from optimizer.folding.heads import GRID_OUTPUTS
from optimizer.runtime import InputError, Signature
from optimizer.runtime.preprocess.images import ImagePreprocessor
from optimizer.runtime.processor import Processor
from optimizer.runtime.tasks import Task
from optimizer.runtime.tasks.classification import Classification
from optimizer.runtime.tasks.detection import Detection
from optimizer.runtime.tensors import spell

CONFIG, LABELS = "config_infer.txt", "labels.txt"
FOLDED_PIXELS = "nvinfer feeds FP32, and the engine takes uint8 pixels. Give `fold` `preprocess: false`."
_FOLD = "`fold: {preprocess: false, postprocess: true}` before `build`"
_BOX_PARSER, _LIBRARY = "parse-bbox-func-name", "custom-lib-path"
# The values of `cluster-mode`.
_SUPPRESS, _KEEP_ALL = 2, 4
_NETWORKS = {"detector": 0, "classifier": 1, "segmentation": 2, "other": 100}
_FILTERS = {"nearest": 0, "nearest-exact": 0, "bilinear": 1, "bicubic": 2, "lanczos": 4}
_MODES = {FP32.name: 0, INT8.name: 1, FP16.name: 2}


class DeepStreamOptions(Options):
    data: str = "validation"
    """DeepStream: the `images` data set whose preprocessing `nvinfer` is to repeat."""
    network: Annotated[Literal["classifier", "detector", "segmentation", "other"], AnyCase] | None = None
    """DeepStream: the default is `classifier` for one score a class, `detector` for boxes that a parser reads, and
    else `other`, which passes tensors on."""
    labels: InputPath | None = None
    """DeepStream: a file with a class on each line. The default is a detector's own classes, or else the data's."""
    gie_id: PositiveInt = 1
    """DeepStream: `gie-unique-id`. Each later one of `stages` gets the next."""
    properties: dict[str, str | int | float] = {}
    """DeepStream: more keys for `[property]`, such as a detector's `parse-bbox-func-name`."""


def check(data: ImagePreprocessor) -> None:
    """Raise unless `nvinfer` can prepare a frame as the engine's validation data was prepared."""
    problems = {
        "it has one scale for all channels, and `std` differs between them": len(set(data.std)) > 1,
        "it cannot take a centre `crop`": data.crop is not None,
        "it resizes to one size, and not by the short side": isinstance(data.resize, int) and not data.crop,
        "it has no `max_side` or `multiple_of`": bool(data.max_side or data.multiple_of),
        "it has no `precrop`, `fit`, `min_side` or padding after normalising": bool(
            data.precrop or data.pad_strips or data.fit != "stretch" or data.min_side or data.pads
        ),
        f"it pads with black, and `fill` is {data.fill}": bool(data.letterbox and data.fill),
    }
    if found := [problem for problem, present in problems.items() if present]:
        raise InputError(
            f"nvinfer cannot repeat the preprocessing: {'; '.join(found)}. Validate on a data set that it can "
            "(`resize: [H, W]` or `letterbox` with `fill: 0`, and one `std`), or export the model with the rest in it."
        )


def check_inputs(inputs: Signature) -> None:
    tensor, *others = inputs
    if tensor.pixels:
        raise InputError(FOLDED_PIXELS)
    if others or tensor.dtype != "float32" or len(tensor.shape or ()) != 4:
        raise InputError(f"nvinfer feeds one FP32 image, and the engine takes {', '.join(map(str, inputs))}.")


def check_plan(*, version_compatible: bool, plugins: Sequence[object]) -> None:
    if version_compatible:
        raise InputError("nvinfer cannot load a plan that holds its own runtime. Remove `version_compatible`.")
    if len(plugins) > 1:
        raise InputError("nvinfer loads one library, and `plugins` names several. Link them into one.")


def _input_geometry(engine: BuiltEngine, data: ImagePreprocessor, *, is_plan: bool) -> tuple[list[int], int]:
    """Return channels, height and width, in that order whatever the layout; and the largest batch."""
    check_inputs(engine.inputs)
    tensor = engine.inputs[0]
    span = engine.profiles[0].get(tensor.name) if engine.profiles else None
    batch, *sizes = (span["max"][0], *span["opt"][1:]) if span else tensor.shape or ()
    channels, *sides = (sizes[2], *sizes[:2]) if data.channels_last(tensor) else sizes
    frame = data.input_size(tensor)
    if frame is None or not isinstance(channels, int):
        raise InputError("nvinfer resizes every frame to one size. Give the data set `resize: [H, W]`.")
    if is_plan and tuple(sides) != frame:
        raise InputError(
            f"nvinfer sizes its buffers from the first profile's `opt`, which is {spell(sides)}, and the frames are "
            f"{spell(frame)}. Make that the `opt` of the first profile in `shapes`."
        )
    return [channels, *frame], batch if isinstance(batch, int) else 1


def _choose_network_type(engine: BuiltEngine, task: Task, options: DeepStreamOptions) -> tuple[str, list[str]]:
    """Return the kind of network, and warnings. nvinfer's own parsers read probabilities, and a grid of boxes."""
    outputs, warnings = engine.description.outputs, []
    scores = len(outputs) == 1 and len(outputs[0].shape or ()) == 2
    detects = isinstance(task, Detection)
    grid = all(any(part in tensor.name for tensor in outputs) for part in GRID_OUTPUTS)
    parsed = grid or _BOX_PARSER in options.properties
    network = options.network or ("detector" if parsed else "classifier" if scores and not detects else "other")
    if not parsed and (network == "detector" or (detects and options.network is None)):
        layout = task.layout if isinstance(task, Detection) else "of these outputs"
        advice = (
            f"nvinfer's own parser cannot read the boxes in {', '.join(map(str, outputs))}. Add {_FOLD}, or name a "
            f"parser for the layout {layout} in `properties`, with `{_BOX_PARSER}` and `{_LIBRARY}`"
        )
        if network == "detector":
            raise InputError(f"{advice}.")
        warnings.append(f"{advice}. Until then it only passes the tensors on")
    logits = isinstance(task, Classification) and task.activation != "none"
    if network == "classifier" and logits and "parse-classifier-func-name" not in options.properties:
        advice = f"nvinfer's classifier takes scores for probabilities, and the engine gives logits. Add {_FOLD}"
        if options.network:
            raise InputError(f"{advice}.")
        warnings.append(f"{advice}. Until then its confidences are wrong, and it drops a class that scores below 0")
    return network, warnings


def _thresholds(task: Task) -> dict[str, Any]:
    """Return the keys of `[class-attrs-all]`. Where the task suppresses overlaps, so does nvinfer."""
    found = (
        {"pre-cluster-threshold": task.threshold, "nms-iou-threshold": task.iou} if isinstance(task, Detection) else {}
    )
    return {key: value for key, value in found.items() if value is not None}


def stage_keys(stage: int, only: Sequence[int], options: DeepStreamOptions) -> dict[str, Any]:
    """Return the keys of a primary network, or of a secondary one that runs on `only` these classes, or on all."""
    if not stage:
        return {"process-mode": 1}
    keys = {"gie-unique-id": options.gie_id + stage, "process-mode": 2, "operate-on-gie-id": options.gie_id}
    return keys | ({"operate-on-class-ids": ";".join(map(str, only))} if only else {})


def configure(
    engine: BuiltEngine, processor: Processor, classes: Sequence[str], options: DeepStreamOptions, stage: dict[str, Any]
) -> tuple[dict[str, str], list[str]]:
    """Return the files by name, and warnings. The engine must be one that DeepStream can load."""
    file_key, data, task = engine.definition.deepstream, processor.preprocessor, processor.task
    assert file_key is not None and isinstance(data, ImagePreprocessor)
    plugins = engine.description.settings.get("plugins", [])
    check(data)
    check_plan(version_compatible=engine.description.settings.get("version_compatible", False), plugins=plugins)
    dims, batch = _input_geometry(engine, data, is_plan=file_key != "onnx-file")
    outputs = engine.description.outputs
    network, warnings = _choose_network_type(engine, task, options)
    if file_key == "onnx-file":
        warnings.append("DeepStream will build its own engine from the ONNX file, and that one is not validated")
    if options.labels is None and (isinstance(task, Detection) or (stage and isinstance(task, Classification))):
        classes = task.labels or classes
    if not classes and len(outputs) == 1 and len(shape := outputs[0].shape or ()) == 2 and isinstance(shape[1], int):
        classes = list(map(str, range(shape[1])))
    if network == "detector" and not classes:
        raise InputError("a detector needs its classes. Name a file of them with `labels`.")
    properties: dict[str, Any] = {
        "gpu-id": engine.target.device or 0,
        "gie-unique-id": options.gie_id,
        file_key: engine.description.file,
        "batch-size": batch,
        "network-mode": _MODES.get(engine.description.asked, 0),
        "network-type": _NETWORKS[network],
        "network-input-order": int(data.channels_last(engine.inputs[0])),
        "infer-dims": ";".join(map(str, dims)),
        "model-color-format": 2 if dims[0] == 1 else int(data.color == "bgr"),
        "net-scale-factor": f"{data.scale / data.std[0]:.10g}",
        "offsets": ";".join(f"{mean / data.scale:.10g}" for mean in data.mean * (dims[0] // len(data.mean))),
        "maintain-aspect-ratio": int(bool(data.letterbox)),
        "symmetric-padding": int(bool(data.letterbox)),
        "scaling-filter": _FILTERS[data.interpolation],
        "output-blob-names": ";".join(engine.description.output_names),
    } | stage
    if classes:
        properties["labelfile-path"] = LABELS
    if network == "detector":
        properties["num-detected-classes"] = len(classes)
    if network == "other":
        properties["output-tensor-meta"] = 1
    if clash := sorted(options.properties.keys() & properties.keys()):
        raise InputError(f"`properties` would replace `{clash[0]}`, which follows from what was validated. Remove it.")
    thresholds = _thresholds(task) if network == "detector" else {}
    if thresholds:
        properties["cluster-mode"] = _SUPPRESS if "nms-iou-threshold" in thresholds else _KEEP_ALL
    if plugins:
        properties[_LIBRARY] = plugins[0]
        if _LIBRARY in options.properties:
            warnings.append(f"nvinfer loads one library, so the one in `{_LIBRARY}` must be linked to {plugins[0]}")
    lines = [f"{key}={value}" for key, value in (properties | options.properties).items()]
    odd = [line for line in lines if not line.isprintable() or line[0] in "[#"]
    odd += [output.name for output in outputs if ";" in output.name]
    if odd:
        raise InputError(f"nvinfer's format cannot hold {odd[0]!r}.")
    if odd := [name for name in classes if not name.strip() or re.search("[;\n\r]", name)]:
        raise InputError(f"nvinfer's {LABELS} cannot hold the class {odd[0]!r}. Give `package` other `labels`.")
    # A classifier's labels share one line, since each line is an attribute.
    files = {LABELS: (";" if network == "classifier" else "\n").join(classes) + "\n"} if classes else {}
    if thresholds:
        lines += ["", "[class-attrs-all]", *(f"{key}={value}" for key, value in thresholds.items())]
    text = "\n".join([f"# Validated with {engine.description.runtime}.", "[property]", *lines, ""])
    return files | {CONFIG: text}, warnings
