"""Whole jobs, from JPEGs and sentences to results, beside what users would run instead.

    python benchmarks/jobs.py --data DIR --work DIR [--peers PYTHON] [--target T] [ROW ...]

The rows for a CPU are yolo, e5-int8 and memory. Those for a GPU are resnet50, resnet50-1080p, e5 and calls.
Each contender has a process of its own. They take turns, and a figure is the median of the runs after the first.
"""

import json
import random
import shutil
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import measuring
import numpy as np
import onnx
import workloads
from contenders import compare, listing, run_rows, start
from PIL import Image

import optimizer
from optimizer.backends import timing
from optimizer.runtime.loading import LoadedEngine

E5 = "intfloat/e5-small-v2"
# The default pipeline, without the steps that only report.
_GPU_PASSES = ["simplify", "shapes", "fp16", "build", "parity", "tune"]
_STREAM = """import sys, optimizer
with optimizer.load(sys.argv[1]) as engine:
    print(sum(1 for _ in engine.predict_iter(f"{n}" for n in range(int(sys.argv[2])))))"""


def _release(folder: Path, name: str, **recipe: Any) -> Path:
    on_gpu = recipe.get("target", "").endswith(("cuda", "rtx", "tensorrt"))
    path = workloads.write_recipe(folder / f"{name}.yaml", **{"passes": _GPU_PASSES if on_gpu else None} | recipe)
    (engine,) = measuring.optimize(path)[0]["engines"]
    print(f"{name}: {engine['id']}, {engine.get('job')}, {engine['caveats']}", flush=True)
    return path.with_suffix("")


def _texts(data: Path) -> list[str]:
    """Two film reviews' sentences to each abstract, shuffled: 85 tokens on average, and from 5 to 512."""
    sentences = [line.split("\t")[0] for line in (data / "sst2/dev.tsv").read_text().splitlines()[1:]]
    abstracts = [json.loads(line)["text"] for line in (data / "cranfield/corpus.jsonl").read_text().splitlines()]
    chooser = random.Random(0)
    texts = chooser.sample(sentences, 800) + chooser.sample(list(filter(None, abstracts)), 400)
    return [" ".join(text.split()) for text in chooser.sample(texts, len(texts))]


def e5_release(given: Namespace, target: str, *, calibrated: bool) -> tuple[Path, Path, list[str]]:
    """Return its release, its library's folder, and 1,000 texts that the recipe has not seen."""
    folder, texts = given.work / "e5", _texts(given.data)
    if not (folder / "model.onnx").exists():
        from huggingface_hub import snapshot_download

        own = snapshot_download(E5, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["onnx/*"])
        shutil.copytree(own, folder / "library", dirs_exist_ok=True)
        workloads.export({"model": f"hf://{E5}"}, folder)
    parts = {"validation": texts[1000:1100]} | ({"calibration": texts[1100:]} if calibrated else {})
    data = {n: {"text": listing(folder / f"{n}.txt", own, 100), "tokenizer": "library"} for n, own in parts.items()}
    return _release(folder, target, model="model.onnx", target=target, data=data), folder / "library", texts[:1000]


def e5_int8(given: Namespace) -> None:
    release, library, texts = e5_release(given, given.target or "onnxruntime-cpu", calibrated=True)
    mixed = listing(given.work / "mixed.txt", texts, 1000)
    ordered = listing(given.work / "sorted.txt", sorted(texts, key=len), 1000)
    backends = {"ONNX": "sentence_onnx", "ONNX, INT8": "sentence_onnx_int8", "OpenVINO": "sentence_openvino"}
    compare(
        start("e5 INT8, texts as they come", "optimize", release, mixed),
        (start("the same, sorted", "optimize", release, ordered), "0.91"),
        *(
            (start(f"Sentence Transformers, {n}", peer, library, mixed, given.peers), "1")
            for n, peer in backends.items()
        ),
    )


def e5(given: Namespace) -> None:
    release, library, texts = e5_release(given, given.target or "onnxruntime-cuda", calibrated=False)
    items = listing(given.work / "texts.txt", texts, 20_000)
    peer = start("Sentence Transformers", "sentence_transformers", library, items, given.peers)
    arrays = start("the same, as arrays", "optimize_arrays", release, items)
    compare(start("e5 FP16", "optimize", release, items), (arrays, ""), (peer, "1.5"))


def yolo_release(given: Namespace) -> Path:
    data = {"validation": {"images": given.data / "coco/images", "annotations": given.data / "coco/instances.json"}}
    return _release(given.work / "yolo", "yolo", model=given.data / "yolo/yolov5n.onnx", data=data)


def yolo(given: Namespace) -> None:
    release = yolo_release(given)
    engine = measuring.engine_of(release.with_suffix(".yaml")).path
    items = listing(given.work / "coco.txt", sorted((given.data / "coco/images").glob("*.jpg")), 289)
    compare(
        start("YOLOv5n", "optimize", release, items),
        (start("an OpenCV loop", "opencv_loop", engine, items), "no more CPU time"),
        (start("Ultralytics", "ultralytics", engine, items), "1"),
        turns=9,
    )


