"""How the plain pixels that a folded engine takes, which are uint8, NHWC and RGB, relate to its model's own input."""

from collections.abc import Sequence
from typing import Any, Self, TypeVar

from optimizer.core.storage.records import Record
from optimizer.runtime import Feed, InputError, Signature, Tensor, np
from optimizer.runtime.preprocess import Preprocessor
from optimizer.runtime.preprocess.images import ImagePreprocessor
from optimizer.runtime.profiles import CORNERS, Profile

Size = TypeVar("Size")
# What is left of a preprocessing's last steps once they are in the graph.
PLAIN_PIXELS: dict[str, Any] = {"scale": 1.0, "mean": (0.0,), "std": (1.0,), "layout": "nhwc", "color": "rgb"}


def obstacle(preprocessor: ImagePreprocessor) -> str | None:
    """Return why plain pixels cannot stand for what it gives, as the end of a sentence on its data set."""
    if preprocessor.pixel_range:
        return "has a `pixel_range`, whose levels uint8 pixels lack"
    return "is padded after it is normalised, and pixels cannot be" if preprocessor.pads else None


class Pixels(Record):
    """The model takes `(pixels * scale - mean) / std`, with its channels in this order and place."""

    scale: float = 1
    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (1,)
    bgr: bool
    nhwc: bool

    @classmethod
    def of(cls, preprocessor: Preprocessor, inputs: Signature) -> Self:
        if not isinstance(preprocessor, ImagePreprocessor):
            raise InputError("a folded engine takes pixels, so it must be judged on an `images` data set.")
        (tensor,) = inputs
        keys = ("scale", "mean", "std") if tensor.dtype.startswith("float") else ()
        steps = {key: getattr(preprocessor, key) for key in keys}
        return cls(**steps, bgr=preprocessor.color == "bgr", nhwc=preprocessor.channels_last(tensor))

    def _ordered(self, sizes: Sequence[Size]) -> list[Size]:
        return list(sizes) if self.nhwc else [sizes[0], sizes[2], sizes[3], sizes[1]]

    def tensor(self, own: Tensor) -> Tensor:
        """Return the input that stands for the model's `own`."""
        *sizes, channels = self._ordered(own.shape or ("?",) * 4)
        accepted = own.accepted and self._ordered(own.accepted)
        return Tensor(own.name, "uint8", (*sizes, 1 if channels == 1 else 3), accepted, pixels=True)

    def profile(self, own: Profile) -> Profile:
        return {name: {corner: self._ordered(span[corner]) for corner in CORNERS} for name, span in own.items()}

    def recover(self, feed: Feed) -> Feed:
        """Return the very pixels that a batch of the model's own was made from."""
        ((name, array),) = feed.items()
        values = (array.transpose(self._ordered(range(4))) * np.array(self.std) + self.mean) / self.scale
        pixels = np.rint(values[..., ::-1] if self.bgr else values).clip(0, 255)
        return {name: pixels.astype(np.uint8, order="C")}
