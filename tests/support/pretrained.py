"""Tiny Transformers models in a project's folder `model`, with data for them."""

import json

import numpy as np
import onnx
import torch
import transformers as hf
from PIL import Image

import optimizer
from optimizer.runtime import packages
from tests.support import graphs

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(27))]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TEXT = SIZES | {"vocab_size": len(WORDS), "max_position_embeddings": 24, "initializer_range": 0.4}
TEXTS = {"validation": {"text": "texts.txt"}}
IMAGES = {"validation": {"images": "images"}}


def write_texts(project):
    random = np.random.default_rng(0)
    project.file("texts.txt", "\n".join(" ".join(random.choice(WORDS[5:], 3 + number)) for number in range(6)))


def tokenizer(**settings):
    return hf.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)}, **settings)


def picture(width, height, seed=0):
    patches = np.random.default_rng(seed).integers(0, 256, (height // 4, width // 4, 3), np.uint8)
    return Image.fromarray(patches).resize((width, height), Image.Resampling.BICUBIC)


def write_images(project, count=3):
    for number in range(count):
        picture(64 + 9 * number, 48, number).save(project.file(f"images/{number}.png", b""))


def save(project, kind, config, *companions):
    """Returns the model."""
    torch.manual_seed(0)
    model = kind(config).eval().requires_grad_(False)
    for part in (model, *companions):
        part.save_pretrained(project.folder / "model")
    write_texts(project)
    write_images(project)
    return model


def save_onnx_folder(project, preprocessing, name="preprocessor_config.json"):
    """A graph that takes any image, with an image processor's settings."""
    net = graphs.Net()
    colours = net.op("Flatten", net.op("GlobalAveragePool", net.input("pixel_values", ["n", 3, "h", "w"])))
    onnx.save(net.model(logits=colours), project.file("model/model.onnx", b""))
    project.file("model/config.json", "{}")
    project.file(f"model/{name}", json.dumps(preprocessing))
    write_images(project)


def edit(project, name, **keys):
    path = project.folder / "model" / name
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def uninstall(monkeypatch, *names):
    installed = packages.installed
    monkeypatch.setattr(packages, "installed", lambda name: None if name in names else installed(name))


def predict(project, items, **settings):
    with optimizer.load(project.out) as engine:
        return engine.predict(items, **settings)


def by_class(result):
    return [each["score"] for each in sorted(result, key=lambda each: each["label"])]
