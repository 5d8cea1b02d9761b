"""What comes with a model: its tokenizer, its class names, and how its images are prepared."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from optimizer.core.options import usercode
from optimizer.frameworks import hub
from optimizer.runtime import InputError
from optimizer.runtime.files import read_text

# Pillow's numbers for its filters, which Hugging Face configs hold.
_RESAMPLE = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_POOLING = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}


@dataclass(frozen=True)
class ModelFiles:
    """The files beside a model, or in its repository on the hub. Nothing is read until it is asked for."""

    reference: str
    folder: Path
    # The local files that were asked for, whether or not they are there.
    looked_for: set[Path] = field(default_factory=set, compare=False)

    @cached_property
    def repository(self) -> hub.Repository | None:
        return hub.repository(self.reference)

    def has(self, name: str) -> bool:
        return self.repository.has(name) if self.repository else self.file(name) is not None

    def file(self, name: str) -> Path | None:
        if self.repository is not None:
            return self.repository.download(name)
        path = self.folder / Path(usercode.split(self.reference, "")[0]).expanduser()
        if name == "tokenizer.json" and path.suffix == ".json" and path.is_file():
            return path
        # Beside a lone file, a config.json may be anyone's. Paddle's graph is the exception, being half of a model.
        if path.is_file() and path.suffix not in (".pdmodel", ".pdiparams", ".json"):
            return None
        found = (path if path.is_dir() else path.parent) / name
        self.looked_for.add(found)
        return found if path.exists() and found.is_file() else None

    def settings(self, name: str) -> dict[str, Any]:
        """Return the JSON or YAML file of this name as a dict, which is empty if there is no such file."""
        path = self.file(name)
        if path is None:
            return {}
        try:
            text = read_text(path)
            found = json.loads(text) if name.endswith(".json") else yaml.safe_load(text)
        except (ValueError, yaml.YAMLError) as error:
            raise InputError(f"{path} cannot be read ({' '.join(str(error).split())}). Copy it again.") from error
        return found if isinstance(found, dict) else {}

    def classes(self) -> tuple[str, ...]:
        if not (names := self.settings("config.json").get("id2label")):
            ranking = (self.settings("inference.yml").get("PostProcess") or {}).get("Topk") or {}
            return tuple(map(str, ranking.get("label_list") or ()))
        return tuple(str(names.get(str(number), number)) for number in range(len(names)))

    def pooling(self) -> tuple[str, bool]:
        """Return how a Sentence Transformers model makes one vector of a text, and whether that has length 1."""
        path = self.file("modules.json")
        try:
            modules = {m["type"].rpartition(".")[2]: m["path"] for m in json.loads(read_text(path))} if path else {}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} cannot be read ({error!r}). Copy it again.") from error
        if "Pooling" not in modules or modules.keys() - {"Transformer", "Pooling", "Normalize"}:
            return "none", False
        modes = [key for key, on in self.settings(f"{modules['Pooling']}/config.json").items() if on is True]
        methods = [_POOLING.get(mode, "none") for mode in modes if mode.startswith("pooling_mode")]
        return methods[0] if len(methods) == 1 else "none", "Normalize" in modules

    def preprocessing(self) -> dict[str, Any]:
        """Return the options of an `images` data set that the model states, if it states any."""
        try:
            if found := self.settings("preprocessor_config.json"):
                return _transformers_preprocessing(found)
            if found := self.settings("config.json").get("pretrained_cfg", {}):
                return _timm_preprocessing(found)
            return _paddle_preprocessing(self.settings("inference.yml"))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"the preprocessing of {self.reference} is not understood ({error!r}). "
                "Write `resize`, `mean` and `std` in the data set."
            ) from error


def _sides(size: Any) -> Any:
    if not isinstance(size, Mapping):
        return size
    return size["shortest_edge"] if "shortest_edge" in size else [size["height"], size["width"]]


def _transformers_preprocessing(config: Mapping[str, Any]) -> dict[str, Any]:
    size = config.get("size")
    found: dict[str, Any] = {"interpolation": _RESAMPLE.get(config.get("resample", 2), "bilinear")}
    longest = size.get("longest_edge") if isinstance(size, Mapping) else config.get("max_size")
    if size is not None and config.get("do_resize", True):
        found["resize"] = _sides(size)
        if config.get("crop_pct") and isinstance(found["resize"], int) and found["resize"] < 384:
            found |= {"resize": int(found["resize"] / config["crop_pct"]), "crop": found["resize"]}
        elif config.get("do_center_crop"):
            found["crop"] = _sides(config["crop_size"])
        elif longest:
            found["max_side"] = longest
        elif isinstance(size, int):
            found["resize"] = [size, size]
    found["scale"] = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0
    if config.get("do_normalize", True) and "image_mean" in config:
        found |= {"mean": config["image_mean"], "std": config["image_std"]}
    return found


def _timm_preprocessing(config: Mapping[str, Any]) -> dict[str, Any]:
    sides = list(config["input_size"][1:])
    larger = [math.floor(side / config.get("crop_pct", 1)) for side in sides]
    return {
        "resize": larger if config.get("crop_mode") == "squash" or sides[0] != sides[1] else larger[0],
        "crop": sides[0] if sides[0] == sides[1] else sides,
        "interpolation": config.get("interpolation", "bilinear"),
        "mean": config["mean"],
        "std": config["std"],
    }


def _paddle_preprocessing(config: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for step in config.get("PreProcess", {}).get("transform_ops", ()):
        ((name, given),) = step.items()
        options = given or {}
        match name:
            case "ResizeImage":
                size = options.get("size", ())
                found["resize"] = options.get("resize_short") or ([size] * 2 if isinstance(size, int) else size[::-1])
            case "CropImage":
                found["crop"] = options["size"] if isinstance(options["size"], int) else options["size"][::-1]
            case "DetResizeForTest":
                found["max_side"] = options.get("resize_long") or options.get("limit_side_len", 960)
                found["multiple_of"] = 32
            case "DecodeImage":
                found["color"] = options.get("img_mode", "rgb").lower()
            case "NormalizeImage":
                top, _, bottom = str(options.get("scale", "1/255")).partition("/")
                found |= {"scale": float(top) / float(bottom or 1), "mean": options["mean"], "std": options["std"]}
            case "ToCHWImage" | "KeepKeys" | "DetLabelEncode":
                pass
            case _:
                raise ValueError(f"the step {name}")
    return found
