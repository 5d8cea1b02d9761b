"""What calibration learned about a model's tensors, what algorithms ask it to learn, and the file that holds it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from calibration import GraphError
from calibration.graphs.graph import Array, name_of
from calibration.graphs.layers import ConvWindow, WeightedLayer
from calibration.statistics.histogram import LogHistogram
from calibration.statistics.moments import Moments, block_size, pack_triangles, unpack_triangles

# 1 stored whole blocks of products, and 2 stores their triangles.
FORMAT_VERSION = 2


@dataclass(frozen=True)
class InputPatches:
    """The rows that a layer reads. Layers that read a tensor alike share one set of moments."""

    tensor: str
    axis: int
    window: ConvWindow | None
    block: int

    @classmethod
    def of(cls, layer: WeightedLayer) -> InputPatches | None:
        if layer.node.op_type == "ConvTranspose":
            return None
        return cls(name_of(layer.input), layer.channel_axis, layer.window, block_size(*layer.matrix().shape[2:]))

    @property
    def key(self) -> str:
        return json.dumps([self.tensor, self.axis, self.window and vars(self.window), self.block])


@dataclass(frozen=True)
class RequiredStats:
    """The statistics that an algorithm reads. They add up, so one pass over the data serves every algorithm."""

    ranges: frozenset[str] = frozenset()
    # Tensor to its channel axis: 1, -1, or None where it has no channels.
    histograms: Mapping[str, int | None] = field(default_factory=dict)
    moments: frozenset[InputPatches] = frozenset()

    def __or__(self, other: RequiredStats) -> RequiredStats:
        histograms = {**other.histograms, **self.histograms}
        return RequiredStats(self.ranges | other.ranges, histograms, self.moments | other.moments)


@dataclass
class ChannelStats:
    """The statistics of one tensor by channel: exact extremes, and a histogram of a sample of its positions."""

    axis: int | None
    low: Array
    high: Array
    histogram: LogHistogram
    # How many values each channel had, sampled or not.
    seen: int = 0
    # The largest magnitudes in every other batch. What is fitted to these is tested by the batches between.
    even_peak: Array | None = None
    # The sum over batches of each one's squared span, which is what dynamic quantisation would cover.
    spans: float = 0.0

    @property
    def peak(self) -> Array:
        return np.asarray(np.maximum(self.high, -self.low))

    @property
    def fitting_peak(self) -> Array:
        return self.peak if self.even_peak is None else self.even_peak

    def mean_squares(self) -> Array:
        channel, values, counts = self.histogram.points()
        return np.asarray(np.bincount(channel, counts * values**2, len(self.low)) / self.histogram.sampled)

    def merge(self, other: ChannelStats) -> None:
        self.even_peak = np.maximum(self.fitting_peak, other.fitting_peak)
        self.low, self.high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        self.histogram.merge(other.histogram)
        self.seen, self.spans = self.seen + other.seen, self.spans + other.spans


@dataclass
class Statistics:
    samples: int = 0
    batches: int = 0
    # In the order of computation.
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    shapes: dict[str, list[int]] = field(default_factory=dict)
    channels: dict[str, ChannelStats] = field(default_factory=dict)
    moments: Mapping[str, Moments] = field(default_factory=dict)

    def peaks(self, divided: Mapping[str, Array] | None = None) -> dict[str, float]:
        """Return each tensor's largest magnitude, with the channels of some `divided`. NaN counts as infinite."""
        peaks = {n: float("inf") if np.isnan(r).any() else max(-r[0], r[1]) for n, r in self.ranges.items()}
        for name, divisors in (divided or {}).items():
            if name in self.channels and self.channels[name].peak.shape == divisors.shape:
                peaks[name] = float((self.channels[name].peak / divisors).max())
            elif name in peaks:
                peaks[name] /= float(divisors.min())
        return peaks

    def merge(self, other: Statistics) -> None:
        """Add what was learned from other batches of the same data."""
        self.samples, self.batches = self.samples + other.samples, self.batches + other.batches
        self.shapes = self.shapes or other.shapes
        for name, (low, high) in other.ranges.items():
            before = self.ranges.get(name, (low, high))
            self.ranges[name] = (float(np.minimum(before[0], low)), float(np.maximum(before[1], high)))
        for name, channels in other.channels.items():
            if self.channels.setdefault(name, channels) is not channels:
                self.channels[name].merge(channels)
        mine = self.moments
        if other.moments:
            self.moments = {key: mine[key].merged(new) if key in mine else new for key, new in other.moments.items()}
        else:
            self.moments = dict(mine)

    def save(self, path: Path, *, partial: bool = False) -> None:
        """Write an `.npz` file. `partial` statistics keep every bit, to be merged with others."""
        precision = np.float64 if partial else np.float32
        arrays: dict[str, Any] = {}
        for index, channels in enumerate(self.channels.values()):
            counts = channels.histogram.counts
            arrays[f"extremes{index}"] = np.stack([channels.low, channels.high, channels.fitting_peak])
            arrays[f"counts{index}"] = counts.astype(np.min_scalar_type(int(counts.max())))
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            stored = pool.map(lambda m: (m.total, pack_triangles(m.products, precision)), self.moments.values())
            for index, (total, halves) in enumerate(stored):
                arrays[f"total{index}"], arrays[f"triangles{index}"] = total.astype(precision), halves
        header = {
            "version": FORMAT_VERSION,
            "samples": self.samples,
            "batches": self.batches,
            "ranges": self.ranges,
            "shapes": self.shapes,
            "channels": {name: [c.axis, c.histogram.top, c.seen, c.spans] for name, c in self.channels.items()},
            "moments": {key: moments.rows for key, moments in self.moments.items()},
        }
        np.savez(path, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)

    @classmethod
    def load(cls, path: Path) -> Statistics:
        file = np.load(path)
        header = json.loads(file["header"].tobytes())
        if header["version"] > FORMAT_VERSION:
            raise GraphError(f"{path.name} has format {header['version']}, which needs a newer release of optimize")
        channels = {}
        for index, (name, (axis, top, seen, spans)) in enumerate(header["channels"].items()):
            low, high, even_peak = file[f"extremes{index}"]
            histogram = LogHistogram(file[f"counts{index}"].astype(np.uint32), top)
            channels[name] = ChannelStats(axis, low, high, histogram, seen=seen, even_peak=even_peak, spans=spans)
        ranges = {name: (low, high) for name, (low, high) in header["ranges"].items()}
        moments = _StoredMoments(file, header["moments"])
        return cls(header["samples"], header["batches"], ranges, header["shapes"], channels, moments)


class _StoredMoments(Mapping[str, Moments]):
    """Reads one layer's moments at a time: together they can be larger than the model."""

    def __init__(self, file: Any, rows: dict[str, int]) -> None:
        self._file = file
        self._entries = {key: (index, count) for index, (key, count) in enumerate(rows.items())}

    def __getitem__(self, key: str) -> Moments:
        index, rows = self._entries[key]
        total = self._file[f"total{index}"]
        if f"products{index}" in self._file:
            return Moments(total, self._file[f"products{index}"], rows)
        return Moments(total, unpack_triangles(self._file[f"triangles{index}"], total.shape[1]), rows)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
