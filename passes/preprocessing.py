"""For `task`: how a model's raw items are prepared, where the recipe does not say.

The first of these that says decides: the model's files, its metadata, its graph, its family, and the labels. If none
does, nothing is guessed, and the data cannot be read until the recipe has the answer.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from optimizer.data import DataSet
from optimizer.data.preprocessing import SIZES, VALUES, AudioOptions, ImageOptions, PreprocessorOptions, TextOptions
from optimizer.data.raw import RawDataSet
from optimizer.evaluation import label_score, text_probes
from optimizer.evaluation.usual_preprocessing import Choice, LabelSearch, as_yaml, usual_choices
from optimizer.frameworks.model_files import ModelFiles
from optimizer.frameworks.stated import PREPROCESSING, Stated, Unread
from optimizer.frameworks.stated.audio import read_audio
from optimizer.frameworks.stated.images import read_images
from optimizer.frameworks.stated.sentence_transformers import read_text_settings
from optimizer.frameworks.stated.tokenizer import RESERVED_POSITIONS, read_tokenizer
from optimizer.runtime import Feed, InputError, generation
from optimizer.runtime.preprocess.images import image_input
from optimizer.runtime.preprocess.text import LONGEST
from optimizer.runtime.recognition import ModelInfo
from optimizer.runtime.tasks import Task

if TYPE_CHECKING:
    import onnx_ir as ir


def read_stated(given: PreprocessorOptions, files: ModelFiles) -> tuple[Stated, bytes | None]:
    """Return what the model's files say of this kind of item, and for text, its `tokenizer.json`."""
    if isinstance(given, TextOptions):
        tokenizer, stated = read_tokenizer(given.home(files), given.vocabulary, files)
        return stated | read_text_settings(files), tokenizer
    if isinstance(given, ImageOptions):
        return read_images(files), None
    return read_audio(files) if isinstance(given, AudioOptions) else Stated(), None


def still_unread(stated: Stated, given: PreprocessorOptions) -> list[Unread]:
    """Return the unread keys, but for those of images where the recipe has said all that they could."""
    replaced = isinstance(given, ImageOptions) and all(given.stated & set(group) for group in (SIZES, VALUES))
    return [each for each in stated.unread if not (replaced and each.stage == PREPROCESSING)]


@dataclass
class Settler:
    """Finds the defaults of one data set's preprocessing."""

    given: PreprocessorOptions
    files: ModelFiles
    stated: Stated
    model: ModelInfo
    graph: ir.Model
    task: Task
    # The data to run the model on, the one to try choices on, and a function of the FP32 model.
    data: DataSet
    tuning: DataSet
    run: Callable[[Feed], Feed]
    # Whether a task or the labels may choose the size of images.
    resizes: bool
    # What the labels chose, and a sentence about it.
    chosen: Choice = field(default_factory=dict)
    evidence: str = ""

    def _some_text(self) -> str:
        try:
            item = self.data.some_items(1)[0] if isinstance(self.data, RawDataSet) else "a"
        except (InputError, IndexError):
            # The checks before the long steps report it.
            item = "a"
        return " ".join((item if isinstance(item, str) else item[0]).split()[:3])[:40] or "a"

    def _length_limit(self, options: TextOptions, limit: int | None, *, varies: bool) -> int:
        positions = self.files.positions() or 0
        if positions < 4 or (limit and limit <= positions - RESERVED_POSITIONS):
            return limit or LONGEST
        if varies and "max_length" not in options.stated:
            text, inputs = self._some_text(), self.model.inputs
            positions = text_probes.usable_positions(positions, options.build(), text, inputs, self.run)
        return min(positions, limit or positions)

    def _text(self, given: TextOptions) -> dict[str, Any]:
        model, found = self.model, dict(self.stated.preprocessing)
        pad = model.config.get("pad_token_id")
        found |= {"pad_id": pad} if isinstance(pad, int) and 0 <= pad < model.config.get("vocab_size", pad + 1) else {}
        if model.generation:
            # The decoder moves the padding itself, and no prompt is cut.
            found |= {"pad_side": "right", "cut_side": "right"}
        if "siglip" in model.config.get("model_type", ""):
            # It was trained on padded texts, and reads the last place whatever is there. Its pipeline pads it so.
            found |= {"pad": "max_length", "pad_id": self.stated.preprocessing.get("pad_id", 0)}
        lengths = (tensor.shape[1] for tensor in model.inputs if tensor.shape and len(tensor.shape) == 2)
        varies = not generation.cache_inputs(model.inputs) and not any(isinstance(size, int) for size in lengths)
        usual = self.task.preprocessing_defaults(model)
        limit = self._length_limit(given.with_defaults(found), found.get("max_length"), varies=varies)
        found = usual | found | {"max_length": max(min(limit, usual.get("max_length", limit)), 2)}
        preprocessor = given.with_defaults(found).build()
        if varies and preprocessor.pad == "longest":
            matters = text_probes.padding_matters(preprocessor, self._some_text(), model.inputs, self.run)
            found |= {"pad": "none"} if matters else {}
        return found

    def _from_labels(self, known: dict[str, Any]) -> Choice:
        if not isinstance(self.tuning, RawDataSet) or not label_score.can_score(self.tuning, self.task):
            return {}
        search = LabelSearch(self.tuning.with_defaults(known), self.model.inputs, self.run, self.task)
        if (best := search.best(resizes=self.resizes)) is None:
            self.evidence = "On the labels, none of the usual ways is shown to be better than chance. "
            return {}
        self.chosen, score = best
        self.evidence = (
            f"{score.metric} is {score.value:.3g} on {score.count} samples, and {score.chance:.3g} by chance"
        )
        return self.chosen

    def _image_sources(self) -> list[dict[str, Any]]:
        from calibration.graphs.input_scaling import pixel_scale

        image = image_input(self.model.inputs)
        value = next((value for value in self.graph.graph.inputs if image and value.name == image.name), None)
        scale = pixel_scale(value) if value else None
        family = self.task.preprocessing_defaults(self.model)
        family = family if self.resizes else {key: family[key] for key in VALUES if key in family}
        return [self.stated.preprocessing, {"scale": scale}, family]

    def defaults(self) -> dict[str, Any]:
        """Return the options for data sets of this kind that leave them out."""
        if isinstance(self.given, TextOptions):
            return self._text(self.given)
        # As a data set that states nothing would get them.
        found = type(self.given)()
        images = isinstance(self.given, ImageOptions)
        for source in self._image_sources() if images else [self.task.preprocessing_defaults(self.model)]:
            found = found.with_defaults(source)
        known = found.model_dump(mode="json", exclude_unset=True)
        if not self.given.with_defaults(known).is_settled(self.model.inputs):
            return known | self._from_labels(known)
        if found.is_settled(self.model.inputs):
            return known
        # Only this data set's own keys settle it, so the others take those.
        return known | self.given.model_dump(
            mode="json", exclude_unset=True, include={*VALUES, "color"} if images else None
        )

    def choices(self) -> dict[str, Choice]:
        return usual_choices(self.given, self.model.inputs)

    def question(self, name: str) -> str:
        """Return the message for a data set that nothing settles."""
        unread = f"{self.stated.unread[0]} is not understood. " if self.stated.unread else ""
        lines = [f"  {', '.join(as_yaml(choice))}      # {label}" for label, choice in self.choices().items()]
        return "\n".join(
            [
                f"data.{name}: nothing says how the model's input is prepared. {unread}{self.evidence}"
                "Add to the data set the keys that it was trained with. The usual ones are:",
                *lines,
            ]
        )
