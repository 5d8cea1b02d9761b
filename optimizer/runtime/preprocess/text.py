"""From a text, or a pair of texts, to a model's input, through its tokenizer."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Annotated, Any, Literal

from optimizer.runtime import Array, InputError, Signature, Tensor, generation, np
from optimizer.runtime.packages import require
from optimizer.runtime.preprocess import ITEMS, Batch, Preprocessor
from optimizer.runtime.settings import Count, Index, Range

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
# Where nothing states a limit.
LONGEST = 512
# The most characters of one text that are tokenised, and how many are tried first for each token that is kept.
MAX_CHARACTERS, _CHARACTERS_A_TOKEN = 1_000_000, 16
# An input that is 1 for the tokens to pool, which those of `prefix` are not.
POOLING_MASK = "pooling_mask"
# Among a batch's extras: each item's two texts, and for each token, its characters, its word and its text, or -1.
TEXTS, OFFSETS, WORDS, SEQUENCES = "texts", "offsets", "words", "sequences"
# For a model that generates: whether each text was cut to `max_length`.
TRUNCATED = "cut"
_FIELDS = {"mask": "attention_mask", "type": "type_ids", "segment": "type_ids", "position": "positions", "ids": "ids"}


class TextPreprocessor(Preprocessor):
    kind = "text"
    packages = ("tokenizers",)

    prefix: str = ""
    """Put before each text, or before the first of a pair. The default is the model's default prompt."""
    max_length: Annotated[int, Range(ge=2)] | None = None
    """Longer texts are cut to this many tokens. The default is the model's own limit, or 512 if it states none."""
    cut_side: Literal["right", "left"] = "right"
    """The end that a long text loses. The default is the tokenizer's."""
    pad: Literal["longest", "max_length", "none"] = "longest"
    """Pad each batch to its own longest text, or all to `max_length`. With `none`, texts of different lengths share no
    batch, which is the default where padding changes a result. A fixed input's own length overrides all three."""
    pad_side: Literal["right", "left"] = "right"
    """The end that is padded. The default is the tokenizer's."""
    pad_id: Index | None = None
    """The token to pad with. The default is the `pad_token_id` of the model's config, or else the tokenizer's."""
    token_types: bool = True
    """Whether an input of token types tells a pair's texts apart, or gets zeros. The default is the tokenizer's."""
    known_tokens: Count | None = None
    """A token numbered this or higher is not in the model's vocabulary, and becomes the unknown token."""
    stride: Index | None = None
    """Read a long text, or the second of a pair, in windows that share so many tokens, and do not cut it. The tasks
    that find spans do so by default."""

    def __post_init__(self) -> None:
        if self.stride is not None and self.prefix:
            raise ValueError("`prefix` would move the spans that `stride` is for. Remove one.")

    @cached_property
    def _tokenizers(self) -> dict[tuple[int | None, bool], Any]:
        """One for each way of cutting and padding, since threads share them and none may be set up anew."""
        return {}

    def tokenizer(self, fixed: int | None = None, *, pairs: bool = False) -> Any:
        """Return a `tokenizers.Tokenizer`. `fixed` is the length that the model's input states, if it does."""
        key = fixed, pairs and self.stride is not None
        if key not in self._tokenizers:
            self._tokenizers[key] = self._configure(*key)
        return self._tokenizers[key]

    def files_to_save(self) -> Mapping[str, bytes]:
        """Return its files, with the tokenizer set up to cut and pad, for other programs to use as it is."""
        return {**self.files, TOKENIZER: self.tokenizer().to_str().encode()}

    def _configure(self, fixed: int | None, pairs: bool) -> Any:
        tokenizer, settings = load_tokenizer(self.files), json.loads(self.files.get(TOKENIZER_CONFIG, "{}"))
        length = fixed or self.max_length or int(min(settings.get("model_max_length") or LONGEST, LONGEST))
        padding = (tokenizer.token_to_id(str(token)) for token in (settings.get("pad_token"), "[PAD]", "<pad>"))
        if self.stride is None:
            tokenizer.enable_truncation(length, direction=self.cut_side)
        else:
            # What a window shares must leave it room for something new.
            strategy = "only_second" if pairs else "longest_first"
            tokenizer.enable_truncation(length, stride=min(self.stride, length // 3), strategy=strategy)
        pad_id = next((number for number in (self.pad_id, *padding) if number is not None), 0)
        whole = length if fixed or self.pad == "max_length" else None
        tokenizer.no_padding()
        if whole or self.pad != "none":
            tokenizer.enable_padding(pad_id=pad_id, length=whole, direction=self.pad_side)
        return tokenizer

    def _part_to_read(self, text: str, tokenizer: Any) -> str:
        """Return enough of a text that is cut to give the same tokens. Tokenising takes 60 bytes for a character."""
        size = _CHARACTERS_A_TOKEN * tokenizer.truncation["max_length"] if self.stride is None else MAX_CHARACTERS
        while size < len(text):
            part = text[:size] if self.cut_side == "right" else text[-size:]
            # Twice the tokens that are kept leave those far from the cut.
            if self.stride is None and len(tokenizer.encode(part).overflowing) > 1:
                return part
            if size >= MAX_CHARACTERS:
                raise InputError(f"the text has {len(text):,} characters, and {size:,} are read at most. Split it.")
            size = min(4 * size, MAX_CHARACTERS)
        return text

    def prepare(self, items: Sequence[Any], inputs: Signature) -> Iterator[Batch]:
        """Yield one batch, unless `pad` is `none`. An item is a text or a pair of texts."""
        generates, inputs = bool(generation.cache_inputs(inputs)), generation.prompt_inputs(inputs)
        if odd := [tensor for tensor in inputs if not encoding_field(tensor)]:
            raise InputError(f"text gives token ids, a mask and token types, and not {odd[0]}. Use `npz` or `loader`.")
        texts = [(self.prefix + first, *others) for first, *others in map(texts_of, items)]
        fixed = next((t.shape[1] for t in inputs if t.shape and isinstance(t.shape[1], int)), None)
        tokenizer = self.tokenizer(fixed, pairs=all(len(item) == 2 for item in texts))
        try:
            texts = [tuple(self._part_to_read(text, tokenizer) for text in item) for item in texts]
            encodings = tokenizer.encode_batch([item[0] if len(item) == 1 else item for item in texts])
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"the text cannot be tokenised ({error}). Shorten it, or raise `max_length`.") from error
        for _, group in groupby(zip(texts, encodings, strict=True), key=lambda each: len(each[1])):
            own, encoded = zip(*group, strict=True)
            yield self._make_batch(own, encoded, inputs, generates=generates)

    @cached_property
    def _unknown_token(self) -> int:
        return int(json.loads(self.files[TOKENIZER])["model"]["unk_id"])

    @cached_property
    def _prefix_length(self) -> int:
        """How many tokens come before a text's own."""
        encoding = load_tokenizer(self.files).encode(self.prefix)
        return len(encoding) - sum(encoding.special_tokens_mask[-1:]) if self.prefix else 0

    def _input(self, tensor: Tensor, encodings: Sequence[Any]) -> Array:
        field = encoding_field(tensor)
        values = np.array([getattr(encoding, field.replace("positions", "attention_mask")) for encoding in encodings])
        if field == "positions":
            return np.asarray(np.arange(values.shape[1]) - values.argmax(axis=1)[:, None]).clip(0)
        if field == "ids" and self.known_tokens:
            return np.where(values < self.known_tokens, values, self._unknown_token)
        if tensor.name == POOLING_MASK:
            return np.where(values.cumsum(axis=1) > self._prefix_length, values, 0)
        return 0 * values if field == "type_ids" and not self.token_types else values

    def _make_batch(
        self, texts: Sequence[tuple[str, ...]], encodings: Sequence[Any], inputs: Signature, *, generates: bool
    ) -> Batch:
        windows = ([first] if self.stride is None else [first, *first.overflowing] for first in encodings)
        rows = [(number, window) for number, own in enumerate(windows) for window in own]
        # A text's last window is shorter than its others, and has to share their batch. A blank text may have no token.
        for _, window in rows:
            window.pad(max(len(encodings[0]), not generates), pad_id=self.pad_id or 0)
        feed = {tensor.name: self._input(tensor, [window for _, window in rows]) for tensor in inputs}
        extras = {TEXTS: np.array([(*item, "")[:2] for item in texts])}
        if generates:
            extras[TRUNCATED] = np.array([bool(window.overflowing) for _, window in rows])
        if self.stride is not None:
            extras[ITEMS] = np.array([number for number, _ in rows])
            for name, field in ((OFFSETS, "offsets"), (WORDS, "word_ids"), (SEQUENCES, "sequence_ids")):
                extras[name] = np.array([_values(window, field) for _, window in rows], np.int32)
            # Without a post-processor, a later window does not say which text its words are from.
            unplaced = (extras[SEQUENCES] < 0) & (extras[WORDS] >= 0)
            extras[SEQUENCES][unplaced] = min(map(len, texts)) - 1
        return Batch(feed, extras=extras)


def texts_of(item: Any) -> tuple[str, ...]:
    """Return an item's one text or two."""
    texts = (item,) if isinstance(item, str) else tuple(item) if isinstance(item, list | tuple | np.ndarray) else ()
    if len(texts) not in (1, 2) or not all(isinstance(text, str) for text in texts):
        raise InputError(f"an item must be a text, or a pair of texts, and this is a {type(item).__name__}.")
    return texts


def _values(encoding: Any, field: str) -> Sequence[Any]:
    return [-1 if value is None else value for value in getattr(encoding, field)]


def encoding_field(tensor: Tensor) -> str:
    """Return the attribute of an `Encoding` that feeds this input, or an empty text if none does."""
    if (tensor.shape and len(tensor.shape) != 2) or "decoder" in tensor.name.lower():
        return ""
    return next((field for word, field in _FIELDS.items() if word in tensor.name.lower()), "")


def load_tokenizer(files: Mapping[str, bytes]) -> Any:
    require(TextPreprocessor.packages, "text")
    import tokenizers

    return tokenizers.Tokenizer.from_buffer(files[TOKENIZER])
