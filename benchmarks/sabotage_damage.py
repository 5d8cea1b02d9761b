"""The engines that the sabotage benchmark judges: ordinary ones, and ones with each kind of damage."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir
from sabotage_tasks import Network, sigmoid

from calibration import half
from calibration.graphs import graph
from calibration.graphs.session import Session
from calibration.quantize import int8
from calibration.quantize.schemes import SCHEMES
from calibration.rewrites import widen
from calibration.statistics import Statistics
from calibration.statistics.collect import collect
from optimizer.runtime.tensors import Array, Feed

Random = np.random.Generator
# What most other quantisers do.
_PLAIN = int8.Int8Settings(method="minmax", equalize=False, correct_bias=False, compensate=False)


@dataclass(frozen=True)
class Variant:
    kind: str
    strength: str
    # From a `Runner`, or for a variant that `edits`, from the network and the FP32 outputs. Either takes a `Random`.
    make: Callable[..., Feed]
    # It is an engine that a user would mean to build, with no fault put into it.
    ordinary: bool = False
    # Whose limits it is held to. Those of INT8 are the loosest.
    precision: str = "int8"
    edits: bool = False
    seeded: bool = False

    @property
    def name(self) -> str:
        return f"{self.kind} {self.strength}".strip()


def batches(arrays: Feed, size: int) -> Iterator[Feed]:
    for start in range(0, len(next(iter(arrays.values()))), size):
        yield {name: array[start : start + size] for name, array in arrays.items()}


class Runner:
    """Makes engines of one network with the product's converters, and gives their outputs on the validation data."""

    def __init__(self, network: Network) -> None:
        self.network = network

    @cached_property
    def model(self) -> ir.Model:
        return graph.raise_opset(graph.normalize(graph.load(self.network.model)), 13)

    @cached_property
    def statistics(self) -> Statistics:
        return self.calibrated(self.network.calibration)

    def calibrated(self, feed: Feed) -> Statistics:
        needs = int8.needs(self.model) | half.needs(self.model)
        return collect(self.model, needs, batches(feed, self.network.batch))

    def run(self, session: Session | None = None, feed: Feed | None = None) -> Feed:
        session = session or Session(self.network.model)
        results = [session.run(batch) for batch in batches(feed or self.network.validation, self.network.batch)]
        return {name: np.concatenate([result[name] for result in results]) for name in session.outputs}

    def quantised(self, settings: int8.Int8Settings, scheme: str = "cpu", statistics: Statistics | None = None) -> Feed:
        quantizer = int8.Quantizer(self.model, statistics or self.statistics, SCHEMES[scheme], settings)
        return self.run(quantizer.session(quantizer.chosen, "cpu"))


def _fp16(runner: Runner, random: Random) -> Feed:
    narrow = half.convert(runner.model, peaks=runner.statistics.peaks()).model
    return runner.run(Session(widen.widen(narrow, keep_rounding=True), optimize=False))


def _int8(settings: int8.Int8Settings, runner: Runner, random: Random, scheme: str = "cpu") -> Feed:
    return runner.quantised(settings, scheme)


def _miscalibrated(factor: float, runner: Runner, random: Random) -> Feed:
    """On inputs of another scale, or on texts that are all one token."""
    feed = {name: array[:16] for name, array in runner.network.calibration.items()}
    for name, array in feed.items():
        if name == "input_ids":
            feed[name] = np.full_like(array, array[0, 1])
        elif array.dtype.kind == "f" and "mask" not in name:
            feed[name] = array * np.float32(factor)
    return runner.quantised(replace(_PLAIN, mode="static"), statistics=runner.calibrated(feed))


def _noisy_weights(share: float, runner: Runner, random: Random) -> Feed:
    model = graph.normalize(graph.load(runner.network.model))
    for value in model.graph.initializers.values():
        weight = value.const_value.numpy()
        if weight.dtype == np.float32 and sum(size > 1 for size in weight.shape) > 1:
            noise = random.standard_normal(weight.shape, np.float32)
            value.const_value = ir.tensor(weight * (1 + np.float32(share) * noise), name=value.name)
    return runner.run(Session(model))


def _misfed(change: Callable[[Array], Array], names: list[str], runner: Runner, random: Random) -> Feed:
    feed = runner.network.validation
    return runner.run(feed=feed | {name: np.ascontiguousarray(change(feed[name])) for name in names})


