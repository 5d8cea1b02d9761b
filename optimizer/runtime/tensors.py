"""A model's inputs and outputs, and whether arrays fit them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from optimizer.runtime.settings import NOT_A_SETTING

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:
    Array = Any
# Arrays by the name of an input or an output.
Feed = dict[str, Array]
DLPACK_CUDA = 2


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    # A dynamic axis is its name, or "?". None stands for an unknown rank.
    shape: tuple[int | str, ...] | None
    # A shape that the model is known to accept, if it refuses the usual guess.
    accepted: Sequence[int] | None = field(default=None, compare=False, metadata=NOT_A_SETTING)
    # It takes plain pixels, in NHWC and RGB, whatever the model that it was folded into takes.
    pixels: bool = field(default=False, compare=False, metadata=NOT_A_SETTING)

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
    """Return 0, or for an input of fixed first size beside one with a free batch, its one dynamic axis."""
    free = [axis for axis, size in enumerate(tensor.shape or ()) if isinstance(size, str)]
    firsts = [other.shape[0] for other in inputs if other.shape and isinstance(other.shape[0], str)]
    if not (tensor.shape and len(free) == 1 and firsts):
        return 0
    return free[0] if tensor.shape[free[0]] in ("?", *firsts) or tensor.shape[0] != 1 else 0


def tensors_from_json(entries: Iterable[dict[str, Any]]) -> list[Tensor]:
    return [Tensor(e["name"], e["dtype"], None if e["shape"] is None else tuple(e["shape"])) for e in entries]


def with_hints(inputs: Signature, accepted: Mapping[str, Sequence[int]], folded: Collection[str]) -> list[Tensor]:
    """Return the inputs with `accepted` and `pixels` set, from what a model's description says of them."""
    return [replace(tensor, accepted=accepted.get(tensor.name), pixels="preprocess" in folded) for tensor in inputs]


def is_on_gpu(array: Any) -> bool:
    """Whether DLPack places it on a CUDA device."""
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] == DLPACK_CUDA
