"""What a gate holds an engine to: the FP32 model's outputs on a data set, as the `reference` step stores them.

A deferred release carries this folder to another host, so later releases must go on reading it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from pathlib import Path
from typing import Any

from optimizer.data.preparation import Batch
from optimizer.storage.records import Record
from optimizer.tensors import arrays
from optimizer.tensors.arrays import Array, Feed
from optimizer.tensors.feeds import batch_size
from optimizer.tensors.signature import Signature, Tensor

OUTPUTS, INPUTS, LABELS = "outputs.arrays", "inputs.arrays", "labels.arrays"
EXTRAS, CORNER_OUTPUTS, CORNER_INPUTS = "extras.arrays", "corner-outputs.arrays", "corner-inputs.arrays"
# Among a batch's extras: false for each token that is padding.
REAL = "real"

# A batch's outputs. After post-processing, a value may be a list with an array of its own size for each sample.
Outputs = Mapping[str, Any]


@dataclass(frozen=True)
class Expected:
    """One batch, with the reference's outputs for it."""

    outputs: Outputs
    size: int
    labels: Array | None = None
    extras: Feed = field(default_factory=dict)
    # Empty unless a function of the user's asks for it.
    feed: Feed = field(default_factory=dict)


def padding_extras(feed: Feed) -> Feed:
    """The extras that say where `feed` is padding. Empty if it has no mask of tokens."""
    masks = (a for name, a in feed.items() if "mask" in name.lower() and a.ndim == 2 and a.size)
    mask = next((mask for mask in masks if ((mask == 0) | (mask == 1)).all()), None)
    return {} if mask is None else {REAL: mask != 0}


def sequences(outputs: Sequence[Tensor]) -> list[str]:
    """The outputs of two axes whose second may be the tokens. A fixed size is more likely classes or features."""
    flat = [tensor for tensor in outputs if tensor.shape and len(tensor.shape) == 2]
    return [t.name for t in flat if isinstance((t.shape or ())[1], str) or t.name.startswith(("start_", "end_"))]


def write(folder: Path, run: Callable[[Feed], Feed], batches: Iterable[Batch]) -> list[int]:
    """Store what `run` gives for each batch, with the batch's labels and extras. Returns the batches' sizes."""
    sizes = []
    with (
        arrays.writing(folder / OUTPUTS) as write_outputs,
        arrays.writing(folder / LABELS) as write_labels,
        arrays.writing(folder / EXTRAS) as write_extras,
    ):
        for batch in batches:
            write_outputs(run(batch.feed))
            write_extras(batch.extras | padding_extras(batch.feed))
            if batch.labels is not None:
                write_labels({"labels": batch.labels})
            sizes.append(batch_size(batch.feed))
    return sizes


class ReferenceDescription(Record):
    # The model's inputs, narrowed to the shapes that the data was made for.
    inputs: list[Tensor]
    accepted: dict[str, list[int]]
    # Of each batch.
    sizes: list[int]
    # The label of each stored corner, and a sentence on each that the model did not take.
    corners: list[str]
    corner_caveats: list[str] = []
    # The lowest and highest value of each float input, in the first batch.
    spans: dict[str, list[float]]
    # The data is random.
    random: bool
    fingerprints: list[str]
    sequences: list[str] = []
    # Nodes that made two runs of the FP32 model differ.
    random_nodes: list[str] = []
    input_bytes: int = 0


@dataclass(frozen=True)
class Reference:
    folder: Path
    description: ReferenceDescription

    @classmethod
    def at(cls, folder: Path, meta: Mapping[str, Any]) -> Reference:
        return cls(folder, ReferenceDescription.model_validate(meta))

    @property
    def inputs(self) -> Signature:
        """What the data set is to make its batches for."""
        described = self.description
        return [replace(tensor, accepted=described.accepted.get(tensor.name)) for tensor in described.inputs]

    @property
    def output_bytes(self) -> int:
        return (self.folder / OUTPUTS).stat().st_size

    def read(self, file: str) -> Iterator[Feed]:
        return arrays.read(self.folder / file)

    def batches(self, feeds: Iterable[Feed] | None = None) -> Iterator[Expected]:
        labels = self.read(LABELS)
        stored = zip(self.description.sizes, self.read(OUTPUTS), self.read(EXTRAS), strict=True)
        for (size, outputs, extras), feed in zip(stored, repeat({}) if feeds is None else feeds, strict=False):
            yield Expected(outputs, size, next(labels, {}).get("labels"), extras, feed)
