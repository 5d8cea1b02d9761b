"""The `inference.yml` of PaddleOCR and PaddleX. They resize with OpenCV."""

import re
from collections.abc import Mapping
from typing import Any

from optimizer.frameworks.stated import RESULTS, Keys, Stated, Unread

_FILE = "inference.yml"
_IMAGENET = {"scale": 1 / 255, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_FILTERS = {"linear": "bilinear", "cubic": "bicubic", "lanczos4": "lanczos"}
_INERT_STEPS = ("ToCHWImage", "KeepKeys", "DetLabelEncode", "CTCLabelEncode", "MultiLabelEncode", "ClsLabelEncode")
# Each key of a text detector's, with our name for it and PaddleOCR's default.
_DETECTOR_KEYS = {
    "thresh": ("pixel_threshold", 0.3),
    "box_thresh": ("score", 0.6),
    "unclip_ratio": ("unclip", 1.5),
    "use_dilation": ("dilate", False),
    "max_candidates": ("max_detections", 1000),
}
_MAX_LINE_WIDTH = 3200
_MAX_SIDE = 4000


def _width_first(size: Any) -> list[int]:
    return [size, size] if isinstance(size, int) else list(size[::-1])


def _resize(keys: Keys) -> dict[str, Any]:
    name = keys.get("interpolation", "linear").lower()
    keys.expect("backend", "cv2", "pil")
    found = {"interpolation": _FILTERS.get(name, name), "antialias": keys.get("backend") == "pil"}
    if "resize_short" in keys:
        return found | {"resize": keys["resize_short"], "rounding": "nearest"}
    return found | {"resize": _width_first(keys["size"])}


def _detector_resize(keys: Keys, model_name: str) -> dict[str, Any]:
    found: dict[str, Any] = {"antialias": False}
    if "image_shape" in keys:
        return found | {"resize": list(keys["image_shape"])}
    # PaddleX gives its own detectors a limit, where the operator by itself scales to `resize_long`.
    limited = re.fullmatch(r"PP-OCRv\d_[a-z]+_det", model_name)
    side, kind = keys.get("resize_long", 960 if limited else 736), "max" if limited else "min"
    if "limit_side_len" in keys:
        side, kind = keys["limit_side_len"], "min"
    elif "resize_long" in keys and not model_name:
        kind, found = "resize_long", found | {"multiple_of": 128, "multiple_rounding": "up"}
    limits = {
        "max": {"max_side": side},
        "min": {"min_side": side, "max_side": keys.get("max_side_limit", _MAX_SIDE)},
        "resize_long": {"resize": [side, side], "fit": "inside"},
    }
    return {"rounding": "down", "multiple_of": 32} | limits[keys.get("limit_type", kind)] | found


def _step(name: str, keys: Keys, model_name: str) -> dict[str, Any]:
    match name:
        case "ResizeImage":
            return _resize(keys)
        case "CropImage":
            return {"crop": _width_first(keys.get("size", 224)), "centering": "down"}
        case "DetResizeForTest":
            return _detector_resize(keys, model_name)
        case "RecResizeImg" | "ClsResizeImg":
            _, height, width = keys["image_shape"]
            widths = [width, max(width, _MAX_LINE_WIDTH * (name == "RecResizeImg"))]
            return {"line_height": height, "line_widths": widths, "antialias": False, "mean": 0.5, "std": 0.5}
        case "DecodeImage":
            keys.expect("to_rgb", True, False)
            return {"color": keys.get("img_mode", "rgb" if keys.get("to_rgb", True) else "bgr").lower()}
        case "NormalizeImage":
            keys.expect("channel_num", 3)
            found = {key: keys.get(key, usual) for key, usual in _IMAGENET.items()}
            top, _, bottom = str(found["scale"]).partition("/")
            return found | {"scale": float(top) / float(bottom or 1)}
    keys.refuse(name)
    return {}


def _postprocessing(config: Mapping[str, Any]) -> Stated:
    keys = Keys(_FILE, config)
    keys.expect("name", "DBPostProcess", "CTCLabelDecode")
    keys.expect("score_mode", "fast", "slow")
    settings = {ours: keys.get(key, usual) for key, (ours, usual) in _DETECTOR_KEYS.items()}
    settings["scored_by"] = "outline" if keys.get("score_mode") == "slow" else "box"
    tasks = {"text-detection": settings} if keys.get("name") == "DBPostProcess" else {}
    # The tasks read these.
    return Stated(tasks=tasks, unread=keys.unread(("Topk", "box_type", "character_dict", "use_space_char"), RESULTS))


def read(config: Mapping[str, Any]) -> Stated:
    found = _postprocessing(config.get("PostProcess") or {})
    model_name = (config.get("Global") or {}).get("model_name", "")
    for step in (config.get("PreProcess") or {}).get("transform_ops", ()):
        ((name, given),) = step.items()
        if name not in _INERT_STEPS:
            keys = Keys(_FILE, given or {})
            found |= Stated(_step(name, keys, model_name), unread=keys.unread(["order"]))
    # PaddleDetection's list of steps.
    return found | Stated(unread=[Unread(_FILE, "Preprocess")] if config.get("Preprocess") else [])
