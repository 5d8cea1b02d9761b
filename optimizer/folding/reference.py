"""The unfolded model's reference, as a folded engine must be held to it."""

from collections.abc import Iterator
from dataclasses import dataclass

from optimizer.evaluation.reference import CORNER_INPUTS, CORNER_OUTPUTS, EXTRAS, INPUTS, OUTPUTS, Reference
from optimizer.folding.heads import head_of
from optimizer.folding.pixels import Pixels
from optimizer.runtime import Feed, Signature
from optimizer.runtime.preprocess import token_mask
from optimizer.runtime.tasks import Task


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
            return map(self.pixels.recover, stored)
        if (task := self.task) and file in (OUTPUTS, CORNER_OUTPUTS):
            extras = super().read(EXTRAS) if file == OUTPUTS else map(token_mask, super().read(CORNER_INPUTS))
            return (outputs and head_of(task).apply(outputs, own) for outputs, own in zip(stored, extras, strict=False))
        return stored
