"""What `fold` moves into an engine, and the unfolded model's reference as that engine must be held to it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from optimizer.data.pixels import Pixels
from optimizer.metrics.reference import CORNER_INPUTS, CORNER_OUTPUTS, INPUTS, OUTPUTS, Reference
from optimizer.metrics.task import Task
from optimizer.tensors.arrays import Feed
from optimizer.tensors.signature import Signature


@dataclass(frozen=True)
class FoldedReference(Reference):
    """It reads the same files, and gives each batch in the engine's terms. None of it comes from the engine's graph."""

    pixels: Pixels | None
    # The unfolded task, if the engine does its decoding.
    task: Task | None = None

    @property
    def inputs(self) -> Signature:
        own = super().inputs
        return [self.pixels.tensor(own[0])] if self.pixels else own

    def read(self, file: str) -> Iterator[Feed]:
        stored = super().read(file)
        if self.pixels and file in (INPUTS, CORNER_INPUTS):
            return map(self.pixels.recovered, stored)
        if (task := self.task) and file in (OUTPUTS, CORNER_OUTPUTS):
            return (outputs and task.final_outputs(outputs) for outputs in stored)
        return stored
