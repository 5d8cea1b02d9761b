"""Measures how much quantising each layer alone disturbs the model's outputs.

The float model is cut into segments once. A trial quantises one layer of one segment, starts from that segment's
stored inputs, and runs the rest in sessions that all trials share.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from calibration.graphs.graph import Feed, name_of, subgraphs
from calibration.graphs.session import Session
from calibration.quantize.int8 import Quantizer

_SEGMENTS = 16


def _reads(node: ir.Node) -> list[ir.Value]:
    inner = [n for graph in subgraphs(node) for n in graph.all_nodes()]
    values = (v for n in (node, *inner) for v in n.inputs)
    return [v for v in values if v is not None and v.graph is node.graph and not v.is_initializer()]


def cut(model: ir.Model, costs: Mapping[str, int]) -> list[ir.Model]:
    """New models that, run in order on one growing dict of arrays, compute what `model` does."""
    nodes = list(model.graph)
    last_read = {value: index for index, node in enumerate(nodes) for value in _reads(node)}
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
        inputs = dict.fromkeys(v for node in nodes[start:end] for v in _reads(node) if v not in written)
        outputs = [value for value in written if last_read.get(value, -1) >= end]
        parts.append(ir.Model(ir.convenience.extract(model.graph, list(inputs), outputs), ir_version=model.ir_version))
    return parts


def _error(outputs: Feed, reference: Feed) -> float:
    """Squared error over the signal's power, summed over the outputs."""
    total = 0.0
    for name, wanted in reference.items():
        if outputs[name].shape != wanted.shape:
            total += 1
        elif wanted.size:
            finite = np.isfinite(wanted)
            exact = wanted[finite].astype(np.float64)
            total += float(
                np.nan_to_num(np.mean((outputs[name][finite] - exact) ** 2) / (np.mean(exact**2) or 1), nan=1)
            )
    return total


def measure(
    quantizer: Quantizer, feeds: Sequence[Feed], device: str = "cpu", deadline: float = np.inf
) -> dict[str, float]:
    """The error of each chosen layer. Those not reached by `deadline`, on `time.monotonic`, are left out."""
    parts = cut(quantizer.model, quantizer.costs)
    sessions = [Session(part, device) for part in parts]
    states = [dict(feed) for feed in feeds]
    for state in states:
        for session in sessions:
            state |= session.run(state)
    wanted = [name_of(value) for value in quantizer.model.graph.outputs if not value.is_initializer()]
    errors: dict[str, float] = {}
    for index, part in enumerate(parts):
        for name in (name_of(node) for node in part.graph if node.name in quantizer.chosen):
            if time.monotonic() > deadline:
                return errors
            trial = quantizer.session([name], device, part)
            errors[name] = 0.0
            for state in states:
                changed = dict(state)
                for session in (trial, *sessions[index + 1 :]):
                    changed |= session.run(changed)
                errors[name] += _error(changed, {output: state[output] for output in wanted}) / len(states)
    return errors


def ranked(errors: Mapping[str, float], costs: Mapping[str, int]) -> list[str]:
    """Layers by the error that leaving each in float removes for each unit of compute, the best bargain first."""
    return sorted(errors, key=lambda name: -errors[name] / costs[name])
