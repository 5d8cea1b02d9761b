"""Projects whose data is raw, for models that are right by construction: colours in images, and moods in sentences."""

import numpy as np
import onnx
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support import graphs

COLOURS = ["red", "green", "blue"]
MOODS = ["sad", "glad"]
WORDS = ["[PAD]", "[UNK]", "bad", "good", "a", "film"]


def save_colour_model(project, shape=("batch", 3, 16, 16), order=(0, 1, 2)):
    """It names the brightest channel. Its class n is the channel `order[n]`."""
    net = graphs.Net()
    pooled = net.op("Flatten", net.op("GlobalAveragePool", net.input("x", shape)))
    onnx.save(net.model(y=net.op("MatMul", pooled, 10 * np.eye(3)[:, order])), project.folder / "model.onnx")


def write_colours(project, count=24):
    """Returns the files, class by class in turn."""
    random, files = np.random.default_rng(0), []
    for number in range(count):
        pixels = random.integers(0, 40, (20 + number, 30, 3)) + random.integers(40, 90, 3)
        pixels[..., number % 3] += 100
        files.append(project.file(f"images/{COLOURS[number % 3]}/{number}.png", b""))
        Image.fromarray(pixels.astype(np.uint8)).save(files[-1])
    return files


def colour_data(**options):
    return {"validation": {"images": "images", "classes": COLOURS, "scale": 1 / 255} | options}


def save_tokenizer(project, words=WORDS):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    project.file("tokenizer.json", tokenizer.to_str())


def use_moods(project, count=24):
    """A model that counts `bad` and `good`. Returns the recipe's data."""
    net = graphs.Net()
    ids, mask = (net.input(name, ["batch", "sequence"], np.int64) for name in ("input_ids", "attention_mask"))
    # Padding would count as bad, were it not masked.
    votes = net.op("Gather", np.array([[9, 0], [0, 0], [2, 0], [0, 2], [0.1, 0], [0, 0.2]]), ids)
    masked = net.op("Mul", votes, net.op("Unsqueeze", net.op("Cast", mask, to=onnx.TensorProto.FLOAT), [2]))
    onnx.save(net.model(y=net.op("ReduceSum", masked, [1], keepdims=0)), project.folder / "model.onnx")
    save_tokenizer(project)
    rows = [f"a {WORDS[2 + n % 2]} film{' a' * (n % 5)},{MOODS[n % 2]}" for n in range(count)]
    project.file("reviews.csv", "\n".join(["text,mood", *rows]))
    return {
        "validation": {
            "text": "reviews.csv",
            "column": "text",
            "label": "mood",
            "tokenizer": "tokenizer.json",
            "classes": MOODS,
        }
    }
