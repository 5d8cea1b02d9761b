"""Writes `optimizer/frameworks/stated/image_processors.json` from the installed Transformers.

    python benchmarks/fidelity_defaults.py [CLASS...]

It keeps the classes that the file has, and adds those named, such as `ViT`. `fidelity.py` shows if one is right.
"""

import json
import sys
from pathlib import Path

import numpy as np

from optimizer.frameworks import stated
from optimizer.frameworks.pytorch import tolerate_torchvision

FILE = Path(stated.__file__).with_name("image_processors.json")


def models_by_class():
    """Return the model types that get each image processor, by its name without `ImageProcessor`."""
    tolerate_torchvision()
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    found = {}
    for model, classes in IMAGE_PROCESSOR_MAPPING_NAMES.items():
        name = (classes.get("torchvision") or classes["pil"]).removesuffix("Pil").removesuffix("ImageProcessor")
        found.setdefault(name, []).append(model)
    return dict(sorted(found.items()))


def _ignored(kind):
    """Return the base class's keys that make no difference to this class's pixels."""
    pixels = np.random.default_rng(0).integers(0, 256, (77, 131, 3), np.uint8)
    small = {"size": {"height": 64, "width": 64}} if "height" in dict(kind().size or {}) else {}
    small |= {"apply_ocr": False} if hasattr(kind, "apply_ocr") else {}

    def same(first, second):
        try:
            one, other = (kind(**small | each)(pixels, return_tensors="np")["pixel_values"] for each in (first, second))
        except (ValueError, RuntimeError, TypeError, AttributeError):
            return False
        return np.array_equal(one, other)

    sides = [{"height": side, "width": side} for side in (32, 1400, 1500)]
    crop, values = {"crop_size": sides[0]}, {"image_mean": [0.1] * 3, "image_std": [0.2] * 3}
    trials = {
        "size": ({"size": sides[0], "do_resize": True}, {"size": {"height": 64, "width": 64}, "do_resize": True}),
        "do_center_crop": (crop | {"do_center_crop": True}, crop | {"do_center_crop": False}),
        "do_normalize": (values | {"do_normalize": True}, values | {"do_normalize": False}),
        "pad_size": ({"do_pad": True, "pad_size": sides[1]}, {"do_pad": True, "pad_size": sides[2]}),
    }
    return [key for key, settings in trials.items() if same(*settings)]


def describe(names):
    models = models_by_class()
    import transformers

    found = {}
    for name in sorted(names):
        processor = getattr(transformers, f"{name}ImageProcessor")()
        defaults = json.loads(processor.to_json_string()) | {"default_to_square": processor.default_to_square}
        kept = {
            k: v for k, v in defaults.items() if v is not None and k not in ("image_processor_type", "do_convert_rgb")
        }
        found[name] = {"models": sorted(models[name]), "ignores": _ignored(type(processor)), "defaults": kept}
    return found


if __name__ == "__main__":
    classes = describe({*json.loads(FILE.read_bytes()), *sys.argv[1:]})
    lines = (f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in classes.items())
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
