"""The configuration of DeepStream's `nvinfer`, which computes `net-scale-factor * (pixel - offsets)`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import PositiveInt

from calibration.precisions import FP16, FP32, INT8
from optimizer.backends import Engine, backend
from optimizer.data.preprocessing import Preprocessing
from optimizer.errors import InputError
from optimizer.options import AnyCase, InputPath, Options

CONFIG, LABELS = "config_infer.txt", "labels.txt"
_NETWORKS = {"detector": 0, "classifier": 1, "segmentation": 2, "other": 100}
_FILTERS = {"nearest": 0, "bilinear": 1, "bicubic": 2, "lanczos": 4}
_MODES = {FP32.name: 0, INT8.name: 1, FP16.name: 2}


class DeepStreamOptions(Options):
    data: str = "validation"
    """DeepStream: the `images` data set whose preprocessing `nvinfer` is to repeat."""
    network: Annotated[Literal["classifier", "detector", "segmentation", "other"], AnyCase] | None = None
    """DeepStream: the default is `classifier` for one score a class, and else `other`, which passes tensors on."""
    labels: InputPath | None = None
    """DeepStream: a file with a class on each line. The default is the data's classes, or the model's."""
    gie_id: PositiveInt = 1
    """DeepStream: `gie-unique-id`."""
    properties: dict[str, str | int | float] = {}
    """DeepStream: more keys for `[property]`, such as a detector's `parse-bbox-func-name`."""


def check(data: Preprocessing) -> None:
    """Raise unless `nvinfer` can prepare a frame as the engine's validation data was prepared."""
    problems = {
        "it has one scale for all channels, and `std` differs between them": len(set(data.std)) > 1,
        "it cannot take a centre `crop`": data.crop is not None,
        "it resizes to one size, and not by the short side": isinstance(data.resize, int) and not data.crop,
        "it has no `max_side` or `multiple_of`": bool(data.max_side or data.multiple_of),
        f"it pads with black, and `fill` is {data.fill}": bool(data.letterbox and data.fill),
    }
    if found := [problem for problem, present in problems.items() if present]:
        raise InputError(
            f"nvinfer cannot repeat the preprocessing: {'; '.join(found)}. Validate on a data set that it can "
            "(`resize: [H, W]` or `letterbox` with `fill: 0`, and one `std`), or export the model with the rest in it."
        )


def _geometry(engine: Engine, data: Preprocessing) -> tuple[list[int], bool, int]:
    """Channels, height and width; whether channels come last; and the largest batch."""
    tensor, *others = engine.inputs
    if tensor.pixels:
        raise InputError("nvinfer feeds FP32, and the engine takes uint8 pixels. Give `fold` `preprocess: false`.")
    if others or tensor.dtype != "float32" or len(tensor.shape or ()) != 4:
        raise InputError(f"nvinfer feeds one FP32 image, and the engine takes {', '.join(map(str, engine.inputs))}.")
    last = data.channels_last(tensor)
    span = engine.profiles[0].get(tensor.name) if engine.profiles else None
    batch, *sizes = span["max"] if span else tensor.shape or ()
    channels, *sides = (sizes[2], *sizes[:2]) if last else sizes
    dims = [channels, *(data.size or sides)]
    if not all(isinstance(size, int) for size in dims) or not (
        data.size or all(isinstance(d, int) for d in (tensor.shape or ())[1:])
    ):
        raise InputError("nvinfer resizes every frame to one size. Give the data set `resize: [H, W]`.")
    return list(map(int, dims)), last, batch if isinstance(batch, int) else 1


def configure(
    engine: Engine, data: Preprocessing, classes: Sequence[str], options: DeepStreamOptions
) -> tuple[dict[str, str], list[str]]:
    """The files by name, and what their user should know. The engine must be one that DeepStream can load."""
    file_key = backend(engine.target).deepstream
    assert file_key is not None
    dims, last, batch = _geometry(engine, data)
    outputs = engine.description.outputs
    first_shape = outputs[0].shape or ()
    scores = len(outputs) == 1 and len(first_shape) == 2
    network = options.network or ("classifier" if scores else "other")
    warnings = []
    if file_key == "onnx-file":
        warnings.append("DeepStream will build its own engine from the ONNX file, and that one is not validated")
    if not classes and scores and isinstance(count := first_shape[1], int):
        classes = list(map(str, range(count)))
    if network == "detector" and not classes:
        raise InputError("a detector needs its classes. Name a file of them with `labels`.")
    properties: dict[str, Any] = {
        "gpu-id": engine.target.device or 0,
        "gie-unique-id": options.gie_id,
        file_key: engine.description.file,
        "batch-size": batch,
        "network-mode": _MODES.get(engine.description.asked, 0),
        "network-type": _NETWORKS[network],
        "network-input-order": int(last),
        "infer-dims": ";".join(map(str, [*dims[1:], dims[0]] if last else dims)),
        "model-color-format": 2 if dims[0] == 1 else int(data.color == "bgr"),
        "net-scale-factor": f"{data.scale / data.std[0]:.10g}",
        "offsets": ";".join(f"{mean / data.scale:.10g}" for mean in data.mean * (dims[0] // len(data.mean))),
        "maintain-aspect-ratio": int(bool(data.letterbox)),
        "symmetric-padding": int(bool(data.letterbox)),
        "scaling-filter": _FILTERS[data.interpolation],
        "output-blob-names": ";".join(engine.description.output_names),
    }
    if classes:
        properties["labelfile-path"] = LABELS
    if network == "detector":
        properties["num-detected-classes"] = len(classes)
    if network == "other":
        properties["output-tensor-meta"] = 1
    if clash := sorted(options.properties.keys() & properties.keys()):
        raise InputError(f"`properties` would replace `{clash[0]}`, which follows from what was validated. Remove it.")
    lines = [f"{key}={value}" for key, value in (properties | options.properties).items()]
    odd = [line for line in lines if not line.isprintable() or line[0] in "[#"]
    odd += [output.name for output in outputs if ";" in output.name]
    if odd:
        raise InputError(f"nvinfer's format cannot hold {odd[0]!r}.")
    # A classifier's labels share one line, since each line is an attribute.
    names = (" ".join(name.replace(";", ",").split()) for name in classes)
    files = {LABELS: (";" if network == "classifier" else "\n").join(names) + "\n"} if classes else {}
    return files | {CONFIG: "\n".join(["[property]", *lines, ""])}, warnings
