"""TensorRT's calibration cache: a header line, then `tensor: scale` lines with each float32 in hexadecimal."""

import re
import struct
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from calibration import GraphError
from calibration.graphs.graph import name_of, producer_of
from calibration.precisions import INT8
from calibration.quantize.scales import Distribution, choose_range
from calibration.statistics import ChannelStats, Statistics
from calibration.statistics.histogram import LogHistogram

_HEADER = "TRT-8600-EntropyCalibration2"


def parse(text: str, source: str) -> dict[str, float]:
    """Return each tensor's largest magnitude, from the text of a cache."""
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines or not re.fullmatch(r"TRT-\d+-\w+", lines[0][1]):
        raise GraphError(f"{source}:1: this is not a TensorRT calibration cache, whose first line is like {_HEADER}.")
    peaks = {}
    for number, line in lines[1:]:
        if not (found := re.fullmatch(r"(.+):\s*([0-9a-fA-F]{1,8})", line)):
            raise GraphError(f"{source}:{number}: expected `tensor: 3c010a14`, and found `{line[:60]}`.")
        scale = struct.unpack(">f", bytes.fromhex(found[2].zfill(8)))[0]
        # TensorRT writes an infinite or zero scale for masks and constants, which are never quantised.
        if 0 < scale < np.inf:
            peaks[found[1]] = scale * INT8.largest
    return peaks


def render(peaks: Mapping[str, float]) -> str:
    lines = (f"{name}: {struct.pack('>f', peak / INT8.largest).hex()}\n" for name, peak in peaks.items())
    return f"{_HEADER}\n{''.join(lines)}"


def thresholds(model: ir.Model, statistics: Statistics, method: str, percentile: float) -> dict[str, float]:
    """Return a clipping threshold for every observed tensor of the float model, without equalisation."""
    peaks = {name: peak for name, peak in statistics.peaks().items() if 0 < peak < np.inf}
    for name in peaks.keys() & statistics.channels.keys():
        ones = np.ones(len(statistics.channels[name].low))
        low, high = choose_range(Distribution.of(statistics.channels[name], ones, ones, None), method, INT8, percentile)
        peaks[name] = max(-low, high)
    for node in model.graph:
        if node.op_type == "Relu" and node.outputs[0].name in peaks:
            peaks.setdefault(name_of(node.inputs[0]), peaks[name_of(node.outputs[0])])
    return peaks


def as_statistics(model: ir.Model, peaks: Mapping[str, float], shapes: dict[str, list[int]]) -> Statistics:
    """Return the statistics that a cache alone implies, for when there is no calibration data."""
    statistics = Statistics(shapes=shapes)
    for name, value in ir.convenience.create_value_mapping(model.graph).items():
        if name in peaks:
            source = producer_of(value, "MaxPool")
            low = 0.0 if producer_of(source.inputs[0] if source else value, "Relu") else -peaks[name]
            statistics.ranges[name] = (low, peaks[name])
            lows, highs = np.array([low]), np.array([peaks[name]])
            statistics.channels[name] = ChannelStats(None, lows, highs, LogHistogram.empty(1))
    return statistics
