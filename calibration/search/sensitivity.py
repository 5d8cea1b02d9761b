"""Measures how much quantising each layer alone disturbs the model's outputs.

The float model is cut into segments once. A trial quantises one layer of one segment, starts from that segment's
stored inputs, and runs the rest in sessions that all trials share.
"""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np
import onnx_ir as ir

from calibration.graphs.graph import Array, Feed, name_of, subgraphs
from calibration.graphs.session import Session

_SEGMENTS = 16


class LayerCompressor(Protocol):
    """A way to make a model's layers cheaper one by one, such as a quantiser."""

    model: ir.Model
    costs: dict[str, int]
    chosen: list[str]

    def session(self, chosen: Collection[str], device: str, part: ir.Model | None = None) -> Session:
        """Return a session of the model, or of a `part` cut from it, with only these layers changed."""


class GroupedLayers:
    """A compressor whose layers change in groups. Each group has the name of its first layer."""

    def __init__(self, compressor: LayerCompressor, groups: Iterable[Sequence[str]]) -> None:
        self._compressor, self.model = compressor, compressor.model
        self.members = {group[0]: group for group in groups}
        self.chosen = list(self.members)
        # A segment starts only at a node that has a cost, and so never within a group.
        self.costs = dict(compressor.costs)
        for name, group in self.members.items():
            self.costs[name] = sum(map(self.costs.pop, group))

    def session(self, chosen: Collection[str], device: str, part: ir.Model | None = None) -> Session:
        return self._compressor.session([member for name in chosen for member in self.members[name]], device, part)


def _values_read(node: ir.Node) -> list[ir.Value]:
    inner = [n for graph in subgraphs(node) for n in graph.all_nodes()]
    values = (v for n in (node, *inner) for v in n.inputs)
    return [v for v in values if v is not None and v.graph is node.graph and not v.is_initializer()]


def split_segments(model: ir.Model, costs: Mapping[str, int]) -> list[ir.Model]:
    """Return models that, run in order on one growing dict of arrays, compute what `model` does."""
    nodes = list(model.graph)
    last_read = {value: index for index, node in enumerate(nodes) for value in _values_read(node)}
    last_read |= dict.fromkeys(model.graph.outputs, len(nodes))
    starts = [0]
    spent = 0
    live: set[ir.Value] = set()
    for index, node in enumerate(nodes):
        live = {value for value in live if last_read.get(value, -1) >= index}
        due = node.name in costs and spent * _SEGMENTS >= sum(costs.values())
        if due and all(isinstance(value.type, ir.TensorType) for value in live):
            starts.append(index)
            spent = 0
        spent += costs.get(name_of(node), 0)
        live.update(node.outputs)
    parts = []
    for start, end in zip(starts, [*starts[1:], len(nodes)], strict=True):
        written = dict.fromkeys(value for node in nodes[start:end] for value in node.outputs)
        inputs = dict.fromkeys(v for node in nodes[start:end] for v in _values_read(node) if v not in written)
        outputs = [value for value in written if last_read.get(value, -1) >= end]
        parts.append(ir.Model(ir.convenience.extract(model.graph, list(inputs), outputs), ir_version=model.ir_version))
    return parts


def _scaled_error(got: Array, wanted: Array) -> float:
    """Return squared error over variance. Where an output has channels, each counts alike, be it boxes or scores."""
    finite = np.isfinite(wanted)
    exact = np.where(finite, wanted, 0).astype(np.float64)
    errors = np.nan_to_num(np.where(finite, got - exact, 0) ** 2, nan=exact.var(), posinf=exact.var())
    if wanted.ndim < 3:
        return float(errors.mean() / (exact.var() or np.mean(exact**2) or 1))
    channels = min((1, wanted.ndim - 1), key=lambda axis: wanted.shape[axis])
    others = tuple(axis for axis in range(wanted.ndim) if axis != channels)
    spread = exact.var(axis=others)
    return float(np.mean(errors.mean(axis=others) / (np.maximum(spread, np.median(spread)) + 1e-30)))


def _divergence(got: Array, wanted: Array) -> float:
    """Return twice the KL divergence of rows of logits, to second order: the error's variance under the softmax."""
    probabilities = np.exp(wanted - wanted.max(axis=-1, keepdims=True))
    probabilities /= probabilities.sum(axis=-1, keepdims=True)
    errors = got - wanted
    weighted = probabilities * errors
    return float(np.nan_to_num(np.mean(np.einsum("...i,...i", weighted, errors) - weighted.sum(axis=-1) ** 2), nan=1))


def error(outputs: Feed, reference: Feed) -> float:
    """Return squared error over variance, summed over the outputs."""
    numbers = {name: wanted for name, wanted in reference.items() if wanted.size and wanted.dtype.kind in "fiub"}
    # A cache matters only through the logits, and those only as probabilities.
    if "logits" in numbers and any(name.startswith("present.") for name in numbers):
        return _divergence(outputs["logits"], numbers["logits"])
    return sum(_scaled_error(outputs[n], a) if outputs[n].shape == a.shape else 1 for n, a in numbers.items())


def measure(
    quantizer: LayerCompressor,
    feeds: Sequence[Feed],
    device: str = "cpu",
    deadline: float = np.inf,
    *,
    rough: bool = False,
) -> dict[str, float]:
    """Return the error of each chosen layer. Those not reached by `deadline`, on `time.monotonic`, are left out.

    If `rough`, the layers of a segment that does little harm are not tried apart, and share its error.
    """
    parts = split_segments(quantizer.model, quantizer.costs)
    sessions = [Session(part, device) for part in parts]
    states = [dict(feed) for feed in feeds]
    for state in states:
        for session in sessions:
            state |= session.run(state)
    wanted = [name_of(value) for value in quantizer.model.graph.outputs if not value.is_initializer()]

    def trial_error(names: Sequence[str], index: int) -> float:
        trial, total = quantizer.session(names, device, parts[index]), 0.0
        for state in states:
            changed = dict(state)
            for session in (trial, *sessions[index + 1 :]):
                changed |= session.run(changed)
            total += error(changed, {output: state[output] for output in wanted})
        return total / len(states)

    layers = [[name_of(node) for node in part.graph if node.name in quantizer.chosen] for part in parts]
    together = {index: trial_error(names, index) for index, names in enumerate(layers) if rough and names}
    errors: dict[str, float] = {}
    for index, names in enumerate(layers):
        if index in together and (len(names) == 1 or together[index] * len(together) < sum(together.values())):
            errors |= dict.fromkeys(names, together[index] / len(names))
            continue
        for name in names:
            if time.monotonic() > deadline:
                return errors
            errors[name] = trial_error([name], index)
    return errors


def harmful_layers(errors: Mapping[str, float], costs: Mapping[str, int], allowance: float = 1.0) -> list[str]:
    """Return the layers that cause most of the error, and more than their share, up to `allowance` of the compute."""
    total, compute = sum(errors.values()) or 1, sum(costs.values())
    found: list[str] = []
    for name in rank_layers(errors, costs):
        stands_out = errors[name] / total >= max(min(2 * costs[name] / compute, 0.5), 0.01)
        affordable = sum(costs[each] for each in (*found, name)) <= allowance * compute
        if stands_out and affordable and sum(errors[each] for each in found) < 0.8 * total:
            found.append(name)
    return found


def rank_layers(errors: Mapping[str, float], costs: Mapping[str, int]) -> list[str]:
    """Sort layers by the error that leaving each in float removes per unit of compute, the highest first."""
    return sorted(errors, key=lambda name: -errors[name] / costs[name])
