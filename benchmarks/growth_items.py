"""For `growth.py`: ten times the text, the sound, the boxes or the context."""

import json
import sys
import time
from pathlib import Path

import measuring
import numpy as np
import onnx
import soundfile
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from workloads import write_recipe

OPSET = '<ir_version: 8, opset_import: ["": 17]>'
WORDS = ["[PAD]", "[UNK]", "good", "film"]
TAGGER = """tags (int64[n, s] input_ids) => (float[n, s, 2] logits) <float[4, 2] table = {1, 0, 1, 0, 0, 1, 1, 0}> {
    logits = Gather(table, input_ids)
}"""
LISTENER = "level (float[n, t] x) => (float[n, 1] y) { y = ReduceMax<axes = [1]>(x) }"
# Each pixel is a box: its red and green are the place, and its blue is the score.
DETECTOR = """boxes (float[1, 3, h, w] x) => (float[1, k, 6] y)
    <int64[3] rows = {1, 3, -1}, float[1, 6, 3] mix = {640, 0, 0, 0, 640, 0, 640, 0, 0, 0, 640, 0, 0, 0, 1, 0, 0, 0},
     float[6] size = {0, 0, 40, 40, 0, 0}> {
    flat = Reshape(x, rows)
    mixed = MatMul(mix, flat)
    turned = Transpose<perm = [0, 2, 1]>(mixed)
    y = Add(turned, size)
}"""


def _recipe(folder: Path, graph: str, **recipe: object) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.parser.parse_model(OPSET + graph), folder / "model.onnx")
    return write_recipe(folder / "growth.yaml", model="model.onnx", **{"passes": ["build"]} | recipe)


def _predict(recipe: Path, *items: object) -> dict[str, float]:
    """Also of an item that is refused."""
    command, start = [sys.executable, "-m", "optimizer", "predict", recipe.with_suffix(""), *items], time.perf_counter()
    _, peak = measuring.measured("sh", "-c", '"$@" > /dev/null; test $? -le 2', "sh", *command)
    return {"seconds": time.perf_counter() - start, "gib": peak / 2**30}


def _save_tokenizer(folder: Path) -> None:
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "texts.txt").write_text("good film good\nfilm film good good\n" * 2)


def text(data: Path, work: Path) -> None:
    """One text that is cut to 64 tokens, and one that is read whole in windows."""
    folder, tagging = work / "text", {"name": "token-classification", "labels": ["O", "B-GOOD"]}
    for task, sizes in (("none", (5 * 10**6, 5 * 10**7)), (tagging, (10**5, 10**6))):
        texts = {"text": "texts.txt", "tokenizer": "tokenizer.json", "max_length": 64}
        recipe, rows = _recipe(folder, TAGGER, task=task, data={"validation": texts}), []
        _save_tokenizer(folder)
        measuring.optimize(recipe)
        for size in sizes:
            (folder / "long.txt").write_text("good film " * (size // 10))
            rows.append({"characters": size} | _predict(recipe, "--lines", folder / "long.txt"))
        measuring.print_ratios(rows)


def audio(data: Path, work: Path) -> None:
    """Stereo at 44.1 kHz. The longest is past the limit."""
    folder, rows = work / "audio", []
    recipe = _recipe(folder, LISTENER, task="none", data={"validation": {"audio": "clips", "sampling_rate": 16000}})
    (folder / "clips").mkdir(exist_ok=True)
    soundfile.write(folder / "clips" / "short.wav", np.random.default_rng(0).uniform(-1, 1, 1600), 16000)
    measuring.optimize(recipe)
    for minutes in (1, 10, 60):
        with soundfile.SoundFile(folder / "long.wav", "w", 44100, 2) as file:
            for _ in range(minutes):
                file.write(np.zeros((60 * 44100, 2), np.int16))
        rows.append({"minutes": minutes} | _predict(recipe, folder / "long.wav"))
    measuring.print_ratios(rows)


def boxes(data: Path, work: Path) -> None:
    """A whole run on 18 images, in which every candidate reaches the threshold. The reference's are a little wider."""
    folder, rows, passes = work / "boxes", [], ["build", {"parity": {"reference": "wider.onnx"}}]
    for count in (442, 4420):
        task, images = (
            {"name": "detection", "layout": "end-to-end", "clip": False},
            {"images": "images", "mean": 0, "resize": [count // 26, 26]},
        )
        recipe = _recipe(folder, DETECTOR, task=task, data={"validation": images}, passes=passes)
        onnx.save(onnx.parser.parse_model(OPSET + DETECTOR.replace("40, 40", "40.01, 40")), folder / "wider.onnx")
        (folder / "images").mkdir(exist_ok=True)
        for number in range(18):
            pixels = np.random.default_rng(number).integers((0, 0, 128), 256, (count // 26, 26, 3), np.uint8)
            Image.fromarray(pixels).save(folder / "images" / f"{number}.png")
        start, (_, peak) = time.perf_counter(), measuring.optimize(recipe)
        rows.append({"boxes": count, "seconds": time.perf_counter() - start, "gib": peak / 2**30})
    measuring.print_ratios(rows)


def context(data: Path, work: Path) -> None:
    """`parity` of SmolLM2-135M on four short texts, at its own context and with a config that states 16 times that."""
    from huggingface_hub import snapshot_download

    folder, rows = work / "context", []
    snapshot_download(
        "HuggingFaceTB/SmolLM2-135M", local_dir=folder / "model", allow_patterns=["*.json", "model.safetensors"]
    )
    _save_tokenizer(folder)
    recipe = write_recipe(
        folder / "growth.yaml", model="model", data={"validation": {"text": "texts.txt"}}, passes=["build"]
    )
    for positions in (8192, 131072):
        config = json.loads((path := folder / "model" / "config.json").read_text())
        path.write_text(json.dumps(config | {"max_position_embeddings": positions}))
        _, whole = measuring.optimize(recipe)
        manifest, peak = measuring.optimize(recipe, "--rerun", "parity")
        own = {"parity_seconds": measuring.seconds(manifest, "parity"), "parity_gib": peak / 2**30}
        rows.append({"positions": positions} | own | {"run_gib": whole / 2**30})
    measuring.print_ratios(rows)
