"""From a text, or a pair of texts, to a model's input, through its tokenizer."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from optimizer.data.preparation import Batch, Preparation
from optimizer.frameworks.companions import Companions
from optimizer.options import AnyCase, Paths
from optimizer.storage import remote
from optimizer.system import tools
from optimizer.system.lazy import np
from optimizer.tensors.signature import Signature, Tensor

# Each tokenizer is one of these sets of files. The first needs no more than the `tokenizers` package.
_FORMS = (("tokenizer.json",), ("vocab.txt",), ("vocab.json", "merges.txt"), ("spiece.model",))
_SETTINGS = "tokenizer_config.json"
_LONGEST = 512
_FIELDS = {"mask": "attention_mask", "type": "type_ids", "segment": "type_ids", "position": "positions", "ids": "ids"}


class Tokenizing(Preparation):
    kind: ClassVar[str] = "text"

    tokenizer: str | None = None
    """`hf://org/name`, a folder or a `tokenizer.json`. The default is the model's own."""
    max_length: int | None = Field(None, ge=2)
    """Longer texts are cut to this many tokens. The default is the tokenizer's limit, up to 512."""
    pad: Annotated[Literal["longest", "max_length"], AnyCase] = "longest"
    """Pad each batch to its own longest text, or all to `max_length`. A fixed input's own length overrides both."""
    vocabulary: Paths = ()
    """The tokenizer's files, which `tokenizer` fills in."""

    @property
    def packages(self) -> tuple[str, ...]:
        return ("tokenizers",)

    @classmethod
    def for_model(cls, model: Companions, inputs: Signature) -> Self | None:
        tokens = all(_field(tensor) for tensor in inputs) and tools.version("tokenizers")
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
        self._tokenizer(None).save(str(folder / "tokenizer.json"), pretty=False)
        if settings := next((path for path in self.vocabulary if path.name == _SETTINGS), None):
            shutil.copyfile(settings, folder / _SETTINGS)
        return self.model_dump(mode="json", exclude={"tokenizer", "vocabulary"})

    @classmethod
    def restored(cls, settings: Mapping[str, Any], folder: Path) -> Self:
        files = (folder / "tokenizer.json", *filter(Path.exists, [folder / _SETTINGS]))
        return super().restored(settings, folder).model_copy(update={"vocabulary": files})

    def _tokenizer(self, fixed: int | None) -> Any:
        return _configured(self, fixed)

    def _loaded(self, fixed: int | None) -> Any:
        tools.require(self.packages, "text data")
        first = self.vocabulary[0]
        try:
            settings: Any = next((json.loads(p.read_bytes()) for p in self.vocabulary if p.name == _SETTINGS), {})
            tokenizer = _load(first, settings)
        except Exception as error:
            raise self.error(f"the tokenizer in {first.parent} does not load: {error}") from error
        length = fixed or self.max_length or int(min(settings.get("model_max_length") or _LONGEST, _LONGEST))
        padding = (tokenizer.token_to_id(str(token)) for token in (settings.get("pad_token"), "[PAD]", "<pad>"))
        tokenizer.enable_truncation(length)
        tokenizer.enable_padding(
            pad_id=next((number for number in padding if number is not None), 0),
            length=length if fixed or self.pad == "max_length" else None,
        )
        return tokenizer

    def prepare(self, items: Sequence[Any], inputs: Signature) -> Iterator[Batch]:
        """Each item is a text or a pair of texts."""
        if odd := [tensor for tensor in inputs if not _field(tensor)]:
            raise self.error(f"text gives token ids, a mask and token types, and not {odd[0]}. Use `npz` or `loader`.")
        tokenizer = self._tokenizer(next((t.shape[1] for t in inputs if t.shape and isinstance(t.shape[1], int)), None))
        encodings = tokenizer.encode_batch([item if isinstance(item, str) else tuple(item) for item in items])
        fields = {tensor.name: _field(tensor) for tensor in inputs}
        yield Batch(
            {
                name: np.array([range(len(e)) if field == "positions" else getattr(e, field) for e in encodings])
                for name, field in fields.items()
            }
        )


@lru_cache(maxsize=2)
def _configured(settings: Tokenizing, fixed: int | None) -> Any:
    """Loading a tokenizer takes far longer than a batch does."""
    return settings._loaded(fixed)


def _field(tensor: Tensor) -> str:
    """The part of an encoding that feeds this input. Empty if none does."""
    if tensor.shape and len(tensor.shape) != 2:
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
