"""Default INT8 on detectors, OCR, speech and language models, beside NNCF's default on the same samples.

    python benchmarks/deployed.py --data DIR --work DIR [--target T] [--goal] [MODEL ...]

Both models are built and scored by `optimize`, from raw samples. Speed is over FP32 on the same target at batch 1,
taking turns. On OpenVINO, NNCF's model is also timed as OpenVINO alone converts it, and ours with NNCF's 8-bit weights.
`verdict` is that of the default gates. With --goal, only `goal: {within: 1%}` is run.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import measuring
import workloads

from optimizer.backends.engine import BuiltEngine
from optimizer.core.tensors import feeds
from optimizer.frameworks import onnx_file
from optimizer.recipe.parse import read_recipe
from optimizer.runtime.tensors import tensors_from_json

_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_LINES = {"images": "${data}/paddle/images/lines", "batch_size": 1}
_PAGES = _IMAGENET | {"images": "${data}/paddle/images/pages", "max_side": 960, "multiple_of": 32, "color": "bgr"}
_COCO = {
    "images": "${data}/coco/images",
    "annotations": "${data}/coco/instances.json",
    "letterbox": 320,
    "antialias": True,
    "centering": "nearest",
    "scale": 1 / 255,
}
_PHOTOS = _IMAGENET | {"images": "${data}/imagenet/calibration", "resize": 256, "crop": 224, "batch_size": 1}
_SPEECH = {"audio": "${data}/speech", "normalize": True, "sampling_rate": 16000}
_TEXT = {"text": "${data}/wikitext2/test.txt", "max_length": 128, "limit": 64}


def _workload(model: str, source: dict[str, Any], share: float, task: str, **metrics: Any) -> dict[str, Any]:
    """`share` of the samples calibrate, and the rest are scored. `metrics` has limits that nothing fails."""
    data = {"calibration": source | {"part": [0, share]}, "validation": source | {"part": [share, 1]}}
    return {"model": model, "data": data, "task": task, "metrics": metrics}


_ANY = {"min": 0}
WORKLOADS = {
    "pp-lcnet": _workload(
        "${data}/paddle/PP-LCNet_x0_25_textline_ori",
        _LINES | _IMAGENET | {"resize": [80, 160], "antialias": True},
        0.25,
        "classification",
        agreement=_ANY,
    ),
    "paddle-cls": _workload(
        "${data}/paddle/ch_ppocr_mobile_v2.0_cls",
        _LINES | {"resize": [48, 192], "mean": 0.5, "std": 0.5},
        0.25,
        "classification",
        agreement=_ANY,
    )
    | {"export": {"inputs": {"x": {"shape": ["batch", 3, 48, 192]}}}},
    "yolov5n": _workload("${data}/yolo/yolov5n.onnx", _COCO, 64 / 289, "detection", map={"max_drop": 1}),
    "pp-ocr-det": _workload(
        "${data}/paddle/ch_PP-OCRv3_det", _PAGES | {"batch_size": 1}, 0.5, "segmentation", mask_iou=_ANY
    ),
    "shufflenet": _workload("shufflenet.onnx", _PHOTOS, 0.5, "none", cosine=_ANY),
    "wav2vec2": _workload("hf://facebook/wav2vec2-base-960h", _SPEECH, 0.25, "speech-recognition", wer={"max_drop": 1}),
    "distilgpt2": _workload("hf://distilbert/distilgpt2", _TEXT, 0.5, "text-generation", perplexity={"max_drop": 9}),
}


def _nncf(recipe: Path, source: Path, out: Path) -> None:
    os.environ["NNCF_CI"] = "1"
    import nncf
    import onnx

    inputs = tensors_from_json(onnx_file.outline(source)["inputs"])
    samples = [batch.feed for batch in read_recipe(recipe).data["calibration"].batches(inputs)]
    onnx.save(nncf.quantize(onnx.load(source), nncf.Dataset(samples)), out)


def _converted_by_openvino(source: Path, like: BuiltEngine) -> BuiltEngine:
    """What `openvino.convert_model` makes of it, which has none of our builder's rewrites."""
    import openvino as ov
    from openvino._offline_transformations import apply_moc_transformations

    apply_moc_transformations(model := ov.Core().read_model(source), cf=False)
    engine = replace(like, folder=source.with_suffix(""))
    ov.save_model(model, engine.path, compress_to_fp16=False)
    return engine


