"""For `fidelity.py`: each of Transformers' image processors, beside a graph that takes any image."""

from functools import partial

import numpy as np
import onnx
import transformers
from fidelity_cases import Case, unseen_pictures, write_pictures
from fidelity_defaults import models_by_class
from transformers.models.auto import modeling_auto

from optimizer.runtime import Tensor
from optimizer.runtime.processor import Processor

GRAPH = """<ir_version: 8, opset_import: ["": 17]>
colours (float[n, 3, h, w] pixel_values) => (float[n, 3] logits) {
    logits = ReduceMean<axes = [2, 3], keepdims = 0>(pixel_values)
}"""
INPUTS = [Tensor("pixel_values", "float32", ("n", 3, "h", "w"))]
HEADS = ("IMAGE_CLASSIFICATION", "OBJECT_DETECTION", "SEMANTIC_SEGMENTATION", "ZERO_SHOT_IMAGE_CLASSIFICATION")
# Settings that published models have, and that the defaults do not show.
VARIANTS = {
    "ConvNext, cropped": {"size": {"shortest_edge": 224}},
    "DPT, keeping the aspect ratio": {"keep_aspect_ratio": True, "ensure_multiple_of": 14},
    "DPT, padded": {"do_resize": False, "do_pad": True, "size_divisor": 14},
    "Detr, padded": {"size": {"max_height": 320, "max_width": 320}, "pad_size": {"height": 320, "width": 320}},
    "Donut, wider than tall": {"size": {"height": 240, "width": 320}},
    "EfficientNet, with an offset": {"rescale_offset": True, "rescale_factor": 1 / 127.5, "resample": 0},
    "Sapiens2, padded": {"do_pad": True},
    "PPOCRV5ServerDet, with a least side": {"limit_type": "min", "limit_side_len": 736},
}
# What a class cannot be made without.
NEEDED = {
    "ImageGPT": {"clusters": [[0, 0, 0], [1, 1, 1]]},
    "LayoutLMv2": {"apply_ocr": False},
    "LayoutLMv3": {"apply_ocr": False},
    "TimmWrapper": {"pretrained_cfg": {"input_size": [3, 96, 96], "crop_pct": 0.9, "crop_mode": "border"}},
}


def _problem(processor, release):
    ours = Processor.load(next((release / "tasks").iterdir())).preprocessor
    for picture in unseen_pictures():
        got = next(ours.prepare([picture], INPUTS)).feed["pixel_values"]
        wanted = np.asarray(processor(images=picture, return_tensors="pt")["pixel_values"])
        if got.shape != wanted.shape:
            return f"{picture.size}: {got.shape} for {wanted.shape}"
        if (error := np.abs(got - wanted).mean() / wanted.std()) > 0.01:
            return f"{picture.size}: off by {error:.2g} of the pixels' deviation"
    return None


def _build(name, settings, folder):
    processor = getattr(transformers, f"{name}ImageProcessor")(**NEEDED.get(name, {}), **settings)
    (folder / "model").mkdir()
    if name == "TimmWrapper":
        config = transformers.TimmWrapperConfig.from_dict({"architecture": "resnet18", "num_classes": 3} | NEEDED[name])
        config.save_pretrained(folder / "model")
    else:
        processor.save_pretrained(folder / "model")
        (folder / "model" / "config.json").write_text("{}")
    onnx.save(onnx.parser.parse_model(GRAPH), folder / "model" / "model.onnx")
    return write_pictures(folder), partial(_problem, processor)


def cases(data):
    models = models_by_class()
    served = {model for head in HEADS for model in getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES")}
    for label, settings in (dict.fromkeys(models, {}) | VARIANTS).items():  # noqa: RUF024
        name = label.partition(",")[0]
        task = "Classifying, detecting, segmenting or embedding" if served & set(models[name]) else "Other tasks"
        for bare in (False, True):
            yield Case("processors", label, task, partial(_build, name, settings), bare)
