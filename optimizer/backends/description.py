"""What is recorded of a built engine. It is the `meta` of an `engine` artifact, and part of its manifest entry."""

from __future__ import annotations

from typing import Any, Literal

from calibration.precisions import FP16, INT8, lowest
from optimizer.core.storage.records import Digest, Record
from optimizer.core.tensors.description import Interface
from optimizer.evaluation.tolerances import TOLERANCES
from optimizer.runtime.metrics import Tolerance
from optimizer.runtime.profiles import Profile


class Layer(Record):
    """A compute node of the model."""

    name: str
    op: str
    # Of the model's multiplications.
    share: float
    asked: str
    built: str
    # Why it was left in a higher precision than the rest.
    reason: str | None = None
    # It runs on the CPU, in an engine for a GPU.
    on_cpu: bool = False


ConversionKind = Literal["reformat", "quantize"]


class Conversion(Record):
    """A layer of the engine that only changes a tensor's type or layout."""

    name: str
    kind: ConversionKind


class LayerTable(Record):
    """What the runtime made of the model."""

    layers: list[Layer]
    # The share of the compute in each precision, as built.
    precision: dict[str, float]
    conversions: list[Conversion]
    # The device computes FP16 nodes in FP32.
    emulated: bool


class EngineDescription(Interface, LayerTable):
    backend: str
    # The file that the runtime opens, and its digest.
    file: str
    sha256: Digest
    # Of all the files that serving it needs.
    bytes: int
    profiles: list[Profile]
    device: str
    runtime: str
    # What it was validated under. The backend has the record that these are the fields of.
    settings: dict[str, Any]
    # Axis 0 of every input and output is a batch that can vary.
    batched: bool
    # The model came with layers that take one range over a whole batch, so a result depends on the rest of its batch.
    dynamic_int8: bool
    # FP32 layers may multiply in TF32.
    tf32: bool
    # The lowest precision in the model.
    asked: str
    pruned: str | None = None
    caveats: list[str]
    # Of an encoder and its decoder, by folder. The rest of this record is of the two as one.
    graphs: dict[str, EngineDescription] = {}

    @property
    def tolerance(self) -> Tolerance:
        """The default limits for this engine. Pruning may cost what INT8 may, and TF32 has FP16's digits."""
        floors = [INT8.name if self.pruned else None, FP16.name if self.tf32 else None]
        return TOLERANCES[lowest([self.asked, *floors]).name]

    @property
    def replay_limit(self) -> float:
        """How far its outputs on another host may be from those here. Other kernels may only round otherwise."""
        return self.model_copy(update={"pruned": None}).tolerance.relative_error / 2
