"""The settings of Transformers' image processors.

A saved file may leave keys out, and one key means different things to different classes. `image_processors.json` has
the facts of each class that is understood, and `_RULES` has what a class does otherwise than the base class.
"""

import json
import re
from collections.abc import Callable, Mapping
from functools import cache
from importlib import resources
from typing import Any

from optimizer.frameworks.model_files import ModelFiles
from optimizer.frameworks.stated import Keys, Stated

# Our options so far, which a rule changes in place.
Found = dict[str, Any]
# Pillow's numbers for its filters.
_RESAMPLE = {0: "nearest-exact", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_LARGEST_SIDE = 3000
_UNKNOWN_CLASS = {"do_resize": True, "do_rescale": True, "do_normalize": True}
_INERT = (
    *("image_processor_type", "feature_extractor_type", "do_convert_rgb", "data_format", "input_data_format"),
    *("device", "disable_grouping", "return_tensors", "image_seq_length", "apply_ocr"),
    # For labels, in training.
    *("format", "do_convert_annotations", "ignore_index", "num_labels", "mask_size", "mask_pad_size"),
    # Each is read where the switch that it belongs to is on.
    *("size", "max_size", "crop_size", "pad_size", "resample", "rescale_factor", "image_mean", "image_std"),
)


@cache
def known_classes() -> dict[str, dict[str, Any]]:
    """Return each class's `defaults`, the keys that it `ignores`, and the `models` that get it by default."""
    found: dict[str, dict[str, Any]] = json.loads((resources.files(__package__) / "image_processors.json").read_bytes())
    return found


def processor_settings(model: ModelFiles, part: str) -> tuple[str, dict[str, Any]]:
    """Return the file that has the settings of an `image_processor` or a `feature_extractor`, and those."""
    nested = model.settings("processor_config.json").get(part)
    name = "processor_config.json" if nested else "preprocessor_config.json"
    return name, nested or model.settings(name)


def _pair(size: Any) -> list[int]:
    if isinstance(size, Mapping):
        return [size["height"], size["width"]]
    return [size, size] if isinstance(size, int) else list(size)


def _resize(keys: Keys) -> Found:
    size = keys["size"]
    longest = keys.get("max_size", keys.defaults.get("size", {}).get("longest_edge"))
    if isinstance(size, int) and longest:
        size = {"shortest_edge": size, "longest_edge": longest}
    elif isinstance(size, int) and not keys.get("default_to_square", True):
        size = {"shortest_edge": size}
    match size if isinstance(size, Mapping) else dict(zip(("height", "width"), _pair(size), strict=True)):
        case {"shortest_edge": int(short)} if short > _LARGEST_SIDE:
            # To some classes it is a count of pixels.
            pass
        case {"shortest_edge": int(short), "longest_edge": int(long)}:
            return {"resize": short, "max_side": long, "rounding": "detr"}
        case {"shortest_edge": int(short)}:
            return {"resize": short}
        case {"longest_edge": int(long)} if long <= _LARGEST_SIDE:
            return {"resize": [long, long], "fit": "inside", "rounding": "half-up"}
        case {"max_height": int(height), "max_width": int(width)}:
            return {"resize": [height, width], "fit": "inside", "rounding": "down"}
        case {"height": int(height), "width": int(width)}:
            return {"resize": [height, width]}
    keys.refuse("size")
    return {}


def _base_class(keys: Keys) -> Found:
    found: Found = {"scale": keys.get("rescale_factor", 1 / 255) if keys.get("do_rescale") else 1.0}
    keys.get("default_to_square")
    if keys.get("do_resize"):
        keys.expect("resample", *_RESAMPLE)
        found["interpolation"] = _RESAMPLE.get(keys.get("resample", 2), "bilinear")
        found |= _resize(keys) if "size" in keys else {}
    if keys.get("do_center_crop"):
        size = keys.get("crop_size")
        size = size.get("shortest_edge", size) if isinstance(size, Mapping) else size
        if size is None or (isinstance(size, Mapping) and "height" not in size):
            keys.refuse("crop_size")
        else:
            found["crop"] = _pair(size)
    if keys.get("do_normalize") and "image_mean" in keys:
        found |= {"mean": keys["image_mean"], "std": keys["image_std"]}
    # With no size, it pads to the largest image of a batch. Here images of different sizes share none.
    if keys.get("do_pad") and isinstance(keys.get("pad_size"), Mapping):
        found["pad_to"] = _pair(keys["pad_size"])
    return found


def _crop_pct_below_384(keys: Keys, found: Found) -> None:
    keys.expect("do_center_crop", False)
    if isinstance(side := found.get("resize"), int):
        found |= {"resize": int(side / keys["crop_pct"]), "crop": side} if side < 384 else {"resize": [side, side]}
    keys.get("crop_pct")


def _crop_pct(keys: Keys, found: Found) -> None:
    if size := found.get("resize"):
        height, width = (int(side / keys["crop_pct"]) for side in _pair(size))
        found["resize"] = height if height == width else [height, width]


def _one_seventh_larger(keys: Keys, found: Found) -> None:
    if isinstance(found.get("resize"), int):
        found["resize"] = int(256 / 224 * found["resize"])


def _crop_first(keys: Keys, found: Found) -> None:
    if found.pop("crop", None):
        shares = {side / crop for side, crop in zip(_pair(keys["size"]), _pair(keys["crop_size"]), strict=True)}
        if len(shares) > 1 or max(shares) > 1:
            keys.refuse("crop_size")
        found |= {"precrop": min(*shares, 1), "centering": "down"}


def _kept_aspect_ratio(keys: Keys, found: Found) -> None:
    keep, multiple, divisor = (keys.get(key) for key in ("keep_aspect_ratio", "ensure_multiple_of", "size_divisor"))
    if "resize" in found:
        found |= {"fit": "nearest" if keep else "stretch", "multiple_of": multiple}
    if keys.get("do_pad") and divisor:
        found["pad_multiple"] = divisor


def _size_divisor(rounding: str) -> Callable[[Keys, Found], None]:
    def rule(keys: Keys, found: Found) -> None:
        if (divisor := keys.get("size_divisor")) and keys.get("do_resize"):
            found |= {"multiple_of": divisor, "multiple_rounding": rounding}

    return rule


def _whole_patches(keys: Keys, found: Found) -> None:
    if found.get("rounding") == "detr":
        found |= {"multiple_of": 16, "multiple_rounding": "down"}


def _limit_of_five_thirds(keys: Keys, found: Found) -> None:
    if isinstance(side := found.get("resize"), int):
        found |= {"max_side": int(1333 / 800 * side), "rounding": "half-up"}


def _mirrored_padding(keys: Keys, found: Found) -> None:
    # Older files have the divisor as `pad_size`.
    step = keys["pad_size"] if isinstance(keys.get("pad_size"), int) else keys["size_divisor"]
    if keys.get("do_pad"):
        found.pop("pad_to", None)
        found["mirror_multiple"] = step


def _unpadded(keys: Keys, found: Found) -> None:
    """For a class that pads in a way of its own."""
    keys.expect("do_pad", False)


def _bgr(keys: Keys, found: Found) -> None:
    found["color"] = "bgr"


def _always_pads(keys: Keys, found: Found) -> None:
    if "pad_size" in keys:
        found["pad_to"] = _pair(keys["pad_size"])


def _no_antialias(keys: Keys, found: Found) -> None:
    found["antialias"] = False


def _flip_channels(keys: Keys, found: Found) -> None:
    found["color"] = "bgr" if keys.get("do_flip_channel_order") else "rgb"


def _flip_after_normalising(keys: Keys, found: Found) -> None:
    found |= {"color": "bgr"} | {key: found[key][::-1] for key in ("mean", "std") if isinstance(found.get(key), list)}


def _resize_short(keys: Keys, found: Found) -> None:
    if keys.get("do_resize") and "resize_short" in keys:
        found |= {"resize": keys["resize_short"], "rounding": "nearest"}


def _offset_and_second_std(keys: Keys, found: Found) -> None:
    mean, std = (value if isinstance(value, list) else [value] for value in (found.get("mean", 0), found.get("std", 1)))
    if keys.get("rescale_offset") and keys.get("do_rescale"):
        found["mean"] = [value + 1 for value in mean]
    if keys.get("include_top"):
        found["std"] = [own * again for own, again in zip(std * (3 // len(std)), keys["image_std"], strict=True)]


def _fit_when_padding(keys: Keys, found: Found) -> None:
    if keys.get("do_pad") and "resize" in found:
        found |= {"fit": "inside", "rounding": "down", "crop": found["resize"]}


def _limit_side(keys: Keys, found: Found) -> None:
    side, most = keys["limit_side_len"], keys["max_side_limit"]
    keys.expect("limit_type", "max", "min")
    if keys.get("do_resize"):
        found |= {"max_side": side} if keys["limit_type"] == "max" else {"min_side": side, "max_side": most}
        found |= {"rounding": "down", "multiple_of": 32}


def _square_of_mean_colour(keys: Keys, found: Found) -> None:
    keys.expect("do_resize", True)
    if "resize" in found:
        found |= {"fit": "inside", "rounding": "nearest"}
        keys.get("background_color")
        keys.expect("do_pad", True)
        found |= {"crop": found["resize"], "crop_fill": [int(255 * value) for value in keys["image_mean"]]}


def _thumbnail_on_black(keys: Keys, found: Found) -> None:
    for key in ("do_resize", "do_thumbnail", "do_pad"):
        keys.expect(key, True)
    for key in ("do_align_long_axis", "do_center_crop"):
        keys.expect(key, False)
    if size := found.get("resize"):
        # A list of sizes has the width first.
        size = _pair(size)[:: -1 if isinstance(keys["size"], list) else 1]
        found |= {"resize": min(size), "thumbnail": size, "crop": size}


_RULES: dict[str, tuple[Callable[[Keys, Found], None], ...]] = {
    "BridgeTower": (_limit_of_five_thirds, _size_divisor("down")),
    "CHMv2": (_kept_aspect_ratio,),
    "ConvNext": (_crop_pct_below_384,),
    "DPT": (_kept_aspect_ratio,),
    "DeepseekVL": (_square_of_mean_colour,),
    "DepthPro": (_no_antialias,),
    "Donut": (_thumbnail_on_black,),
    "EfficientNet": (_offset_and_second_std,),
    "Eomt": (_unpadded,),
    "GLPN": (_size_divisor("down"),),
    "Janus": (_square_of_mean_colour,),
    "LayoutLMv2": (_bgr,),
    "Levit": (_one_seventh_larger,),
    "Llava": (_unpadded,),
    "Mask2Former": (_size_divisor("up"), _always_pads),
    "MaskFormer": (_size_divisor("up"), _always_pads),
    "MobileViT": (_flip_channels,),
    "OneFormer": (_always_pads,),
    "PPDocLayoutV2": (_no_antialias,),
    "PPDocLayoutV3": (_no_antialias,),
    "PPDocLayoutV4": (_no_antialias,),
    "PPLCNet": (_resize_short, _size_divisor("up"), _flip_after_normalising),
    "PPOCRV5ServerDet": (_limit_side, _flip_after_normalising),
    "Perceiver": (_crop_first,),
    "PoolFormer": (_crop_pct,),
    "PromptDepthAnything": (_kept_aspect_ratio,),
    "RfDetr": (_no_antialias,),
    "Sapiens2": (_fit_when_padding,),
    "Swin2SR": (_mirrored_padding,),
    "TextNet": (_size_divisor("up"),),
    "Vilt": (_limit_of_five_thirds, _size_divisor("down")),
    "Yolos": (_whole_patches,),
}
# These keep so many boxes whatever their queries.
_TOP_BOXES = {"ConditionalDetr": 100, "DeformableDetr": 100}


def _class_name(given: Mapping[str, Any], model_type: str | None) -> str | None:
    if named := given.get("image_processor_type") or given.get("feature_extractor_type"):
        return re.sub("(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", named)
    return next((name for name, known in known_classes().items() if model_type in known["models"]), None)


def read(model: ModelFiles) -> Stated | None:
    file, given = processor_settings(model, "image_processor")
    if not given:
        return None
    name = _class_name(given, model.settings("config.json").get("model_type"))
    known = known_classes().get(name or "")
    ignored = dict.fromkeys(known["ignores"] if known else ())
    defaults = {
        key: value for key, value in (known["defaults"] if known else _UNKNOWN_CLASS).items() if key not in ignored
    }
    keys = Keys(file, given | ignored, defaults)
    if name and not known:
        keys.refuse("image_processor_type" if "image_processor_type" in given else "feature_extractor_type")
    found = _base_class(keys)
    for rule in _RULES.get(name or "", ()) if name else [_crop_pct_below_384] * ("crop_pct" in given):
        rule(keys, found)
    if found.keys() & {"crop", "precrop", "pad_to", "pad_multiple", "mirror_multiple"}:
        found |= {"centering": "down", "placement": "stretch"}
    tasks: dict[str, dict[str, Any]] = {
        "segmentation": {"reduce_labels": any([keys.get("do_reduce_labels"), keys.get("reduce_labels")])},
        "detection": {"max_detections": _TOP_BOXES.get(name or "")},
    }
    return Stated(found, tasks, keys.unread(_INERT))
