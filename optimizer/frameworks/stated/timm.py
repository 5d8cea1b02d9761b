"""timm's `pretrained_cfg`, as its evaluation transform reads it."""

import math
from collections.abc import Mapping
from typing import Any

from optimizer.frameworks.stated import Keys, Stated

_DEFAULTS = {
    "input_size": (3, 224, 224),
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}
# The `test_` sizes are for benchmarks that ask for them.
_INERT = (
    *("test_input_size", "test_crop_pct", "min_input_size", "fixed_input_size", "pool_size", "num_classes"),
    *("first_conv", "classifier", "label_offset", "label_names", "label_descriptions", "architecture", "tag"),
    *("url", "file", "hf_hub_id", "hf_hub_filename", "source", "custom_load", "license", "description", "notes"),
    *("origin_url", "paper_name", "paper_ids"),
)


def read(config: Mapping[str, Any]) -> Stated:
    keys = Keys("config.json", config, _DEFAULTS)
    keys.expect("crop_mode", "center", "squash", "border")
    sides = list(keys["input_size"][1:])
    larger = [math.floor(side / keys["crop_pct"]) for side in sides]
    found: dict[str, Any] = {"resize": larger, "crop": sides[0] if sides[0] == sides[1] else sides}
    if keys["crop_mode"] == "border":
        fill = [round(255 * value) for value in keys["mean"]]
        found |= {"fit": "inside", "crop_fill": fill, "centering": "torchvision"}
    elif keys["crop_mode"] != "squash":
        found |= {"resize": larger[0]} if larger[0] == larger[1] else {"fit": "outside"}
    found |= {key: keys[key] for key in ("interpolation", "mean", "std")}
    return Stated(found, unread=keys.unread(_INERT))
