"""Ultralytics' segmentation, pose and oriented-box heads, trained on drawn shapes, against Ultralytics and pycocotools.

    python benchmarks/heads.py --data DIR --work DIR [seg] [pose] [obb]

Training needs polars, and takes a few minutes a head on a CPU.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import drawn_shapes
import measuring
import numpy as np
import workloads
import yaml
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from shapely import Polygon

import optimizer
from optimizer.runtime import masks

os.environ |= {
    "YOLO_OFFLINE": "1",
    "YOLO_AUTOINSTALL": "0",
    "YOLO_CONFIG_DIR": tempfile.gettempdir(),
    "YOLO_VERBOSE": "0",
}
_SIDE = 128
_METRICS = {"seg": "mask_map", "pose": "keypoint_map", "obb": "oriented_map"}


def train(folder: Path, head: str) -> None:
    import ultralytics

    ultralytics.settings.update(mlflow=False, sync=False)
    config = drawn_shapes.write(folder / "data", head, {"train": 480, "val": 100})
    layout = yaml.safe_load((Path(ultralytics.__file__).parent / f"cfg/models/v8/yolov8-{head}.yaml").read_text())
    (folder / f"tiny-{head}.yaml").write_text(yaml.safe_dump(layout | {"scales": {"n": [0.33, 0.125, 512]}}))
    model, plain = ultralytics.YOLO(folder / f"tiny-{head}.yaml"), {"mosaic": 0, "fliplr": 0, "scale": 0.1}
    quiet = {"plots": False, "val": False, "amp": False, "project": str(folder), "workers": 0, "cache": "ram"}
    model.train(data=config, epochs=24, imgsz=_SIDE, batch=16, nbs=16, optimizer="AdamW", lr0=0.004, **plain, **quiet)
    Path(model.export(format="onnx", imgsz=_SIDE, simplify=False)).rename(folder / "model.onnx")


def _by_ultralytics(folder: Path, images: list[Path], score: float) -> list[Any]:
    import ultralytics

    model = ultralytics.YOLO(folder / "model.onnx")
    return [model.predict(path, conf=score, rect=False, retina_masks=True, verbose=False)[0] for path in images]


def _differences(ours: list[dict[str, Any]], theirs: Any) -> list[float]:
    """Return for each thing the share of its mask that differs, or the most pixels by which a point does."""
    if not ours:
        return []
    if theirs.masks is not None:
        pairs = zip((masks.from_run_lengths(each["mask"]) for each in ours), theirs.masks.data.numpy() > 0, strict=True)
        return [(a != b).sum() / (a | b).sum() for a, b in pairs]
    points = theirs.obb.xyxyxyxy.numpy() if theirs.obb is not None else theirs.keypoints.xy.numpy()
    got = np.array([each.get("polygon") or each["keypoints"] for each in ours])[..., :2]
    return list(np.linalg.norm(got[:, :, None] - points[:, None], axis=3).min(axis=2).max(axis=1))


class _TurnedBoxes(COCOeval):
    """pycocotools has no turned boxes, so Shapely gives their overlaps."""

    def computeIoU(self, image: int, category: int) -> Any:
        found = sorted(self._dts[image, category], key=lambda each: -each["score"])[:100]
        true = [Polygon(each["turned"]) for each in self._gts[image, category]]
        pairs = [(Polygon(each["turned"]), other) for each in found for other in true]
        return np.reshape([(a & b).area / (a | b).area for a, b in pairs], (len(found), len(true))) if pairs else []


def _shape(result: Any, row: int) -> dict[str, Any]:
    if result.obb is not None:
        return {"bbox": [0, 0, 1, 1], "turned": result.obb.xyxyxyxy[row].tolist()}
    if result.masks is not None:
        return {"segmentation": coco_masks.encode(np.asfortranarray(result.masks.data[row].numpy(), np.uint8))}
    return {"keypoints": result.keypoints.data[row].ravel().tolist()}


def _by_pycocotools(folder: Path, head: str, images: list[Path]) -> float:
    """Return its score of Ultralytics' own results."""
    found = []
    for path, result in zip(images, _by_ultralytics(folder, images, 0.001), strict=True):
        for row, (*_, score, kind) in enumerate((result.obb if head == "obb" else result.boxes).data.tolist()):
            found.append(
                {"image_id": int(path.stem), "category_id": int(kind) + 1, "score": score} | _shape(result, row)
            )
    with redirect_stdout(sys.stderr):
        truth, kind = COCO(folder / "data/coco-val.json"), {"seg": "segm", "pose": "keypoints", "obb": "bbox"}[head]
        scorer = (_TurnedBoxes if head == "obb" else COCOeval)(truth, truth.loadRes(found), kind)
        scorer.params.kpt_oks_sigmas = np.full(3, 1 / 3)
        scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    return float(scorer.stats[0])


def compare(folder: Path, head: str) -> dict[str, Any]:
    labels = "data/data.yaml" if head == "obb" else "data/coco-val.json"
    data = {"validation": {"images": "data/images/val", "annotations": labels}}
    recipe = workloads.write_recipe(folder / "fp32.yaml", model="model.onnx", data=data, passes=["build"])
    manifest, images = measuring.optimize(recipe)[0], sorted((folder / "data/images/val").iterdir())
    with optimizer.load(recipe.with_suffix("")) as engine:
        pairs = list(zip(engine.predict(images), _by_ultralytics(folder, images, 0.25), strict=True))
    differences = [each for ours, theirs in pairs if len(ours) == len(theirs) for each in _differences(ours, theirs)]
    row = {
        "head": head,
        "things": sum(len(ours) for ours, _ in pairs),
        "Ultralytics'": sum(len(each) for _, each in pairs),
    }
    row |= {"mean difference": float(np.mean(differences)), "mAP": manifest["engines"][0]["metrics"][_METRICS[head]]}
    row["pycocotools'"] = _by_pycocotools(folder, head, images)
    init = ["init", "model.onnx", "--data", "data", "-o", "goal.yaml", "--force", "--cache-dir", "cache"]
    subprocess.run([sys.executable, "-m", "optimizer", *init], cwd=folder, check=True, stdout=sys.stderr)
    (chosen,) = measuring.optimize(folder / "goal.yaml")[0]["engines"]
    scores = chosen["metrics"]
    return row | {"goal": chosen["id"], "its drop": scores[f"reference_{_METRICS[head]}"] - scores[_METRICS[head]]}


def main() -> None:
    given = measuring.arguments(__doc__, list(_METRICS)).parse_args()
    folders = {head: given.work.absolute() / head for head in given.models}
    for head, folder in folders.items():
        if not (folder / "model.onnx").exists():
            train(folder, head)
    measuring.print_table([compare(folder, head) for head, folder in folders.items()])


if __name__ == "__main__":
    main()
