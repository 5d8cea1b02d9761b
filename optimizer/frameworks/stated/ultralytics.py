"""The metadata that Ultralytics writes into an ONNX file, as its predictor reads it."""

from typing import Any

from optimizer.frameworks.stated import Keys, Stated
from optimizer.runtime.recognition import ModelInfo, box_layouts

# `args` are those of the export, and are in the graph. The task reads the head and the names.
_INERT = (
    *("author", "description", "date", "version", "license", "docs", "batch", "stride", "args", "channels", "dla"),
    *("names", "head", "end2end", "kpt_shape", "kpt_names"),
)


def exported_by_ultralytics(metadata: Any) -> bool:
    return bool(metadata.get("author") == "Ultralytics")


def read_metadata(model: ModelInfo) -> Stated:
    if not exported_by_ultralytics(model.metadata):
        return Stated()
    # A key with a dot is another tool's, such as a quantiser's.
    keys = Keys("the ONNX file's metadata", {key: value for key, value in model.metadata.items() if "." not in key})
    keys.expect("task", "detect", "segment", "pose", "obb", "classify", "semantic", "depth")
    size = list(box_layouts.input_size(model) or model.literal("imgsz") or (640, 640))
    if keys.get("task") == "classify":
        found: dict[str, Any] = {"resize": size[0] if size[0] == size[1] else size, "crop": size}
    elif box_layouts.is_rtdetr(model.metadata):
        found = {"resize": size, "antialias": False}
    else:
        found = {"letterbox": size, "centering": "down", "antialias": False}
    return Stated(found | {"scale": 1 / 255}, unread=keys.unread([*_INERT, "imgsz"]))
