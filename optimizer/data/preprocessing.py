"""A data set's keys for its preprocessor, and how the model's files and its task fill in those that are left out."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

from optimizer.core.options import Options, Paths
from optimizer.core.options.derived import options_for, to_settings
from optimizer.core.storage import remote
from optimizer.core.system import tools
from optimizer.frameworks.model_files import ModelFiles
from optimizer.runtime import InputError, Signature, generation
from optimizer.runtime.preprocess import Preprocessor
from optimizer.runtime.preprocess.audio import AudioPreprocessor, audio_input
from optimizer.runtime.preprocess.images import ImagePreprocessor, image_input
from optimizer.runtime.preprocess.text import TOKENIZER, TOKENIZER_CONFIG, TextPreprocessor, encoding_field

# The model's own preprocessing fills in each of these groups, unless the recipe gives any option of it.
_OPTION_GROUPS = (
    ("resize", "crop", "letterbox", "max_side", "multiple_of", "interpolation"),
    ("scale", "mean", "std"),
    ("color",),
)
_AUDIO_CONFIG = "preprocessor_config.json"
# In Transformers' config, the key of each of our settings.
_AUDIO_KEYS = {"sampling_rate": "sampling_rate", "normalize": "do_normalize", "window": "n_fft", "hop": "hop_length"}
# Each tokenizer is one of these sets of files. The first needs no more than the `tokenizers` package.
_TOKENIZER_FORMS = (("tokenizer.json",), ("vocab.txt",), ("vocab.json", "merges.txt"), ("spiece.model",))


class PreprocessorOptions(Options):
    """Which of its keys were given is known here, and not in the preprocessor that `build` returns."""

    settings_type: ClassVar[type[Preprocessor]] = Preprocessor

    def build(self) -> Preprocessor:
        return cast("Preprocessor", to_settings(self))

    @classmethod
    def for_model(cls, model: ModelFiles, inputs: Signature) -> Self | None:
        """Return the model's own options, for data that is arrays. None if it takes no items of this kind."""
        return cls()

    def with_model_defaults(self, model: ModelFiles) -> Self:
        """Return a copy with what the recipe left out filled in from the files that come with the model."""
        return self

    def with_defaults(self, options: Mapping[str, Any]) -> Self:
        """Return a copy with what is still left out filled in from `options`."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return self.model_validate(self._applicable_defaults(options) | given)

    def _applicable_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return dict(options)

    def guess(self, defaults: Mapping[str, Any], inputs: Signature) -> dict[str, Any]:
        """Return the settings that neither the user nor the model has confirmed, given the task's `defaults`."""
        return {}


if TYPE_CHECKING:
    _ImageKeys = PreprocessorOptions
    _AudioKeys = PreprocessorOptions
    _TextKeys = PreprocessorOptions
else:
    _ImageKeys, _AudioKeys, _TextKeys = (
        options_for(kind, PreprocessorOptions) for kind in (ImagePreprocessor, AudioPreprocessor, TextPreprocessor)
    )


class ImageOptions(_ImageKeys):
    def build(self) -> ImagePreprocessor:
        return cast("ImagePreprocessor", to_settings(self))

    @classmethod
    def for_model(cls, model: ModelFiles, inputs: Signature) -> Self | None:
        shape = image.shape if (image := image_input(inputs)) else None
        if shape and len(shape) == 4 and {shape[1], shape[3]} & {1, 3}:
            return cls().with_model_defaults(model)
        return None

    def _unset_groups(self) -> list[tuple[str, ...]]:
        return [group for group in _OPTION_GROUPS if self.model_fields_set.isdisjoint(set(group) - {"interpolation"})]

    def _applicable_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        keys = (key for group in self._unset_groups() for key in group if key not in self.model_fields_set)
        return {key: options[key] for key in keys if key in options}

    def with_model_defaults(self, model: ModelFiles) -> Self:
        # The default colour order is no reason to look for files.
        if any(group != ("color",) for group in self._unset_groups()):
            return self.with_defaults(model.preprocessing())
        return self

    def guess(self, defaults: Mapping[str, Any], inputs: Signature) -> dict[str, Any]:
        settings = self.with_defaults(defaults)
        if self.build().guessed or len(self._unset_groups()) == len(_OPTION_GROUPS):
            keys = settings.model_fields_set - {"guessed"}
            takes_floats = (image_input(inputs) or inputs[0]).dtype.startswith("float")
            keys |= {"scale", "mean", "std"} if takes_floats else {"color"}
        else:
            keys = set(self._applicable_defaults(defaults))
        return settings.model_dump(mode="json", include=keys)


