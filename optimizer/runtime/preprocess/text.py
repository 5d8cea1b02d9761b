"""From a text, or a pair of texts, to a model's input, through its tokenizer."""

import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property
from itertools import chain, groupby
from typing import Annotated, Any, Literal, Self

from optimizer.runtime import Array, InputError, Signature, Tensor, generation, np
from optimizer.runtime.files import has_surrogate
from optimizer.runtime.packages import require
from optimizer.runtime.preprocess import ITEMS, Batch, Encoded, Preprocessor, chat
from optimizer.runtime.preprocess.text_items import TRUNCATED, encoding_field, is_chat, texts_of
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
# A row's int32 values by field. Bytes take less of Python's time than arrays do, and that limits a GPU's job.
_Window = dict[str, bytes]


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
    chat_template: str | None = None
    """The Jinja template that makes a prompt of a list of messages. The default is the tokenizer's."""
    special_tokens: dict[str, str] = field(default_factory=dict)
    """The texts of `bos_token` and its like, for that template. The default is the tokenizer's."""

    def __post_init__(self) -> None:
        if self.stride is not None and self.prefix:
            raise ValueError("`prefix` would move the spans that `stride` is for. Remove one.")

    @cached_property
    def _tokenizers(self) -> dict[tuple[int | None, bool], Any]:
        """One for each way of cutting, since threads share them and none may be set up anew."""
        return {}

    def _unpadded(self, fixed: int | None = None, *, pairs: bool = False) -> Any:
        """Return a tokenizer that does not pad. `fixed` is the length that the model's input states, if it does."""
        key = fixed, pairs and self.stride is not None
        if key not in self._tokenizers:
            self._tokenizers[key] = self._configure(*key)
        return self._tokenizers[key]

    @cached_property
    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer` that cuts and pads by itself."""
        tokenizer = self._configure(None, False)
        if self.pad != "none":
            whole = tokenizer.truncation["max_length"] if self.pad == "max_length" else None
            tokenizer.enable_padding(pad_id=self._pad_token, length=whole, direction=self.pad_side)
        return tokenizer

    @cached_property
    def uncut(self) -> Self:
        """A copy that cuts no text."""
        return replace(self, max_length=2**31, pad="longest" if self.pad == "max_length" else self.pad)

    @cached_property
    def _prefixed(self) -> dict[str, Self]:
        return {self.prefix: self}

    def with_prefix(self, prefix: str) -> Self:
        """Return a copy with this prefix. It is kept, since its tokenizers take long to load."""
        return self._prefixed.setdefault(prefix, replace(self, prefix=prefix))

    def files_to_save(self) -> Mapping[str, bytes]:
        """Return its files, with the tokenizer set up to cut and pad, for other programs to use as it is."""
        return {**self.files, TOKENIZER: self.tokenizer.to_str().encode()}

    @cached_property
    def _config(self) -> dict[str, Any]:
        return dict(json.loads(self.files.get(TOKENIZER_CONFIG, "{}")))

    @cached_property
    def _pad_token(self) -> int:
        names = (self._config.get("pad_token"), "[PAD]", "<pad>")
        usual = (self._unpadded().token_to_id(str(name)) for name in names)
        return next((number for number in usual if number is not None), 0) if self.pad_id is None else self.pad_id

    def _configure(self, fixed: int | None, pairs: bool) -> Any:
        tokenizer = load_tokenizer(self.files)
        length = fixed or self.max_length or int(min(self._config.get("model_max_length") or LONGEST, LONGEST))
        if self.stride is None:
            tokenizer.enable_truncation(length, direction=self.cut_side)
        else:
            # What a window shares must leave it room for something new.
            strategy = "only_second" if pairs else "longest_first"
            tokenizer.enable_truncation(length, stride=min(self.stride, length // 3), strategy=strategy)
        tokenizer.no_padding()
        return tokenizer

    def _part_to_read(self, text: str, tokenizer: Any, length: int) -> str:
        """Return enough of a text that is cut to give the same tokens. Tokenising takes 60 bytes for a character."""
        size = min(_CHARACTERS_A_TOKEN * length, MAX_CHARACTERS) if self.stride is None else MAX_CHARACTERS
        while size < len(text):
            part = text[:size] if self.cut_side == "right" else text[-size:]
            # Twice the tokens that are kept leave those far from the cut.
            if self.stride is None and len(tokenizer.encode(part).overflowing) > 1:
                return part
            if size >= MAX_CHARACTERS:
                raise InputError(f"the text has {len(text):,} characters, and {size:,} are read at most. Split it.")
            size = min(4 * size, MAX_CHARACTERS)
        return text

    def read(self, items: Sequence[Any], inputs: Signature) -> list[Encoded]:
        """An item is a text, a pair or a chat. It becomes its texts, whether it was cut, and its windows."""
        found = []
        for chats, alike in groupby(items, is_chat):
            if chats:
                texts: list[tuple[str, ...]] = [
                    (chat.render(c, self.chat_template, self.special_tokens),) for c in alike
                ]
            else:
                texts = list(map(texts_of, alike))
                texts = [(self.prefix + first, *others) for first, *others in texts] if self.prefix else texts
            # A template writes the special tokens itself.
            found += self._tokenise(texts, inputs, add_special_tokens=not chats)
        return found

    def _tokenise(self, texts: list[tuple[str, ...]], inputs: Signature, *, add_special_tokens: bool) -> list[Encoded]:
        generates, inputs = bool(generation.cache_inputs(inputs)), generation.prompt_inputs(inputs)
        if odd := [tensor for tensor in inputs if not encoding_field(tensor)]:
            raise InputError(f"text gives token ids, a mask and token types, and not {odd[0]}. Use `npz` or `loader`.")
        fixed = _fixed_length(inputs)
        tokenizer = self._unpadded(fixed, pairs=all(len(item) == 2 for item in texts))
        length = tokenizer.truncation["max_length"]
        encode = tokenizer.encode_batch_fast if self.stride is None else tokenizer.encode_batch
        try:
            if max(map(len, chain(*texts)), default=0) > min(_CHARACTERS_A_TOKEN * length, MAX_CHARACTERS):
                texts = [tuple(self._part_to_read(text, tokenizer, length) for text in item) for item in texts]
            given = [item[0] if len(item) == 1 else item for item in texts]
            encodings = encode(given, add_special_tokens=add_special_tokens)
        except InputError:
            raise
        except Exception as error:
            if any(map(has_surrogate, chain(*texts))):
                raise InputError(
                    "the text is not valid Unicode: it holds a lone surrogate. Give it as UTF-8."
                ) from error
            raise InputError(f"the text cannot be tokenised ({error}). Shorten it, or raise `max_length`.") from error
        typed = self.token_types and "type_ids" in map(encoding_field, inputs)
        typed = typed and (self._types_a_lone_text or any(len(own) == 2 for own in texts))
        whole, found = length if fixed or self.pad == "max_length" else 0, []
        for own, first in zip(texts, encodings, strict=True):
            # A blank text may have no token.
            tokens = whole or len(first) or int(not generates)
            encoded = (first,) if self.stride is None else (first, *first.overflowing)
            windows = [self._pack(window, len(own), typed=typed) for window in encoded]
            value = (*own, "")[:2], generates and bool(first.overflowing), windows
            found.append(Encoded(value, tokens if self.pad == "none" else tokens > 0, tokens, len(windows)))
        return found

    @cached_property
    def _types_a_lone_text(self) -> bool:
        """Whether a text that is in no pair has any token type but 0, as XLNet's have."""
        tokenizer = self._unpadded()
        return any(tokenizer.encode(tokenizer.id_to_token(self._pad_token) or "").type_ids)

    def _pack(self, window: Any, texts: int, *, typed: bool) -> _Window:
        fields = {"ids": window.ids, "type_ids": window.type_ids if typed else ()}
        if self.stride is not None:
            fields[OFFSETS] = [place for span in window.offsets for place in span]
            fields[WORDS] = [-1 if word is None else word for word in window.word_ids]
            # Without a post-processor, a later window does not say which text its words are from.
            pairs = zip(window.sequence_ids, fields[WORDS], strict=True)
            fields[SEQUENCES] = [text if text is not None else texts - 1 if word >= 0 else -1 for text, word in pairs]
        return {name: struct.pack(f"{len(values)}i", *values) for name, values in fields.items()}

    @cached_property
    def _unknown_token(self) -> int:
        return int(json.loads(self.files[TOKENIZER])["model"]["unk_id"])

    @cached_property
    def _prefix_length(self) -> int:
        """How many tokens come before a text's own."""
        encoding = load_tokenizer(self.files).encode(self.prefix)
        return len(encoding) - sum(encoding.special_tokens_mask[-1:]) if self.prefix else 0

    def _input(self, tensor: Tensor, windows: Sequence[_Window], real: Array) -> Array:
        kind = encoding_field(tensor)
        if kind == "positions":
            return np.asarray(np.arange(real.shape[1]) - real.argmax(axis=1)[:, None]).clip(0)
        if kind == "attention_mask":
            pooled = real & (real.cumsum(axis=1) > self._prefix_length) if tensor.name == POOLING_MASK else real
            return pooled.astype(np.int64)
        if kind == "type_ids" and not any(window[kind] for window in windows):
            return np.zeros(real.shape, np.int64)
        if kind == "type_ids":
            filled = [{kind: window[kind] or bytes(len(window["ids"]))} for window in windows]
            return _padded(filled, kind, real, 0, np.int64)
        ids = _padded(windows, kind, real, self._pad_token, np.int64)
        return np.where(ids < self.known_tokens, ids, self._unknown_token) if self.known_tokens else ids

    def count_tokens(self, item: Encoded) -> int:
        return sum(len(window["ids"]) // 4 for window in item.value[-1])

    def collate(self, items: Sequence[Encoded], inputs: Signature, length: int = 0) -> Batch:
        texts, cut, windows = zip(*(item.value for item in items), strict=True)
        rows = [window for own in windows for window in own]
        real = (
            np.arange(max(length, *(item.tokens for item in items)))
            < np.array([len(row["ids"]) // 4 for row in rows])[:, None]
        )
        prompt = generation.prompt_inputs(inputs)
        if self.pad_side == "left" and (self.pad != "none" or _fixed_length(prompt)):
            real = real[:, ::-1]
        feed = {tensor.name: self._input(tensor, rows, real) for tensor in prompt}
        extras = {TEXTS: np.array(texts, object)}
        numbers = np.arange(len(items)).repeat([item.rows for item in items])
        if generation.cache_inputs(inputs):
            extras[TRUNCATED] = np.array(cut)[numbers]
        if self.stride is not None:
            extras[ITEMS] = numbers
            extras |= {
                name: _padded(rows, name, real, 0 if name == OFFSETS else -1, np.int32)
                for name in (OFFSETS, WORDS, SEQUENCES)
            }
        return Batch(feed, extras=extras)


def _fixed_length(inputs: Signature) -> int | None:
    return next((t.shape[1] for t in inputs if t.shape and isinstance(t.shape[1], int)), None)


def _padded(windows: Sequence[_Window], kind: str, real: Array, fill: int, dtype: Any) -> Array:
    """Return the windows' values of a field where `real` is true, and `fill` elsewhere."""
    values = np.frombuffer(b"".join([window[kind] for window in windows]), np.int32)
    values = values.reshape(-1, 2) if kind == OFFSETS else values
    padded = np.full((*real.shape, *values.shape[1:]), fill, dtype)
    padded[real] = values
    return padded


def load_tokenizer(files: Mapping[str, bytes]) -> Any:
    require(TextPreprocessor.packages, "text")
    import tokenizers

    return tokenizers.Tokenizer.from_buffer(files[TOKENIZER])
