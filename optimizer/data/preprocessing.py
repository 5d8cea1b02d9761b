"""A data set's keys for its preprocessor, and how the model's files and its task fill in those that are left out."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

from pydantic import PrivateAttr, ValidationError

from optimizer.core.options import Options, Paths
from optimizer.core.options.derived import options_for, to_settings
from optimizer.core.storage import remote
from optimizer.core.system import tools
from optimizer.frameworks.model_files import ModelFiles
from optimizer.frameworks.stated.audio import read_audio
from optimizer.frameworks.stated.images import read_images
from optimizer.frameworks.stated.tokenizer import CHAT_TEMPLATE, read_tokenizer, tokenizer_files
from optimizer.runtime import InputError, Signature, digests, generation
from optimizer.runtime.preprocess import Preprocessor
from optimizer.runtime.preprocess.audio import AudioPreprocessor, audio_input
from optimizer.runtime.preprocess.image_sizes import PADDING, RESIZING
from optimizer.runtime.preprocess.images import ImagePreprocessor, image_input
from optimizer.runtime.preprocess.text import TOKENIZER, TOKENIZER_CONFIG, TextPreprocessor
from optimizer.runtime.preprocess.text_items import encoding_field

# The recipe states each of these groups of an image's options, or leaves it to the model, as a whole.
SIZES = ("precrop", "letterbox", "line_height", *RESIZING, *PADDING)
FILTER, VALUES = ("interpolation", "antialias"), ("scale", "mean", "std")
# These come with the model's sizes, and the recipe may still change each by itself.
_SIZE_DETAILS = ("fit", "rounding", "multiple_rounding", "crop_fill", "fill", "placement", "line_widths", "pad_strips")


class PreprocessorOptions(Options):
    """Which of its keys were given is known here, and not in the preprocessor that `build` returns."""

    settings_type: ClassVar[type[Preprocessor]] = Preprocessor
    _defaulted: frozenset[str] = PrivateAttr(frozenset())

    @property
    def stated(self) -> frozenset[str]:
        """The keys that the recipe gave."""
        return frozenset(self.model_fields_set - self._defaulted)

    @property
    def states_values(self) -> bool:
        """Whether it has the settings that have no right default."""
        return True

    def is_settled(self, inputs: Signature) -> bool:
        """Whether it has those, or the model's input needs none."""
        return self.states_values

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
        try:
            filled = self.model_validate(self._applicable_defaults(options) | given)
        except ValidationError as error:
            problem = error.errors()[0]
            key = "".join(f"`{name}`: " for name in problem["loc"][:1])
            raise InputError(
                f"the model's own preprocessing cannot be used with this data set's ({key}{problem['msg']}). "
                "State more of it in the data set."
            ) from error
        filled._defaulted = frozenset(filled.model_fields_set - self.stated)
        return filled

    def _applicable_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return dict(options)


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

    def has(self, group: tuple[str, ...]) -> bool:
        return not self.model_fields_set.isdisjoint(group)

    @property
    def states_values(self) -> bool:
        return self.has(VALUES)

    def is_settled(self, inputs: Signature) -> bool:
        return self.states_values or not (image := image_input(inputs)) or not image.dtype.startswith("float")

    def _applicable_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        groups = ((SIZES, _SIZE_DETAILS), (VALUES, ()), (FILTER, ()))
        closed = {key for group, details in groups if self.has(group) for key in (*group, *details)}
        return {key: value for key, value in options.items() if key not in closed and value is not None}

    def with_model_defaults(self, model: ModelFiles) -> Self:
        return self.with_defaults(read_images(model).preprocessing)


class AudioOptions(_AudioKeys):
    @classmethod
    def for_model(cls, model: ModelFiles, inputs: Signature) -> Self | None:
        listens = audio_input(inputs) and "sampling_rate" in read_audio(model).preprocessing
        return cls().with_model_defaults(model) if listens else None

    @property
    def states_values(self) -> bool:
        return bool(self.model_fields_set - {"split"})

    def with_model_defaults(self, model: ModelFiles) -> Self:
        return self.with_defaults(read_audio(model).preprocessing)


class TextOptions(_TextKeys):
    tokenizer: str | None = None
    """`hf://org/name`, a folder or a `tokenizer.json`. The default is the model's own."""
    vocabulary: Paths = ()
    """The tokenizer's files, which `tokenizer` fills in."""
    _home: str | None = PrivateAttr(None)
    _tokenizer: bytes | None = PrivateAttr(None)

    @classmethod
    def for_model(cls, model: ModelFiles, inputs: Signature) -> Self | None:
        tokens = all(map(encoding_field, generation.prompt_inputs(inputs))) and tools.version("tokenizers")
        return cls().with_model_defaults(model) if tokens and tokenizer_files(model) else None

    def home(self, model: ModelFiles) -> ModelFiles:
        """Return where the tokenizer is. A local one that the recipe names is known by its files by now."""
        if self.tokenizer:
            named = remote.localize(self.tokenizer) if remote.is_url(self.tokenizer) else self.tokenizer
            return ModelFiles(str(named), model.folder)
        return ModelFiles(self._home, model.folder) if self._home else model

    def with_model_defaults(self, model: ModelFiles) -> Self:
        home = self.home(model)
        if not (files := self.vocabulary or tokenizer_files(home)):
            if home.modules[:1] and (first := home.modules[0][0]) in ("BoW", "WordEmbeddings"):
                raise InputError(f"`{first}` in modules.json splits words in Python, which a release cannot hold.")
            raise InputError(f"{home.reference} comes with no tokenizer. Add `tokenizer: hf://org/name`, or a folder.")
        vocabulary = tuple(path for path in (*files, home.file(TOKENIZER_CONFIG), home.file(CHAT_TEMPLATE)) if path)
        # A local tokenizer counts by its files' content, and not by where they lie.
        copy = self.model_copy(
            update={"vocabulary": vocabulary, "tokenizer": self.tokenizer if home.repository else None}
        )
        copy._home = str(files[0]) if self.vocabulary else None if home is model else home.reference
        return copy

    def with_defaults(self, options: Mapping[str, Any]) -> Self:
        filled = super().with_defaults(options)
        filled._home, filled._tokenizer = self._home, self._tokenizer
        return filled

    @property
    def digest(self) -> str:
        """Of the tokenizer's files."""
        return digests.of_value(list(map(digests.of_file, self.vocabulary)))

    def with_tokenizer(self, content: bytes) -> Self:
        """Return a copy that takes this `tokenizer.json`, which `read_tokenizer` made of its files."""
        copy = self.model_copy()
        copy._tokenizer = content
        return copy

    def build(self) -> TextPreprocessor:
        files = {path.name: path.read_bytes() for path in self.vocabulary[::-1] if path.name == TOKENIZER_CONFIG}
        if (tokenizer := self._tokenizer) is None:
            home = ModelFiles(str(self.vocabulary[0]), self.vocabulary[0].parent)
            tokenizer = read_tokenizer(home, self.vocabulary, home)[0]
        return cast("TextPreprocessor", to_settings(self, files=files | {TOKENIZER: tokenizer}))


def model_preprocessing(model: ModelFiles, inputs: Signature) -> PreprocessorOptions:
    """Return the first kind that the model takes, with the settings that its files state."""
    kinds: tuple[type[PreprocessorOptions], ...] = (ImageOptions, AudioOptions, TextOptions, PreprocessorOptions)
    return next(filter(None, (kind.for_model(model, inputs) for kind in kinds)))