class AudioOptions(_AudioKeys):
    @classmethod
    def for_model(cls, model: ModelFiles, inputs: Signature) -> Self | None:
        listens = audio_input(inputs) and "sampling_rate" in model.settings(_AUDIO_CONFIG)
        return cls().with_model_defaults(model) if listens else None

    def with_model_defaults(self, model: ModelFiles) -> Self:
        config = model.settings(_AUDIO_CONFIG)
        return self.with_defaults({ours: config[theirs] for ours, theirs in _AUDIO_KEYS.items() if theirs in config})

    def guess(self, defaults: Mapping[str, Any], inputs: Signature) -> dict[str, Any]:
        unconfirmed = to_settings(self).guessed or self.model_fields_set.isdisjoint(_AUDIO_KEYS)
        return self.model_dump(include={"sampling_rate", "normalize"}) if unconfirmed else {}


class TextOptions(_TextKeys):
    tokenizer: str | None = None
    """`hf://org/name`, a folder or a `tokenizer.json`. The default is the model's own."""
    vocabulary: Paths = ()
    """The tokenizer's files, which `tokenizer` fills in."""

    @classmethod
    def for_model(cls, model: ModelFiles, inputs: Signature) -> Self | None:
        tokens = all(map(encoding_field, generation.prompt_inputs(inputs))) and tools.version("tokenizers")
        return cls().with_model_defaults(model) if tokens and _tokenizer_files(model) else None

    def with_model_defaults(self, model: ModelFiles) -> Self:
        named = self.tokenizer
        if named and remote.is_url(named):
            named = str(remote.localize(named))
        home = ModelFiles(named, model.folder) if named else model
        if not (files := self.vocabulary or _tokenizer_files(home)):
            raise InputError(f"{home.reference} comes with no tokenizer. Add `tokenizer: hf://org/name`, or a folder.")
        vocabulary = tuple(path for path in (*files, home.file(TOKENIZER_CONFIG)) if path)
        # A local tokenizer counts by its files' content, and not by where they lie.
        tokenizer = self.tokenizer if home.repository else None
        return self.model_copy(update={"vocabulary": vocabulary, "tokenizer": tokenizer})

    def build(self) -> TextPreprocessor:
        tools.require(TextPreprocessor.packages, "text data")
        first = self.vocabulary[0]
        try:
            files = {path.name: path.read_bytes() for path in self.vocabulary[::-1] if path.name == TOKENIZER_CONFIG}
            files[TOKENIZER] = _read_tokenizer(first, json.loads(files.get(TOKENIZER_CONFIG, "{}"))).to_str().encode()
        except Exception as error:
            raise InputError(f"the tokenizer in {first.parent} does not load: {error}") from error
        return cast("TextPreprocessor", to_settings(self, files=files))


def _tokenizer_files(home: ModelFiles) -> tuple[Path, ...]:
    forms = ([home.file(name) for name in form] for form in _TOKENIZER_FORMS)
    return next((tuple(filter(None, form)) for form in forms if all(form)), ())


def _read_tokenizer(first: Path, settings: dict[str, Any]) -> Any:
    import tokenizers

    if first.name == "vocab.txt":
        return tokenizers.BertWordPieceTokenizer(str(first), lowercase=settings.get("do_lower_case", True))
    if first.suffix == ".json" and first.name != "vocab.json":
        return tokenizers.Tokenizer.from_file(str(first))
    import transformers

    return transformers.AutoTokenizer.from_pretrained(first.parent).backend_tokenizer


def model_preprocessing(model: ModelFiles, inputs: Signature) -> PreprocessorOptions:
    """Return the first kind that the model takes, with the settings that its files state."""
    kinds: tuple[type[PreprocessorOptions], ...] = (ImageOptions, AudioOptions, TextOptions, PreprocessorOptions)
    return next(filter(None, (kind.for_model(model, inputs) for kind in kinds)))
