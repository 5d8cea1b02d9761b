"""A detector that reports, for each cell of a grid, a box whose class and score are the cell's colour."""

import json

import numpy as np
from PIL import Image

from tests.support.graphs import Net

SIDE, CELL = 64, 16
CENTRES = np.indices((4, 4)).reshape(2, -1).T[:, ::-1] * CELL + CELL / 2
NAMES = ["red", "green", "blue"]
IMAGES = {"images": "images", "scale": 1 / 255, "letterbox": [SIDE, SIDE]}


def detector(layout="yolov8", gain=1.0):
    """Each box has a fainter copy, for non-maximum suppression to remove."""
    net = Net()
    cells = net.op(
        "AveragePool", net.input("images", ["batch", 3, SIDE, SIDE]), kernel_shape=[CELL] * 2, strides=[CELL] * 2
    )
    scores = net.op("Mul", net.op("Reshape", cells, [0, 3, 16]), gain)
    scores = net.op("Concat", scores, net.op("Mul", scores, 0.9), axis=2)
    zeros = net.op("Mul", net.op("Slice", scores, [0], [1], [1]), 0.0)
    places = np.column_stack([np.tile(CENTRES, (2, 1)), np.repeat([[CELL, CELL], [CELL - 2, CELL]], 16, 0)]).T
    parts = [net.op("Add", zeros, places), *([net.op("Add", zeros, 1.0)] if layout == "yolov5" else []), scores]
    rows = net.op("Concat", *parts, axis=1)
    model = net.model(output0=net.op("Transpose", rows, perm=[0, 2, 1]) if layout == "yolov5" else rows)
    model.metadata_props.add(key="names", value=str(dict(enumerate(NAMES))))
    return model


def write_images(project):
    """Images of twice the model's size, with labels in both forms. Some true boxes are misplaced."""
    random, images, annotations = np.random.default_rng(0), [], []
    for number in range(16):
        pixels, lines = np.zeros((128, 128, 3), np.uint8), []
        for cell in random.choice(16, 4, replace=False):
            (x, y), colour, shift = (
                (2 * CENTRES[cell] - CELL).astype(int).tolist(),
                int(random.integers(3)),
                int(random.integers(8)),
            )
            pixels[y : y + 32, x : x + 32, colour] = random.integers(100, 255)
            box = [x + shift, y, 32 - shift, 32]
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": colour + 1,
                    "bbox": box,
                    "area": box[2] * 32,
                    "iscrowd": 0,
                }
            )
            lines.append(f"{colour} {(box[0] + box[2] / 2) / 128} {(y + 16) / 128} {box[2] / 128} 0.25")
        Image.fromarray(pixels).save(project.file(f"images/{number}.png", b""))
        project.file(f"labels/{number}.txt", "\r\n".join([*lines, ""]).encode("utf-8-sig"))
        images.append({"id": number, "file_name": f"{number}.png", "width": 128, "height": 128})
    categories = [{"id": number + 1, "name": name} for number, name in enumerate(NAMES)]
    project.file("coco.json", json.dumps({"images": images, "annotations": annotations, "categories": categories}))