def _write_shufflenet(path: Path) -> None:
    """ShuffleNetV2 with random weights, which do for timing."""
    import torch
    import torchvision

    path.parent.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    torch.onnx.export(torchvision.models.shufflenet_v2_x1_0().eval(), (torch.ones(1, 3, 224, 224),), path)


def _rows(name: str, folder: Path, data: Path, target: str, *, goal: bool) -> list[dict[str, Any]]:
    common = {"vars": {"data": data}, "target": target} | WORKLOADS[name]
    metrics, export = common.pop("metrics"), common.pop("export", None)
    if name == "shufflenet":
        common["model"] = str(path := folder / common["model"])
        if not path.exists():
            _write_shufflenet(path)

    def recipe(tool: str, *passes: Any, **more: Any) -> Path:
        entries = passes if "model" in more else [{"export": export}, *passes]
        return workloads.write_recipe(folder / f"{tool}-{target}.yaml", **common | {"passes": entries} | more)

    if goal:
        passes = [{"fold": {"postprocess": True}}] if common["task"] == "detection" else []
        manifest = measuring.attempt(recipe("goal", *passes, goal={"within": "1%"}))
        return [
            {key: e.get(key) for key in ("id", "status", "selection")}
            for e in manifest["engines"] + manifest["rejected"]
        ]
    lowering, gate = ("simplify", "calibrate", {"int8": {"autotune": True}}, "build"), {"metrics": metrics}
    recipes = {
        "fp32": recipe("fp32", "simplify", "build", {"parity": gate}),
        "optimize": recipe("ours", *lowering, {"parity": gate}),
    }
    if target == "openvino":
        wide = {"int8": {"autotune": True, "weight_bits": 8}}
        recipes["weight_bits: 8"] = recipe("wide", "simplify", "calibrate", wide, "build", {"parity": gate})
    # NNCF gets the same simplified graph. It is left out where a model needs its tokenizer's files beside it.
    if not common["model"].startswith("hf://"):
        if not (folder / "nncf.onnx").exists():
            workloads.export({"model": common["model"].replace("${data}", str(data)), "export": export}, folder)
            _nncf(recipes["fp32"], folder / "model.onnx", folder / "nncf.onnx")
        recipes["nncf"] = recipe("nncf", "build", {"parity": gate | {"reference": "model.onnx"}}, model="nncf.onnx")
    rows = []
    for tool, path in list(recipes.items()):
        manifest = measuring.attempt(path)
        if tool == "nncf" and manifest["status"] == "failed":
            print(f"NNCF's model does not run: {manifest['errors'][0][:200]}")
            del recipes[tool]
            continue
        engine = manifest["engines"][0]
        rows.append({"tool": tool, "mb": engine["bytes"] / 1e6} | {key: engine["metrics"].get(key) for key in metrics})
    rows[1]["verdict"] = measuring.attempt(recipe("gated", *lowering))["status"]
    engines = list(map(measuring.engine_of, recipes.values()))
    if target == "openvino" and "nncf" in recipes:
        engines.append(_converted_by_openvino(folder / "nncf.onnx", engines[-1]))
        rows.append({"tool": "nncf, converted by OpenVINO"})
    sample = next(read_recipe(recipes["fp32"]).data["validation"].batches(engines[0].inputs)).feed
    times = measuring.latencies(engines, feeds.resize_batch(sample, 1))
    return [row | {"speed": times[0] / seconds} for row, seconds in zip(rows, times, strict=True)]


def main() -> None:
    parser = measuring.arguments(__doc__, list(WORKLOADS))
    parser.add_argument("--target", action="append", metavar="T", help="default: onnxruntime-cpu and openvino")
    parser.add_argument("--goal", action="store_true")
    given = parser.parse_args()
    for name in given.models:
        for target in given.target or ["onnxruntime-cpu", "openvino"]:
            rows = _rows(name, given.work.absolute() / name, given.data.absolute(), target, goal=given.goal)
            print(f"\n{name} on {target}\n")
            measuring.print_table(rows)


if __name__ == "__main__":
    main()
