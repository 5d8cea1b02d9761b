"""Ultralytics: its predictor, on the ONNX file that it exported."""

import os
import tempfile
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from optimizer.frameworks.judges import Case, Judge
from optimizer.frameworks.pytorch import tolerate_torchvision
from optimizer.runtime import Feed, polygons
from optimizer.runtime.boxes import Boxes
from optimizer.runtime.masks import Patch
from optimizer.runtime.preprocess.images import PIXELS, ImagePreprocessor
from optimizer.runtime.recognition.box_layouts import is_rtdetr
from optimizer.runtime.tasks.detection import Detection

_SETTINGS = {"score": "conf", "iou": "iou", "max_detections": "max_det"}


def _predictor(case: Case) -> Any:
    # It would otherwise report home, install packages, and write its settings among the user's.
    os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": tempfile.gettempdir()}
    tolerate_torchvision()
    from ultralytics import YOLO
    from ultralytics.models.rtdetr import RTDETRPredictor

    task, path = case.processor.task, str(case.request.source.path)
    # An engine has one size, so an image gets the square that Ultralytics gives a batch of mixed sizes.
    settings = {"device": "cpu", "rect": False, "verbose": False, "save": False, "retina_masks": True}
    if isinstance(task, Detection):
        settings |= {name: getattr(task, key) for key, name in _SETTINGS.items() if key in {"score", *case.task_stated}}
    model = YOLO(path, task=case.metadata.get("task"))
    model.predict(
        np.zeros((32, 32, 3), np.uint8), predictor=RTDETRPredictor if is_rtdetr(case.metadata) else None, **settings
    )
    return model.predictor


def _things(found: Any) -> Boxes:
    """Return its boxes, with each one's turned outline, mask or key points."""
    if found.obb is not None:
        outlines = found.obb.xyxyxyxy.numpy()
        return Boxes(polygons.bounds(outlines), found.obb.conf.numpy(), found.obb.cls.numpy(), outlines)
    boxes = Boxes.of(found.boxes.data.numpy())
    if found.keypoints is not None:
        return replace(boxes, shapes=found.keypoints.data.numpy())
    patches = [] if found.masks is None else [Patch.of(mask > 0) for mask in found.masks.data.numpy()]
    return replace(boxes, shapes=np.array(patches, object)) if len(patches) == len(boxes) else boxes


def load(case: Case) -> Judge:
    predictor, task, preprocessor = _predictor(case), case.processor.task, case.processor.preprocessor

    def as_read(image: Any) -> list[Any]:
        grey = case.metadata.get("channels") == "1"
        return [np.asarray(image.convert("L"))[..., None] if grey else np.asarray(image)[..., ::-1].copy()]

    def result(image: Any, feed: Feed) -> Any:
        with torch.inference_mode():
            pixels = torch.tensor(feed[PIXELS])
            (found,) = predictor.postprocess(predictor.inference(pixels), pixels, as_read(image))
        return _things(found) if isinstance(task, Detection) else found.probs.data.numpy()

    assert isinstance(preprocessor, ImagePreprocessor)
    # It can undo no resize but its own.
    own_frame = bool(preprocessor.letterbox) != is_rtdetr(case.metadata) and not preprocessor.crop
    detects = isinstance(task, Detection) and case.metadata.get("task") == task.head and own_frame
    judged = (detects and "clip" not in case.task_stated) or task.name == "classification"
    labels = list(predictor.model.names.values())
    return Judge(
        lambda image: {PIXELS: predictor.preprocess(as_read(image)).numpy()}, result if judged else None, labels=labels
    )
