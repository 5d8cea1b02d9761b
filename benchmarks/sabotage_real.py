"""The trained networks of the sabotage benchmark. Each is made from the data folder and a work folder."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import sabotage_tasks as tasks
import workloads
from PIL import Image
from sabotage_tasks import Network, Task, only

from calibration.graphs.session import Session
from optimizer.runtime.tasks.detection import Detection
from optimizer.runtime.tensors import Array, Feed

DIGITS = Path(__file__).parents[1] / "examples" / "digits"
_SIDE = 320


def _digits(feed: Callable[[Array], Feed], model: Path, batch: int) -> Network:
    calibration, validation = (np.load(DIGITS / f"{role}.npz") for role in ("calibration", "validation"))
    return Network(
        model, feed(calibration["image"]), feed(validation["image"]), tasks.classifier(validation["label"]), batch
    )


def digits(data: Path, work: Path) -> Network:
    return _digits(lambda images: {"image": images}, DIGITS / "digits.onnx", 64)


def mnist(data: Path, work: Path) -> Network:
    """On the same digits, enlarged. They are not what it was trained on, so many of its decisions are close."""

    def enlarged(images: Array) -> Feed:
        large = np.stack([Image.fromarray(image[0]).resize((20, 20), Image.Resampling.BILINEAR) for image in images])
        return {"Input3": np.pad(large, ((0, 0), (4, 4), (4, 4)))[:, None]}

    return _digits(enlarged, data / "onnx" / "mnist.onnx", 1)


def _coco(data: Path, count: int, people: bool = False) -> tuple[Array, list[Array]]:
    """Letterboxed RGB images and their true boxes. With `people`, those that show the largest person."""
    coco = json.loads((data / "coco" / "instances.json").read_text())
    numbers = {category["id"]: number for number, category in enumerate(coco["categories"])}
    boxes = {image["id"]: [] for image in coco["images"]}
    for box in coco["annotations"]:
        if not box["iscrowd"]:
            boxes[box["image_id"]].append([*box["bbox"], 1, numbers[box["category_id"]]])
    chosen = coco["images"]
    if people:
        chosen.sort(key=lambda image: -max((row[2] * row[3] for row in boxes[image["id"]] if row[5] == 0), default=0))
    pixels, truth = np.full((count, _SIDE, _SIDE, 3), 114, np.float32), []
    for canvas, entry in zip(pixels, chosen, strict=False):
        image = Image.open(data / "coco" / "images" / entry["file_name"]).convert("RGB")
        scale = _SIDE / max(image.size)
        image.thumbnail((_SIDE, _SIDE))
        canvas[: image.height, : image.width] = image
        truth.append(np.reshape(boxes[entry["id"]], (-1, 6)) * [scale, scale, scale, scale, 1, 1])
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2)), truth


def yolov5n(data: Path, work: Path) -> Network:
    pixels, truth = _coco(data, 64)

    def found(outputs: Feed) -> list[Array]:
        return [
            tasks.detections(rows[:, :4], rows[:, 4] * rows[:, 5:].max(axis=1), rows[:, 5:].argmax(axis=1), 0.25)
            for rows in only(outputs)
        ]

    classes = tasks.Classes(
        lambda y: np.concatenate(found(y))[:, 5],
        lambda name: Detection(layout="yolov5", outputs=(name,), score=0.25, iou=0.45, max_detections=300),
    )
    calibration, validation = {"images": pixels[:32] / 255}, {"images": pixels[32:] / 255}
    task = Task("raw boxes and scores", "mAP", lambda y: tasks.average_precision(found(y), truth[32:]), classes=classes)
    return Network(data / "yolo" / "yolov5n.onnx", calibration, validation, [task], batch=1, first=4, commonest=1)


def _faces(outputs: Feed, threshold: float) -> list[Array]:
    boxes, scores = [], []
    for stride in (8, 16, 32):
        cells = np.indices((_SIDE // stride,) * 2).reshape(2, -1)[::-1].T
        raw = outputs[f"bbox_{stride}"]
        boxes.append(stride * np.concatenate([cells + raw[..., :2], np.exp(raw[..., 2:].clip(max=9))], axis=-1))
        scores.append(np.sqrt(outputs[f"cls_{stride}"] * outputs[f"obj_{stride}"])[..., 0])
    images = zip(np.concatenate(boxes, axis=1), np.concatenate(scores, axis=1), strict=True)
    return [tasks.detections(rows, chances, np.zeros(len(rows)), threshold) for rows, chances in images]


def yunet(data: Path, work: Path) -> Network:
    """COCO marks no faces, so the true ones are model-labelled: those that the FP32 model is sure of."""
    model, pixels = work / "yunet.onnx", _coco(data, 96, people=True)[0][:, ::-1]
    # The file gives one name to the heads' different lengths, and ONNX Runtime takes it at its word.
    proto = onnx.load(data / "onnx" / "yunet_n_dynamic.onnx")
    for output in proto.graph.output:
        output.type.tensor_type.shape.dim[1].Clear()
    onnx.save(proto, model)
    calibration, validation = {"input": pixels[64:].copy()}, {"input": pixels[:64].copy()}
    truth = _faces(Session(model).run(validation), 0.7)
    task = Task("12 detector heads", "AP50", lambda y: tasks.average_precision(_faces(y, 0.6), truth, loose=True))
    return Network(model, calibration, validation, [task], damaged="obj")


def _workload(name: str, data: Path, work: Path, rows: Array) -> tuple[Path, Feed, Feed, Array]:
    """The model, 64 samples to calibrate on, and the inputs and labels of some `rows` of the validation data."""
    folder = workloads.prepare(name, data, work)
    calibration = {key: array[::4].copy() for key, array in np.load(folder / "calibration.npz").items()}
    validation = {key: array[rows] for key, array in np.load(folder / "validation.npz").items()}
    labels = validation.pop("label", rows[:0])
    return folder / "model.onnx", calibration, validation, labels


def _classifier(name: str, rows: Array, data: Path, work: Path) -> Network:
    model, calibration, validation, labels = _workload(name, data, work, rows)
    return Network(model, calibration, validation, tasks.classifier(labels))


def minilm(data: Path, work: Path) -> Network:
    rows = (np.arange(0, 1500, 10)[:, None] * 2 + [0, 1]).ravel()
    model, calibration, validation, ratings = _workload("minilm-states", data, work, rows)
    validation = {name: array[:, :32].copy() for name, array in validation.items()}

    def pooled(outputs: Feed) -> Feed:
        return {
            "embedding": tasks.unit(np.einsum("ntc,nt->nc", only(outputs), validation["attention_mask"].astype("f")))
        }

    def score(outputs: Feed) -> float:
        return tasks.spearman(only(outputs), ratings[::2])

    forms = [
        Task("token states", "Spearman", lambda y: score(pooled(y))),
        Task("embeddings", "Spearman", score, pooled),
    ]
    return Network(model, calibration, validation, forms)


def distilgpt2(data: Path, work: Path) -> Network:
    model, calibration, validation, _ = _workload("distilgpt2", data, work, np.arange(16))
    validation = {name: array[:, :24].copy() for name, array in validation.items()}
    mask = validation["attention_mask"] == 1
    real = mask[:, :-1] & mask[:, 1:]
    following = validation["input_ids"][:, 1:][real]
    task = Task("next-token logits", "perplexity", lambda y: tasks.log_likelihood(only(y)[:, :-1][real], following))
    return Network(model, calibration, validation, [task])


NETWORKS = {
    "digits": digits,
    "mnist": mnist,
    "yunet": yunet,
    "yolov5n": yolov5n,
    "minilm": minilm,
    "resnet18": partial(_classifier, "resnet18", np.arange(0, 1000, 3)),
    "distilbert": partial(_classifier, "distilbert", np.arange(0, 872, 3)),
    "distilgpt2": distilgpt2,
    "resnet50": partial(_classifier, "resnet50", np.arange(0, 1000, 4)),
    "vit": partial(_classifier, "vit", np.arange(0, 1000, 10)),
}
