"""Tiny seeded networks, one for each kind of output. The truth is drawn from what each predicts, so each is good."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import sabotage_tasks as tasks
from sabotage_tasks import Network, Task, only

from calibration.graphs.session import Session
from optimizer.runtime.tasks.segmentation import Segmentation
from optimizer.runtime.tensors import Array, Feed

Random = np.random.Generator
_FEATURES, _WIDTH, _CALIBRATION, _DRAWS = 16, 48, 128, 16
_BODY = """h1 = {product}(x, w1) r1 = Relu(h1) h2 = {product}(r1, w2) r2 = Relu(h2)"""
_PLAIN = "h3 = {product}(r2, w3) y = Add(h3, bias)"
_MASKED = "h3 = MatMul(r2, w3) z = Add(h3, bias) off = Sub(one, mask) low = Mul(off, filling) y = Add(z, low)"
# Each token also reads the mean of the real ones.
_ATTENDING = """real = Unsqueeze(mask, last) kept = Mul(r2, real) total = ReduceSum(kept, tokens)
count = ReduceSum(real, tokens) context = Div(total, count) both = Add(r2, context)
h3 = MatMul(both, w3) y = Add(h3, bias)"""
_CONSTANTS = {"one": np.float32(1), "filling": np.float32(-1e4), "last": np.array([2]), "tokens": np.array([1])}


class Tiny:
    """Three layers with random weights. Its outputs have about the deviation `scale` round `offset`."""

    def __init__(self, path: Path, random: Random, feed: Feed, width: int, scale: float, offset=0.0, head=_PLAIN):
        self.path, self._random, self._image = path, random, feed["x"].ndim == 4
        self.calibration = {name: array[:_CALIBRATION] for name, array in feed.items()}
        self.validation = {name: array[_CALIBRATION:] for name, array in feed.items()}
        inputs = ", ".join(f"float[n, {', '.join(map(str, a.shape[1:]))}] {name}" for name, a in feed.items())
        shape = [width, *feed["x"].shape[2:]] if self._image else [*feed["x"].shape[1:-1], width]
        body = f"{_BODY} {head}".format(product="Conv<pads=[1, 1, 1, 1]>" if self._image else "MatMul")
        self._text = f"""<ir_version: 9, opset_import: ["": 17]> tiny ({inputs}) => (float[n, {str(shape)[1:-1]}] y)
        {{ {body} }}"""
        first = feed["x"].shape[1 if self._image else -1]
        sizes = {"w1": (first, _WIDTH), "w2": (_WIDTH, _WIDTH), "w3": (_WIDTH, width)}
        weights = {name: self._weight(*size) for name, size in sizes.items()}
        channel = (-1, 1, 1) if self._image else (-1,)
        raw = self._save(weights | {"bias": np.zeros(width, np.float32).reshape(channel)})
        raw = np.ma.masked_less(np.moveaxis(raw, 1 if self._image else -1, -1).reshape(-1, width), -1e3)
        gain = np.float32(scale / raw.std(axis=0).mean())
        bias = np.asarray(offset - gain * raw.mean(axis=0), np.float32).reshape(channel)
        self.outputs = self._save(weights | {"w3": gain * weights["w3"], "bias": bias})

    def _weight(self, inputs: int, outputs: int) -> Array:
        shape = (outputs, inputs, 3, 3) if self._image else (inputs, outputs)
        return self._random.standard_normal(shape, np.float32) * np.float32((2 * outputs / np.prod(shape)) ** 0.5)

    def _save(self, weights: Feed) -> Array:
        model = onnx.parser.parse_model(self._text)
        used = {name for node in model.graph.node for name in node.input}
        for name, array in (weights | _CONSTANTS).items():
            if name in used:
                model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
        onnx.save(model, self.path)
        return only(Session(self.path).run(self.validation))

    def labels(self, axis: int = -1) -> Array:
        """Drawn from the softmax of the outputs. A first axis holds several draws, so that a score has little luck."""
        return (self.outputs + self._random.gumbel(size=(_DRAWS, *self.outputs.shape))).argmax(axis)

    def network(self, *forms: Task) -> Network:
        return Network(self.path, self.calibration, self.validation, forms, batch=250, axis=1 if self._image else -1)


def _features(random: Random, count: int, *tokens: int) -> Feed:
    return {"x": random.standard_normal((_CALIBRATION + count, *tokens, _FEATURES), np.float32)}


def classes(path: Path, random: Random) -> Network:
    tiny = Tiny(path, random, _features(random, 1000), 10, 6)
    return tiny.network(*tasks.classifier(tiny.labels()))


def actions(path: Path, random: Random) -> Network:
    allowed = (random.random((_CALIBRATION + 1000, 20)) < 0.6).astype(np.float32)
    tiny = Tiny(path, random, _features(random, 1000) | {"mask": allowed}, 20, 6, head=_MASKED)
    labels = tiny.labels()
    return tiny.network(Task("masked logits", "top-1", lambda y: tasks.top1(only(y), labels), classes=tasks.TOP_CLASS))


def forecast(path: Path, random: Random) -> Network:
    tiny = Tiny(path, random, _features(random, 500), 6, 1)
    truth = tiny.outputs + 0.3 * random.standard_normal((_DRAWS, *tiny.outputs.shape))
    scales, offsets = np.float32([3, 0.001, 50, 1, 1, 1]), np.float32([290, 0.01, 1e5, 0, 0, 0])

    def one(outputs: Feed) -> Feed:
        return {"y": 290 + 3 * only(outputs)[..., :1]}

    def several(outputs: Feed) -> Feed:
        return {"weather": (only(outputs) * scales + offsets)[..., :3], "sky": 6 * only(outputs)[..., 3:]}

    def both(outputs: Feed) -> list[float]:
        wanted = several({"y": truth})
        return [
            tasks.r_squared(outputs["weather"], wanted["weather"]),
            tasks.top1(outputs["sky"], wanted["sky"].argmax(-1)),
        ]

    return tiny.network(
        Task("a number with an offset", "R²", lambda y: tasks.r_squared(only(y), one({"y": truth})["y"]), one),
        Task("two outputs, mixed scales", "R², top-1", both, several),
    )


def retrieval(path: Path, random: Random) -> Network:
    feed = _features(random, 1000)
    feed["x"][1::2] = feed["x"][0::2] + 0.3 * feed["x"][1::2]
    tiny = Tiny(path, random, feed, 32, 1)
    task = Task("embeddings", "neighbours", lambda y: tasks.neighbours(only(y)), lambda y: {"y": tasks.unit(only(y))})
    return tiny.network(task)


def tagger(path: Path, random: Random) -> Network:
    feed = _features(random, 200, 24)
    real = np.arange(24) < random.integers(3, 16, (len(feed["x"]), 1))
    feed["x"][~real] = 1
    tiny = Tiny(path, random, feed | {"mask": real.astype(np.float32)}, 9, 6, 8 * (np.arange(9) == 0), _ATTENDING)
    real, labels = real[_CALIBRATION:], tiny.labels()
    return tiny.network(Task("padded token logits", "top-1", lambda y: tasks.top1(only(y)[real], labels[:, real])))


def language(path: Path, random: Random) -> Network:
    tiny = Tiny(path, random, _features(random, 32, 12), 256, 2.5, -40 - np.log1p(np.arange(256)))
    tokens = tiny.labels()

    def score(outputs: Feed) -> float:
        return tasks.log_likelihood(only(outputs)[None], tokens)

    return tiny.network(Task("next-token logits", "perplexity", score, lambda y: {"logits": only(y)}))


def speech(path: Path, random: Random) -> Network:
    tiny = Tiny(path, random, _features(random, 100, 30), 16, 8, 16 * (np.arange(16) == 0))
    spoken = tasks.transcripts(tiny.labels()[0])
    task = Task("CTC logits", "WER", lambda y: tasks.word_accuracy(tasks.transcripts(only(y).argmax(-1)), spoken))
    return tiny.network(task)


def segmenter(path: Path, random: Random) -> Network:
    coarse = random.standard_normal((_CALIBRATION + 48, 3, 3, 3), np.float32)
    tiny = Tiny(path, random, {"x": coarse.repeat(4, 2).repeat(4, 3)}, 4, 8, np.array([0, -10, -8, -8]))
    labels = tiny.labels(axis=2)
    inside = tiny.outputs[:, 1:2] + random.logistic(size=(_DRAWS, *tiny.outputs[:, 1:2].shape)) > 0
    shown = tasks.Classes(
        lambda y: np.concatenate(list(map(np.unique, only(y).argmax(axis=1)))),
        lambda name: Segmentation(output=name, channels_last=False),
    )
    network = tiny.network(
        Task("class maps", "IoU", lambda y: tasks.iou(only(y).argmax(axis=1), labels), classes=shown),
        Task(
            "soft masks",
            "IoU",
            lambda y: tasks.iou(only(y) > 0.5, inside),
            lambda y: {"y": tasks.sigmoid(only(y)[:, 1:2])},
        ),
        Task("boolean masks", "IoU", lambda y: tasks.iou(only(y), inside), lambda y: {"y": only(y)[:, 1:2] > 0}),
    )
    return replace(network, commonest=1)


NETWORKS: dict[str, Callable[[Path, Random], Network]] = {
    make.__name__: make for make in (classes, actions, forecast, retrieval, tagger, language, speech, segmenter)
}
