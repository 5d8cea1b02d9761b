"""Ultralytics' own exports of each head, with random weights, against its own predictor."""

import os
import tempfile

import numpy as np
import onnx
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms.functional import to_tensor

from optimizer import InputError
from optimizer.frameworks.stated import ultralytics as metadata
from optimizer.runtime import masks
from tests.support import pretrained
from tests.support.pretrained import IMAGES, picture, predict

os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": tempfile.gettempdir()}


@pytest.fixture(autouse=True)
def pillow_as_it_was(monkeypatch):
    """Importing Ultralytics replaces this function, for all later tests."""
    monkeypatch.setattr(Image, "open", Image.open)


def export(project, monkeypatch, name, size=64, **options):
    """Returns Ultralytics' model of the exported file."""
    import ultralytics

    monkeypatch.chdir(project.folder)
    torch.manual_seed(0)
    kind = ultralytics.RTDETR if "rtdetr" in name else ultralytics.YOLO
    model = kind(f"{name}.yaml")
    # Until its batch norms have seen data, every image gives the same.
    for layer in model.model.modules():
        layer.momentum = 1
    with torch.no_grad():
        model.model.train()(
            torch.stack(
                [
                    to_tensor(ImageOps.pad(picture(size, size - 9 * n, n), (size, size), color=(114,) * 3))
                    for n in range(6)
                ]
            )
        )
        for key, weights in model.model.named_parameters():
            if ("cv3" in key and key.endswith(".2.bias")) or ("score_head" in key and "bias" in key):
                weights.fill_(-1.5)
            elif "one2one_cv2" in key and key.endswith((".2.bias", ".2.weight")):
                weights.copy_(weights * 0.1 + 2 * ("bias" in key))
            elif "cv3" in key and key.endswith(".2.weight"):
                weights.mul_(0.5)
    (project.folder / model.export(format="onnx", imgsz=size, simplify=False, **options)).rename("model.onnx")
    pretrained.write_images(project)
    return kind("model.onnx")


@pytest.mark.parametrize(
    ("name", "size", "options"), [("yolov8n", 64, {}), ("yolo26n", 64, {"nms": False}), ("rtdetr-l", 160, {})]
)
def test_a_detector_gives_ultralytics_boxes(project, monkeypatch, name, size, options):
    library = export(project, monkeypatch, name, size, **options)
    manifest = project.run("[build]", data=IMAGES)
    assert (manifest["fidelity"]["judge"], manifest["fidelity"]["stages"]["results"]) == ("ultralytics", 5)
    # It is not resized, so that no pixel is rounded otherwise.
    image = picture(size, size, 0) if "rtdetr" in name else picture(size, size - 27, 3)
    wanted, found = library.predict(image, rect=False)[0].boxes.data.numpy(), predict(project, [image])[0]
    wanted = wanted[(wanted[:, 2:4] > wanted[:, :2]).all(axis=1)]
    assert len(found) == len(wanted) > 0
    assert np.array([[*each["box"], each["score"]] for each in found[:5]]) == pytest.approx(wanted[:5, :5], abs=0.01)


def test_a_classifier_has_its_names_and_a_resize_that_smooths_fails(project, monkeypatch):
    library, image = export(project, monkeypatch, "yolov8n-cls"), picture(150, 97)
    project.run("[build]", data=IMAGES)
    wanted, best = library.predict(image)[0], predict(project, [image])[0][0]
    assert best == {
        "label": wanted.names[wanted.probs.top1],
        "score": pytest.approx(float(wanted.probs.top1conf), abs=1e-4),
    }

    export(project, monkeypatch, "yolov8n")
    monkeypatch.setattr(
        metadata, "Stated", lambda found, unread, kind=metadata.Stated: kind(found | {"antialias": True})
    )
    project.fails(InputError, "differs from ultralytics in its preprocessing")


@pytest.mark.parametrize(
    ("head", "task"), [("pose", "pose"), ("seg", "instance-segmentation"), ("obb", "oriented-detection")]
)
def test_the_other_heads_give_ultralytics_shapes(project, monkeypatch, head, task):
    library, image = export(project, monkeypatch, f"yolov8n-{head}"), picture(64, 48, 3)
    manifest = project.run("[build]", data=IMAGES)
    assert (manifest["task"]["name"], manifest["fidelity"]["stages"]["results"]) == (task, 5)
    wanted, best = library.predict(image, rect=False, retina_masks=True)[0], predict(project, [image])[0][0]
    if head == "seg":
        assert (masks.from_run_lengths(best["mask"]) != wanted.masks.data[0].numpy()).mean() < 0.001
    else:
        points = wanted.keypoints.data[0] if head == "pose" else wanted.obb.xyxyxyxy[0]
        assert np.sort(best.get("keypoints") or best["polygon"], 0) == pytest.approx(np.sort(points, 0), abs=0.01)
    project.fails(InputError, f"Write `task: {task}`", "[build]", data=IMAGES, task="detection")


def test_unknown_metadata_stops_a_run_without_ultralytics(project, monkeypatch):
    export(project, monkeypatch, "yolov8n-cls")
    model = onnx.load("model.onnx")
    model.metadata_props.add(key="gamma", value="2.2")
    onnx.save(model, "model.onnx")
    pretrained.uninstall(monkeypatch, "ultralytics")
    project.fails(InputError, "`gamma` in the ONNX file's metadata", "[build]", data=IMAGES)
