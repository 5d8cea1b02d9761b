"""The usual ways to prepare images and audio, and which of them a data set's labels favour."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from optimizer.data.preprocessing import SIZES, ImageOptions, PreprocessorOptions
from optimizer.data.raw import RawDataSet
from optimizer.evaluation.label_score import LabelScore, decode_samples, score_labels
from optimizer.runtime import Feed, InputError, Signature
from optimizer.runtime.preprocess.images import image_input
from optimizer.runtime.tasks import Task

Choice = dict[str, Any]
_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_ANY_IMAGE: dict[str, Choice] = {
    "pixels from 0 to 1": {"mean": 0, "std": 1},
    "pixels from -1 to 1": {"mean": 0.5, "std": 0.5},
    "pixels from 0 to 255": {"scale": 1},
}
_GREY: dict[str, Choice] = {"as MNIST is": {"mean": 0.1307, "std": 0.3081}}
_COLOUR: dict[str, Choice] = {
    "ImageNet's mean and deviation, as torchvision and timm have": _IMAGENET,
    "the same in BGR, as PaddleOCR has": _IMAGENET | {"color": "bgr"},
    "BGR less its mean, as Caffe and Keras's ResNet have": {
        "scale": 1,
        "mean": [103.939, 116.779, 123.68],
        "color": "bgr",
    },
    **{f"BGR {name}": choice | {"color": "bgr"} for name, choice in _ANY_IMAGE.items()},
}
_AUDIO: dict[str, Choice] = {
    f"{rate // 1000} kHz{', normalised as wav2vec 2.0 takes it' * normalize}": {
        "sampling_rate": rate,
        "normalize": normalize,
    }
    for rate in (16000, 8000)
    for normalize in (False, True)
}
# Every choice is tried on so many samples, and then the best few on so many.
_FIRST_ROUND, _FINALISTS, _LAST_ROUND = 32, 3, 160


def usual_choices(options: PreprocessorOptions, inputs: Signature) -> dict[str, Choice]:
    """Return those that agree with what the options have already, by a description."""
    choices = _AUDIO
    if isinstance(options, ImageOptions) and (image := image_input(inputs)):
        grey = (image.shape or (1, 3, 1, 3))[3 if options.build().channels_last(image) else 1] == 1
        choices = _ANY_IMAGE | (_GREY if grey else _COLOUR)
    return {name: choice for name, choice in choices.items() if options.model_fields_set.isdisjoint(choice)}


def as_yaml(choice: Choice) -> list[str]:
    return [f"{key}: {value if isinstance(value, str) else json.dumps(value)}" for key, value in choice.items()]


def _size_choices(options: ImageOptions, inputs: Signature, task: Task) -> list[Choice]:
    image = image_input(inputs)
    if image is None or options.has(SIZES):
        return []
    if (size := options.build().input_size(image)) is None:
        usual = [{"resize": 256, "crop": 224}] if task.name == "classification" else []
        return [*usual, {"max_side": 640, "multiple_of": 32}]
    if task.name == "classification":
        return [{"resize": round(max(size) / 0.875), "crop": list(size)}]
    return [{"letterbox": list(size)}]


@dataclass(frozen=True)
class LabelSearch:
    data: RawDataSet
    inputs: Signature
    run: Callable[[Feed], Feed]
    task: Task
    # What each trial gave.
    _outcomes: list[LabelScore | InputError | None] = field(default_factory=list)

    def _score(self, choice: Choice, count: int) -> LabelScore | None:
        try:
            samples = decode_samples(self.data.with_defaults(choice), self.inputs, self.run, self.task, count)
            self._outcomes.append(score_labels(self.task, list(samples)))
        except InputError as error:
            self._outcomes.append(error)
        print(f"{choice}: {(outcome := self._outcomes[-1])}")
        return outcome if isinstance(outcome, LabelScore) else None

    def _ranked(self, choices: Sequence[Choice], count: int) -> list[tuple[Choice, LabelScore]]:
        """The best comes first, and of equals, the more usual."""
        scored = ((choice, self._score(choice, count)) for choice in choices)
        return sorted(((choice, score) for choice, score in scored if score), key=lambda each: -each[1].merit)

    def best(self, *, resizes: bool) -> tuple[Choice, LabelScore] | None:
        """Return the choice that scores best, if that is above chance. With `resizes`, it may have a size as well."""
        options = self.data.preprocessing
        values = list(usual_choices(options, self.inputs).values())
        sizes = _size_choices(options, self.inputs, self.task) if resizes and isinstance(options, ImageOptions) else []
        # A model of any size may still refuse an image's own.
        rounds = (self._ranked([value | size for value in values], _FIRST_ROUND) for size in ({}, *sizes))
        finalists = [choice for choice, _ in next(filter(None, rounds), [])[:_FINALISTS]]
        errors = [outcome for outcome in self._outcomes if isinstance(outcome, InputError)]
        if errors and len(errors) == len(self._outcomes):
            raise errors[0]
        if not (ranked := self._ranked(finalists, _LAST_ROUND)):
            return None
        value = {key: item for key, item in ranked[0][0].items() if key not in SIZES}
        resized = self._ranked([value | size for size in sizes], _LAST_ROUND)
        choice, score = max([ranked[0], *resized], key=lambda each: each[1].merit)
        return (choice, score) if score.above_chance else None
