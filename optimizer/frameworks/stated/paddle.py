"""The `inference.yml` of PaddleOCR and PaddleX. They resize with OpenCV."""

import re
from collections.abc import Mapping
from typing import Any

from optimizer.frameworks.stated import RESULTS, Keys, Stated, Unread

_FILE = "inference.yml"
_IMAGENET = {"scale": 1 / 255, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_FILTERS = {"linear": "bilinear", "cubic": "bicubic", "lanczos4": "lanczos"}
_INERT_STEPS = ("ToCHWImage", "KeepKeys", "DetLabelEncode")
# A text detector's task is its map, which `thresh` cuts. The others are for the polygons that are drawn round that.
_POLYGON_KEYS = ("box_thresh", "max_candidates", "unclip_ratio", "use_dilation", "score_mode", "box_type")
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


def _postprocessing(config: Mapping[str, Any]) -> list[Unread]:
    keys = Keys(_FILE, config)
    keys.expect("name", "DBPostProcess")
    return keys.unread(("Topk", "thresh", *_POLYGON_KEYS), RESULTS)


def read(config: Mapping[str, Any]) -> Stated:
    found = Stated(unread=_postprocessing(config.get("PostProcess") or {}))
    model_name = (config.get("Global") or {}).get("model_name", "")
    for step in (config.get("PreProcess") or {}).get("transform_ops", ()):
        ((name, given),) = step.items()
        if name not in _INERT_STEPS:
            keys = Keys(_FILE, given or {})
            found |= Stated(_step(name, keys, model_name), unread=keys.unread(["order"]))
    # PaddleDetection's list of steps.
    return found | Stated(unread=[Unread(_FILE, "Preprocess")] if config.get("Preprocess") else [])
