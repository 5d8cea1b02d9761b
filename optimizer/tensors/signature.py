"""A model's inputs and outputs, and whether arrays fit them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from optimizer.errors import InputError

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    # A dynamic axis is its name, or "?". None stands for an unknown rank.
    shape: tuple[int | str, ...] | None
    # A shape that the model is known to accept, if it refuses the usual guess.
    accepted: Annotated[SkipJsonSchema[Sequence[int] | None], Field(exclude=True)] = field(default=None, compare=False)
    # It takes plain pixels, in NHWC and RGB, whatever the model that it was folded into takes.
    pixels: Annotated[SkipJsonSchema[bool], Field(exclude=True)] = field(default=False, compare=False)

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype}, {'any shape' if self.shape is None else spell(self.shape)})"

    @property
    def dynamic(self) -> bool:
        return self.shape is None or any(isinstance(size, str) for size in self.shape)

    def admits(self, shape: Sequence[int], *, any_batch: bool = False) -> bool:
        if self.shape is None:
            return True
        pairs = list(zip(self.shape, shape, strict=False))[any_batch:]
        return len(shape) == len(self.shape) and all(isinstance(want, str) or want == got for want, got in pairs)

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "dtype": self.dtype, "shape": None if self.shape is None else list(self.shape)}


Signature = Sequence[Tensor]


def spell(shape: Iterable[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def batch_axis(tensor: Tensor, inputs: Signature) -> int:
    """0, but for an input of fixed first size beside one with a free batch: then its one dynamic axis."""
    free = [axis for axis, size in enumerate(tensor.shape or ()) if isinstance(size, str)]
    firsts = [other.shape[0] for other in inputs if other.shape and isinstance(other.shape[0], str)]
    return (
        free[0]
        if len(free) == 1
        and tensor.shape
        and firsts
        and (tensor.shape[free[0]] in ("?", *firsts) or tensor.shape[0] != 1)
        else 0
    )


def from_json(entries: Iterable[dict[str, Any]], accepted: Mapping[str, Sequence[int]] | None = None) -> list[Tensor]:
    shapes = ((e, None if e["shape"] is None else tuple(e["shape"])) for e in entries)
    return [Tensor(e["name"], e["dtype"], shape, (accepted or {}).get(e["name"])) for e, shape in shapes]


def describe(model: ir.Model) -> dict[str, list[dict[str, Any]]]:
    """The `inputs` and `outputs` of a model, as they stand in a manifest."""
    import onnx_ir as ir

    def tensor(value: ir.Value) -> dict[str, Any]:
        if not isinstance(value.type, ir.TensorType) or value.dtype is None:
            raise InputError(
                f"the model's `{value.name}` is not a tensor of a known type, so engines cannot be compared on it. "
                "Export the model with plain tensors as inputs and outputs."
            )
        sizes = None if value.shape is None else [d if isinstance(d, int) else d.value or "?" for d in value.shape]
        shape = None if sizes is None else tuple("?" if isinstance(d, int) and d < 0 else d for d in sizes)
        return Tensor(value.name or "", value.dtype.numpy().name, shape).to_json()

    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    return {"inputs": list(map(tensor, inputs)), "outputs": list(map(tensor, model.graph.outputs))}
