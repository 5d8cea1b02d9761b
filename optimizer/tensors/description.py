"""What is recorded of a model beside its graph. It is the `meta` of a `model` artifact."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from optimizer.storage.records import Record
from optimizer.tensors.signature import Tensor


class Interface(Record):
    """What a model, and any engine made of it, takes and gives. It says nothing of how many graphs lie behind it."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    # Input shapes that the model is known to accept, where it refuses the usual guess.
    accepted: dict[str, list[int]] = {}
    # What `fold` has moved into it, so that it takes plain pixels or gives final results, unlike the exported model.
    folded: list[Literal["preprocess", "postprocess"]] = []

    @property
    def signature(self) -> list[Tensor]:
        """The inputs, each with its accepted shape."""
        pixels = "preprocess" in self.folded
        return [replace(tensor, accepted=self.accepted.get(tensor.name), pixels=pixels) for tensor in self.inputs]

    @property
    def output_names(self) -> list[str]:
        return [tensor.name for tensor in self.outputs]


class ModelDescription(Interface):
    # The input shapes that the export was checked at.
    example: dict[str, list[int]] = {}
    # The precision that a pass has lowered it to.
    precision: str | None = None
    # Why each node that was not lowered was not.
    reasons: dict[str, str] = {}
    # Where the data decides how much each compute node does: its multiplications on real samples.
    costs: dict[str, int] = {}
