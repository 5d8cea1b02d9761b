"""From a text, or a pair of texts, to a model's input, through its tokenizer."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from optimizer.data.preparation import ITEMS, Batch, Preparation
from optimizer.frameworks.companions import Companions
from optimizer.options import AnyCase, Paths
from optimizer.storage import digests, remote
from optimizer.system import tools
from optimizer.system.lazy import np
from optimizer.tensors import generation
from optimizer.tensors.signature import Signature, Tensor

# Each tokenizer is one of these sets of files. The first needs no more than the `tokenizers` package.
_FORMS = (("tokenizer.json",), ("vocab.txt",), ("vocab.json", "merges.txt"), ("spiece.model",))
_SETTINGS = "tokenizer_config.json"
_LONGEST = 512
# Among a batch's extras: each row's two texts, and for each token, its characters, its word and its text, or -1.
TEXTS, OFFSETS, WORDS, SEQUENCES = "texts", "offsets", "words", "sequences"
# For a model that generates: whether each text was cut to `max_length`.
CUT = "cut"
_FIELDS = {"mask": "attention_mask", "type": "type_ids", "segment": "type_ids", "position": "positions", "ids": "ids"}


class Tokenizing(Preparation):
    kind: ClassVar[str] = "text"

    tokenizer: str | None = None
    """`hf://org/name`, a folder or a `tokenizer.json`. The default is the model's own."""
    max_length: int | None = Field(None, ge=2)
    """Longer texts are cut to this many tokens. The default is the tokenizer's limit, up to 512."""
    pad: Annotated[Literal["longest", "max_length"], AnyCase] = "longest"
    """Pad each batch to its own longest text, or all to `max_length`. A fixed input's own length overrides both."""
    stride: int | None = Field(None, ge=0)
    """Read a long text, or the second of a pair, in windows that share so many tokens, and do not cut it. The tasks
    that find spans do so by default."""
    vocabulary: Paths = ()
    """The tokenizer's files, which `tokenizer` fills in."""

    @property
    def packages(self) -> tuple[str, ...]:
        return ("tokenizers",)

    @classmethod
    def for_model(cls, model: Companions, inputs: Signature) -> Self | None:
        tokens = all(_field(tensor) for tensor in generation.prompt_inputs(inputs)) and tools.version("tokenizers")
        return cls().completed(model) if tokens and _files(model) else None

    def completed(self, model: Companions) -> Self:
        home = Companions(_fetched(self.tokenizer), model.folder) if self.tokenizer else model
        if not (files := self.vocabulary or _files(home)):
            raise self.error(
                f"{home.reference} comes with no tokenizer. Name one: `tokenizer: hf://org/name`, or a folder."
            )
        vocabulary = tuple(path for path in (*files, home.file(_SETTINGS)) if path)
        # A local tokenizer counts by its files' content, and not by where they lie.
        return self.model_copy(
            update={"vocabulary": vocabulary, "tokenizer": self.tokenizer if home.repository else None}
        )

    def store(self, folder: Path) -> dict[str, Any]:
        self.tokenizer_for().save(str(folder / "tokenizer.json"), pretty=False)
        if settings := next((path for path in self.vocabulary if path.name == _SETTINGS), None):
            shutil.copyfile(settings, folder / _SETTINGS)
        return self.model_dump(mode="json", exclude={"tokenizer", "vocabulary"})

    @classmethod
    def restored(cls, settings: Mapping[str, Any], folder: Path) -> Self:
        files = (folder / "tokenizer.json", *filter(Path.exists, [folder / _SETTINGS]))
        return super().restored(settings, folder).model_copy(update={"vocabulary": files})

    def tokenizer_for(self, fixed: int | None = None, *, pairs: bool = False) -> Any:
        """`fixed` is the length that the model's input states, if it does."""
        return _configured(self, fixed, pairs, tuple(map(digests.stamp, self.vocabulary)))

    def _loaded(self, fixed: int | None, pairs: bool) -> Any:
        tools.require(self.packages, "text data")
        first = self.vocabulary[0]
        try:
            settings: Any = next((json.loads(p.read_bytes()) for p in self.vocabulary if p.name == _SETTINGS), {})
            tokenizer = _load(first, settings)
        except Exception as error:
            raise self.error(f"the tokenizer in {first.parent} does not load: {error}") from error
        length = fixed or self.max_length or int(min(settings.get("model_max_length") or _LONGEST, _LONGEST))
        padding = (tokenizer.token_to_id(str(token)) for token in (settings.get("pad_token"), "[PAD]", "<pad>"))
        if self.stride is None:
            tokenizer.enable_truncation(length)
        else:
            # What a window shares must leave it room for something new.
            strategy = "only_second" if pairs else "longest_first"
            tokenizer.enable_truncation(length, stride=min(self.stride, length // 3), strategy=strategy)
        tokenizer.enable_padding(
            pad_id=next((number for number in padding if number is not None), 0),
            length=length if fixed or self.pad == "max_length" else None,
        )
        return tokenizer

    def prepare(self, items: Sequence[Any], inputs: Signature) -> Iterator[Batch]:
        """Each item is a text or a pair of texts."""
        generates, inputs = bool(generation.cache(inputs)), generation.prompt_inputs(inputs)
        if odd := [tensor for tensor in inputs if not _field(tensor)]:
            raise self.error(f"text gives token ids, a mask and token types, and not {odd[0]}. Use `npz` or `loader`.")
        texts = [(item,) if isinstance(item, str) else tuple(item) for item in items]
        if not all(len(item) in (1, 2) and all(isinstance(text, str) for text in item) for item in texts):
            raise self.error("an item must be a text, or a pair of texts.")
        fixed = next((t.shape[1] for t in inputs if t.shape and isinstance(t.shape[1], int)), None)
        tokenizer = self.tokenizer_for(fixed, pairs=all(len(item) == 2 for item in texts))
        try:
            encodings = tokenizer.encode_batch([item[0] if len(item) == 1 else item for item in texts])
        except Exception as error:
            raise self.error(f"the text cannot be tokenised ({error}). Shorten it, or raise `max_length`.") from error
        rows = [
            (number, window)
            for number, first in enumerate(encodings)
            for window in ([first] if self.stride is None else [first, *first.overflowing])
        ]
        feed = {tensor.name: np.array([_values(window, _field(tensor)) for _, window in rows]) for tensor in inputs}
        extras = {TEXTS: np.array([(*texts[number], "")[:2] for number, _ in rows])}
        if generates:
            extras[CUT] = np.array([bool(window.overflowing) for _, window in rows])
        if self.stride is not None:
            extras[ITEMS] = np.array([number for number, _ in rows])
            for name, field in ((OFFSETS, "offsets"), (WORDS, "word_ids"), (SEQUENCES, "sequence_ids")):
                extras[name] = np.array([_values(window, field) for _, window in rows], np.int32)
            # Without a post-processor, a later window does not say which text its words are from.
            unplaced = (extras[SEQUENCES] < 0) & (extras[WORDS] >= 0)
            extras[SEQUENCES][unplaced] = min(map(len, texts)) - 1
        yield Batch(feed, extras=extras)


def _values(encoding: Any, field: str) -> Sequence[Any]:
    if field == "positions":
        return range(len(encoding))
    return [-1 if value is None else value for value in getattr(encoding, field)]


@lru_cache(maxsize=2)
def _configured(settings: Tokenizing, fixed: int | None, pairs: bool, stamps: object) -> Any:
    """Loading a tokenizer takes far longer than a batch does. `stamps` tell when its files have changed."""
    return settings._loaded(fixed, pairs)


def _field(tensor: Tensor) -> str:
    """The part of an encoding that feeds this input. Empty if none does."""
    if (tensor.shape and len(tensor.shape) != 2) or "decoder" in tensor.name.lower():
        return ""
    return next((field for word, field in _FIELDS.items() if word in tensor.name.lower()), "")


def _files(home: Companions) -> tuple[Path, ...]:
    forms = ([home.file(name) for name in form] for form in _FORMS)
    return next((tuple(filter(None, form)) for form in forms if all(form)), ())


def _fetched(reference: str) -> str:
    return str(remote.localize(reference)) if remote.is_url(reference) else reference


def _load(first: Path, settings: dict[str, Any]) -> Any:
    import tokenizers

    if first.name == "vocab.txt":
        return tokenizers.BertWordPieceTokenizer(str(first), lowercase=settings.get("do_lower_case", True))
    if first.suffix == ".json" and first.name != "vocab.json":
        return tokenizers.Tokenizer.from_file(str(first))
    import transformers

    return transformers.AutoTokenizer.from_pretrained(first.parent).backend_tokenizer