def _resnet(given: Namespace, name: str, target: str, **more: Any) -> Path:
    folder, workload = given.work / "resnet50", workloads.WORKLOADS["resnet50"]
    if not (folder / "model.onnx").exists():
        workloads.export(workload, folder)
    data = {role: own | {"interpolation": "bicubic"} for role, own in workload["data"].items()}
    return _release(folder, name, vars={"data": given.data}, model="model.onnx", target=target, data=data, **more)


def _full_hd(small: list[Path], folder: Path) -> list[Path]:
    """Return 1080p JPEGs that are tiled with small ones, so that they have a photograph's detail."""
    folder.mkdir(exist_ok=True)
    for number in range(64):
        picture, tiles = Image.new("RGB", (1920, 1080)), random.Random(number).sample(small, 40)
        for place, tile in enumerate(tiles):
            picture.paste(Image.open(tile), (place % 8 * 256, place // 8 * 256))
        picture.save(folder / f"{number}.jpg", quality=90)
    return sorted(folder.iterdir())


def resnet50(given: Namespace, *, large: bool = False) -> None:
    release = _resnet(given, target := given.target or "onnxruntime-cuda", target)
    small = sorted(path for path in (given.data / "imagenet/validation").rglob("*") if path.is_file())
    title, count, least = ("1080p", 1792, "3") if large else ("small JPEGs", 16_000, "1.5")
    items = listing(given.work / "images.txt", _full_hd(small, given.work / "1080p") if large else small, count)
    peer = start("PyTorch, with a DataLoader", "data_loader", "resnet50", items, given.peers)
    compare(start(f"ResNet-50 FP16, {title}", "optimize", release, items), (peer, least))


def resnet50_1080p(given: Namespace) -> None:
    resnet50(given, large=True)


def calls(given: Namespace) -> None:
    """One call of 32 images through `load(...).run`, over the kernels' own time."""
    from optimizer.runtime.engines import streams

    target, rows = given.target or "onnxruntime-cuda", []
    lowering = ["calibrate", "int8"] if target == "tensorrt" else ["fp16"]
    pixels = np.random.default_rng(0).integers(0, 256, (32, 224, 224, 3), np.uint8)
    resident = streams.Stream(0).to_device(pixels.transpose(0, 3, 1, 2).astype(np.float32) / 255)
    pinned = streams.Buffer().staging(pixels.nbytes).reshape(pixels.shape)
    pinned[:] = pixels

    def awaited(engine: Any, feed: dict[str, Any]) -> None:
        for output in engine.run(feed).values():
            output.wait(None)

    run = LoadedEngine.run
    from_host = [("uint8", run, pixels, 1.25), ("pinned uint8", run, pinned, "")]
    from_device = [("the device", run, resident, 1.05), ("the device, each result awaited", awaited, resident, "")]
    for name, fold, ways in (("uint8", ["fold"], from_host), ("device", [], from_device)):
        passes = [{"shapes": {"batch_size": 32}}, *lowering, *fold, {"build": {"max_float": 0}}]
        release = _resnet(given, f"{name}-{target}", target, passes=passes)
        built = measuring.engine_of(release.with_suffix(".yaml"))
        for title, call, array, most in ways:
            feed = {built.inputs[0].name: array}
            with optimizer.load(release) as engine:
                timers = [built.load().device_timer(feed), timing.wall_clock(partial(call, engine, feed))]
                kernels, whole = map(median, timing.time_interleaved(timers, seconds=3, warmup=10))
            row = {"call": f"{target}, from {title}", "ms": 1000 * whole, "over the kernels": whole / kernels}
            rows.append(row | {"target": most})
    measuring.print_table(rows)


def table_release(given: Namespace) -> Path:
    """An embedder that only looks its tokens up."""
    folder = given.work / "table"
    folder.mkdir(exist_ok=True)
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 17]>
        table (int64[batch, tokens] input_ids, int64[batch, tokens] attention_mask)
            => (float[batch, tokens, 384] last_hidden_state) { last_hidden_state = Gather(vectors, input_ids) }""")
    vectors = np.random.default_rng(0).standard_normal((30522, 384), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(vectors, "vectors"))
    onnx.save(model, folder / "model.onnx")
    texts = {"text": listing(folder / "texts.txt", _texts(given.data), 100), "tokenizer": f"hf://{E5}"}
    return _release(folder, "table", model="model.onnx", task="embedding", data={"validation": texts})


def memory(given: Namespace) -> None:
    """The peak of a process that streams short texts."""
    release, rows = table_release(given), []
    for count in (10_000, 1_000_000):
        peak = measuring.measured(sys.executable, "-c", _STREAM, release, count)[1]
        rows.append({"items": count, "MiB": peak / 2**20})
    measuring.print_ratios(rows)


def main() -> None:
    parser = measuring.arguments(__doc__, ["yolo", "e5-int8", "memory"])
    parser.add_argument("--target", metavar="T", help="default: ONNX Runtime, on the CPU or on CUDA")
    run_rows(parser, globals())


if __name__ == "__main__":
    main()