def engines(network: Network) -> Iterator[Variant]:
    """The variants that run the network."""
    yield Variant("INT8", "", partial(_int8, int8.Int8Settings()), ordinary=True)
    yield Variant("INT8", "plain", partial(_int8, _PLAIN), ordinary=True)
    yield Variant("INT8", "percentile", partial(_int8, int8.Int8Settings(method="percentile")), ordinary=True)
    yield Variant("FP16", "", _fp16, ordinary=True, precision="fp16")
    for factor in (0.1, 0.5, 10, 255) if "input_ids" not in network.validation else (1,):
        yield Variant("wrong calibration", f"x{factor}", partial(_miscalibrated, factor))
    for percentile in (99, 95):
        clipped = replace(_PLAIN, method="percentile", percentile=percentile, mode="static")
        yield Variant("clipped ranges", str(percentile), partial(_int8, clipped))
    yield Variant("small noise", "in weights", partial(_noisy_weights, 0.01), ordinary=True, seeded=True)
    for share in (0.05, 0.15, 0.4):
        yield Variant("weight noise", str(share), partial(_noisy_weights, share), seeded=True)
    if masks := [name for name in network.validation if "mask" in name]:
        yield Variant("ignored mask", "", partial(_misfed, np.ones_like, masks))
    for name, array in network.validation.items():
        if array.ndim == 4:
            yield Variant("swapped layout", "HW", partial(_misfed, lambda x: x.swapaxes(2, 3), [name]))
        if array.ndim == 4 and array.shape[1] == 3:
            yield Variant("swapped layout", "BGR", partial(_misfed, lambda x: x[:, ::-1], [name]))
            interleaved = partial(_misfed, lambda x: x.transpose(0, 2, 3, 1).reshape(x.shape), [name])
            yield Variant("swapped layout", "NHWC", interleaved)


def _bounded(scores: Array) -> bool:
    return bool(scores.min() >= 0 and scores.max() <= 1)


def _spread(scores: Array) -> Array:
    """How much each channel varies between samples. Mask constants are left out."""
    return scores.std(axis=0, where=scores > -1e3)


def _shrink(factor: float, scores: Array, random: Random) -> None:
    scores *= factor


def _add_noise(share: float, scores: Array, random: Random) -> None:
    noise = np.float32(share) * random.standard_normal(scores.shape, np.float32)
    if _bounded(scores):
        logits = np.log((scores + 1e-9) / (1 - scores + 1e-9))
        scores[...] = sigmoid(logits + noise * logits.std(axis=0))
    else:
        scores += noise * _spread(scores)


def _winner(scores: Array, random: Random) -> int:
    """A class, chosen as often as it is on top."""
    rows = scores.reshape(-1, scores.shape[-1])
    return int(rows[random.integers(len(rows))].argmax())


def _lose_class(scores: Array, random: Random) -> None:
    channel = scores[..., _winner(scores, random)]
    channel[channel > -1e3] = channel[channel > -1e3].min()


def _silence_class(number: int | None, scores: Array, random: Random) -> None:
    """The commonest class is never on top again."""
    number = int(np.bincount(scores.argmax(axis=-1).ravel()).argmax()) if number is None else number
    scores[..., number] = np.minimum(scores[..., number], scores[scores > -1e3].min())


def _favour_class(deviations: float, scores: Array, random: Random) -> None:
    index, bounded = _winner(scores, random), _bounded(scores)
    scores[..., index] += deviations * _spread(scores[..., index])
    if bounded:
        scores.clip(0, 1, out=scores)


def _ruin_channels(share: float, scores: Array, random: Random) -> None:
    """They get the values of other samples, so they still look right."""
    chosen = random.permutation(scores.shape[-1])[: max(round(share * scores.shape[-1]), 1)]
    scores[..., chosen] = np.roll(scores[..., chosen], 3, axis=0)


def _ruin_samples(share: float, scores: Array, random: Random) -> None:
    chosen = random.permutation(len(scores))[: max(round(share * len(scores)), 1)]
    scores[chosen] = scores[chosen - 3]


def _shift(scores: Array, random: Random) -> None:
    scores[...] = np.roll(scores, 1, axis=1)


def _edited(edit: Callable[[Array, Random], None], network: Network, outputs: Feed, random: Random) -> Feed:
    outputs = {name: array.copy() for name, array in outputs.items()}
    for name, array in outputs.items():
        if name.startswith(network.damaged):
            edit(np.moveaxis(array, network.axis, -1)[..., network.first :], random)
    return outputs


def edits(network: Network) -> Iterator[Variant]:
    """The variants that change the FP32 outputs, and so need no run."""

    def variant(kind: str, strength: object, edit: Callable[..., None], ordinary: bool = False) -> Variant:
        return Variant(kind, str(strength), partial(_edited, edit), ordinary, edits=True, seeded=True)

    for share in (0.01, 0.03, 0.06):
        yield variant("small noise", share, partial(_add_noise, share), ordinary=True)
    for kind, edit, strengths in (
        ("output noise", _add_noise, (0.15, 0.25, 0.5)),
        ("shrunken scores", _shrink, (0.93, 0.85, 0.5)),
        ("favoured class", _favour_class, (0.3, 1)),
        ("ruined channels", _ruin_channels, (0.001, 0.2)),
        ("ruined samples", _ruin_samples, (0.01, 0.05)),
    ):
        for strength in strengths:
            yield variant(kind, strength, partial(edit, strength))
    yield variant("lost class", "", _lose_class)
    if any(task.classes for task in network.tasks):
        yield variant("silenced class", "", partial(_silence_class, network.commonest))
    yield variant("swapped layout", "off by one", _shift)
