"""text-orientation: a classifier whose classes are the angles that an image is turned by."""

from dataclasses import replace
from typing import Any, Self

from optimizer.runtime import Array, InputError, np
from optimizer.runtime.preprocess.image_sizes import line_defaults
from optimizer.runtime.recognition import heads
from optimizer.runtime.tasks import Certainty, ModelInfo, Share
from optimizer.runtime.tasks.classification import Classification

_HEIGHT, _WIDTH = 48, 192


class TextOrientation(Classification):
    name = "text-orientation"
    metrics = ()

    score: Share = 0.9
    """In `stages`: a crop is turned upright for the next stage if its angle is more likely than this."""

    @classmethod
    def recognise(cls, model: ModelInfo) -> Certainty:
        return Certainty.SURE if heads.turns_lines(model) else Certainty.NO

    def resolve_defaults(self, model: ModelInfo) -> Self:
        found = super().resolve_defaults(model)
        labels = found.labels or (("0", "180") if heads.choose_output(model, found.output)[1] == 2 else ())
        if not heads.angles(labels):
            raise InputError("its classes must be named by their angles. Write `labels: ['0', '90', '180', '270']`.")
        return replace(found, labels=labels)

    def preprocessing_defaults(self, model: ModelInfo) -> dict[str, Any]:
        return line_defaults(model.inputs[0], _HEIGHT, (_WIDTH, _WIDTH))

    def corrected(self, pixels: Array, result: Array) -> Array:
        """A class is how far the crop has been turned clockwise."""
        return (
            np.rot90(pixels, heads.angles(self.labels)[result.argmax()] // 90) if result.max() > self.score else pixels
        )
