"""text-recognition: the text of one line, from CTC's class for each step across its width."""

import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from optimizer.runtime import InputError, np
from optimizer.runtime.activations import softmax
from optimizer.runtime.files import read_text
from optimizer.runtime.metrics import Metric, SampleStats, Thresholds, Tolerance, error_rates, ratio
from optimizer.runtime.preprocess.image_sizes import line_defaults
from optimizer.runtime.tasks import Certainty, ModelInfo, Sample, Share, Task

_CHARACTERS = "characters.json"
# For a model whose input leaves them open: a line's height, and the least and the most that its width becomes.
_HEIGHT, _WIDTHS = 48, (320, 3200)
# With fewer characters than this, the gates on tensors stay.
_ENOUGH_CHARACTERS = 200


class Line(NamedTuple):
    text: str
    # The mean probability of its characters.
    confidence: float

    def __str__(self) -> str:
        return self.text


def _edits(task: "TextRecognition", line: Line, expected: Line | str) -> tuple[int, int]:
    """Return how many characters are wrong, and how many are wanted."""
    got, wanted = (text.casefold() if task.ignore_case else text for text in (line.text, str(expected)))
    return error_rates.count_edits(got, wanted, "characters", exact=True)


def _exact_limit(stats: SampleStats, allowed: Tolerance) -> Thresholds:
    """Return a limit that lets one line change."""
    return {"max_drop": min(max(allowed.drop, 1 / len(stats.values)), 1)}


def _lines_of(text: str) -> list[str]:
    """A dictionary has a character on each line, which may be a space."""
    return text.removesuffix("\n").split("\n")


def _stated_characters(model: ModelInfo) -> list[str]:
    if "character" in model.metadata:
        return _lines_of(model.metadata["character"].replace("\r\n", "\n"))
    return list(map(str, model.paddle_postprocess.get("character_dict") or ()))


class TextRecognition(Task):
    name = "text-recognition"
    annotations = ("text",)
    metrics = (
        replace(
            error_rates.CER,
            description="The character error rate. Case and punctuation count.",
            per_sample=_edits,
            reduce=ratio,
        ),
        Metric(
            "exact_match",
            "The share of the lines or words that are read with no error.",
            lambda task, line, text: _edits(task, line, text)[0] == 0,
            default=_exact_limit,
            against="annotations",
            needs=error_rates.CER.needs,
        ),
        replace(
            error_rates.TRANSCRIPT_ERROR,
            per_sample=_edits,
            skip_tensor_gates=lambda stats: [stats.task.output] * (stats.columns[1].sum() >= _ENOUGH_CHARACTERS).item(),
        ),
    )

    output: str | None = None
    """The output that holds each step's scores. The default is the first that can."""
    dictionary: Path | None = None
    """A file with a character on each line, without the blank. One class more is a space. The default is the
    `character` of the model's metadata, or the `character_dict` of its `inference.yml`."""
    blank: Literal["first", "last"] = "first"
    """Which class is no character."""
    logits: bool | None = None
    """The scores need a softmax. The default is to find out by running the model."""
    ignore_case: bool = False
    """For the metrics: capitals and small letters are the same."""
    score: Share = 0.5
    """In `stages`: a line that is read with less confidence, or as nothing, is left out of the result. 0 keeps all."""

    @classmethod
    def recognise(cls, model: ModelInfo) -> Certainty:
        if model.items != "images" or len(model.outputs) != 1 or not model.sequence_outputs() or model.architecture:
            return Certainty.NO
        if _stated_characters(model) or "text" in model.annotations:
            return Certainty.SURE
        return Certainty.LIKELY if model.lines else Certainty.NO

    def resolve_defaults(self, model: ModelInfo) -> Self:
        if not (outputs := [name for name in model.sequence_outputs() if self.output in (None, name)]):
            raise InputError("no output has a row of scores for each step, as `[batch, steps, classes]`.")
        characters = _lines_of(read_text(self.dictionary)) if self.dictionary else _stated_characters(model)
        if not characters:
            raise InputError(
                f"it does not say which characters it reads. Write `task: {{name: {self.name}, dictionary: FILE}}`."
            )
        if (classes := model.shape(outputs[0])[-1]) not in (len(characters) + 1, len(characters) + 2):
            raise InputError(
                f"`{outputs[0]}` has {classes} classes, and there are {len(characters)} characters, a blank and "
                "perhaps a space. Give the `dictionary` that it was trained with."
            )
        spaced = [*characters, " "][: int(classes) - 1]
        table = ["", *spaced] if self.blank == "first" else [*spaced, ""]
        trial = model.trial.get(outputs[0], np.ones(1))
        logits = not (trial.min() >= 0 and np.allclose(trial.sum(axis=-1), 1, atol=1e-2))
        found: dict[str, Any] = {"output": outputs[0], "logits": logits if self.logits is None else self.logits}
        return replace(self, **found, dictionary=None, files={_CHARACTERS: json.dumps(table).encode()})

    def preprocessing_defaults(self, model: ModelInfo) -> dict[str, Any]:
        return line_defaults(model.inputs[0], _HEIGHT, _WIDTHS)

    @cached_property
    def _characters(self) -> list[str]:
        return list(json.loads(self.files[_CHARACTERS]))

    def decode(self, sample: Sample) -> Line:
        steps = sample.output(self.output or "").reshape(-1, len(self._characters))
        classes, blank = steps.argmax(axis=1), 0 if self.blank == "first" else steps.shape[1] - 1
        scores = steps[written := (np.diff(classes, prepend=blank) != 0) & (classes != blank)].astype(np.float32)
        chances = (softmax(scores) if self.logits else scores).max(axis=1)
        text = "".join(self._characters[number] for number in classes[written])
        return Line(text, float(chances.mean()) if len(chances) else 0)

    def format_result(self, result: Line) -> str:
        return result.text

    def rejects(self, result: Line) -> bool:
        return result.confidence < self.score

    def read_label(self, sample: Sample) -> str | None:
        return sample.annotations.get("text")

    def distance(self, result: Line, reference: Line) -> float:
        return _edits(self, result, reference)[0]
