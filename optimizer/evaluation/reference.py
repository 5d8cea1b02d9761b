"""What a gate holds an engine to: the FP32 model's outputs on a data set, as the `reference` step stores them.

A deferred release carries this folder to another host, so later releases must go on reading it.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from pathlib import Path
from typing import Any, Self

from optimizer.core.storage.records import Record
from optimizer.core.tensors import arrays
from optimizer.runtime import Array, Feed, Signature, Tensor, np
from optimizer.runtime.batching import batch_size
from optimizer.runtime.preprocess import ANNOTATIONS, Batch, token_mask
from optimizer.runtime.preprocess.images import PLACEMENTS, Placement

OUTPUTS, INPUTS, LABELS = "outputs.arrays", "inputs.arrays", "labels.arrays"
EXTRAS, CORNER_OUTPUTS, CORNER_INPUTS = "extras.arrays", "corner-outputs.arrays", "corner-inputs.arrays"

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


def sequence_outputs(outputs: Sequence[Tensor]) -> list[str]:
    """Return the outputs of two axes whose second may be the tokens. A fixed size is more likely classes."""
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
            write_extras(batch.extras | token_mask(batch.feed))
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
    # A sample's outputs were seen not to depend on the others in its batch.
    independent: bool = False
    # For speech: of the first clips as one long recording.
    long_transcript: str | None = None


def _migrate_boxes(extras: Feed) -> Feed:
    """Return true boxes as annotations, where a release stored them as rows in the pixels of the model's input."""
    if ANNOTATIONS not in extras or not extras[ANNOTATIONS][0].startswith("["):
        return extras
    images = []
    for number, stored in enumerate(map(json.loads, extras[ANNOTATIONS])):
        rows = np.reshape([row[:6] for row in stored], (-1, 6)).astype(float)
        if PLACEMENTS in extras:
            at = Placement(*extras[PLACEMENTS][number])
            rows[:, :4] = (rows[:, :4] - (at.shift_x, at.shift_y, 0, 0)) / ((at.zoom_x, at.zoom_y) * 2)
        names = [row[6] if row[6:] else None for row in stored]
        images.append(json.dumps({"rows": rows.tolist(), "shares": False, "size": None, "names": names}))
    return extras | {ANNOTATIONS: np.array(images)}


@dataclass(frozen=True)
class Reference:
    folder: Path
    description: ReferenceDescription

    @classmethod
    def at(cls, folder: Path, meta: Mapping[str, Any]) -> Self:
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
            yield Expected(outputs, size, next(labels, {}).get("labels"), _migrate_boxes(extras), feed)
