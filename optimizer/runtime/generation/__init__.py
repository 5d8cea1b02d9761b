"""What makes a model generative: the names of its cache, and how its tokens are chosen.

Such a model is one ordinary graph for every pass. With an empty cache, it reads a whole text in one call.
"""

from collections.abc import Mapping
from dataclasses import field
from typing import Any, Literal

from optimizer.runtime import Feed, InputError, Signature, Tensor, np, suggest
from optimizer.runtime.settings import NOT_A_SETTING, Settings

PAST, PRESENT = "past_key_values.", "present."
IDS, DECODER_IDS, MASK, POSITIONS, LOGITS = "input_ids", "decoder_input_ids", "attention_mask", "position_ids", "logits"
# A decoder after an encoder takes this once its attention is fused, since its cache may then be longer than its text.
DECODER_MASK = "decoder_attention_mask"
# An optional input: the first position to compute logits for. It is 0 unless it is given, and -1 is the last.
LOGITS_START = "logits_start"
# What gates keep in place of the logits. Each next token's log-probability in the given text, or 1 where there is none.
TOKEN_LOGPROBS = "likelihoods"
# At each of those places, and then at each step of generating: the likeliest tokens, with their log-probabilities.
TOP_TOKENS, TOP_LOGPROBS = "likeliest", "chances"
# The new tokens, and -1 after the last.
GENERATED = "generated"


class GenerationConfig(Settings):
    # The tokens that end a text, and the one that pads it.
    stop: list[int]
    pad: int
    # The most tokens that the decoder can hold.
    context: int
    # With an encoder: the decoder's first token, and for each of the next few, those that it is chosen among.
    start: int | None = None
    forced: list[list[int]] = field(default_factory=list)
    # Tokens that are never chosen, and that are not chosen first.
    suppress: list[int] = field(default_factory=list)
    suppress_first: list[int] = field(default_factory=list)
    # How many tokens a decoder alone writes, where the model states no length.
    usual_new_tokens: int | None = None
    # The rest have the names and meanings of Transformers' own. A length counts the prompt.
    max_length: int | None = None
    max_new_tokens: int | None = None
    min_length: int = 0
    min_new_tokens: int | None = None
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    bad_words_ids: list[list[int]] = field(default_factory=list)
    forced_bos_token_id: int | None = None
    forced_eos_token_id: list[int] = field(default_factory=list)
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalize_logits: bool = False
    # For a call that samples, unless it gives its own.
    top_k: int | None = None
    top_p: float | None = None
    # Whisper's tokens: those that `forced` may start with, by name, and the one that all timestamps come after.
    languages: dict[str, int] = field(default_factory=dict)
    tasks: dict[str, int] = field(default_factory=dict)
    no_timestamps_token_id: int | None = None
    max_initial_timestamp_index: int | None = None
    # Whether timestamps are written. Only a call sets this.
    timestamps: bool = field(default=False, metadata=NOT_A_SETTING)

    @property
    def tokens(self) -> str:
        """The input that takes the decoder's tokens."""
        return IDS if self.start is None else DECODER_IDS

    @property
    def has_timestamps(self) -> bool:
        return self.no_timestamps_token_id is not None

    @property
    def mask(self) -> str:
        """The input that says which of the decoder's tokens, cached and new, are not padding."""
        return MASK if self.start is None else DECODER_MASK


def named_token(setting: str, name: Any, tokens: Mapping[str, int]) -> int:
    """Return the token of Whisper's `language` or `task`."""
    if not tokens:
        raise InputError(f"the model has no choice of `{setting}`, or an earlier version built it. Remove `{setting}`.")
    if (token := tokens.get(str(name).lower().strip("<|>"))) is None:
        raise InputError(f"the model has no `{setting}` `{name}`. {suggest(str(name).partition('-')[0], tokens)}")
    return token


def cache_inputs(inputs: Signature) -> list[Tensor]:
    """Return the inputs of the KV cache, each `[batch, heads, past, head size]`."""
    return [tensor for tensor in inputs if tensor.name.startswith(PAST) and len(tensor.shape or ()) == 4]


def vocabulary_size(outputs: Signature) -> int:
    return next(int(tensor.shape[-1]) for tensor in outputs if tensor.name == LOGITS and tensor.shape)


def present(past: str) -> str:
    """Return the name of the output that feeds this cache input in the next call."""
    return PRESENT + past.removeprefix(PAST)


def prompt_inputs(inputs: Signature) -> list[Tensor]:
    """Return the inputs that a raw item has to fill."""
    own = {DECODER_IDS, *(tensor.name for tensor in cache_inputs(inputs))} if cache_inputs(inputs) else set()
    return [tensor for tensor in inputs if tensor.name not in own]


def with_decoder_mask(feed: Feed) -> Feed:
    """Return the inputs of one call after an encoder, with the mask that its decoder may take."""
    size, new = feed[DECODER_IDS].shape
    past = next(array.shape[2] for name, array in feed.items() if name.startswith(PAST))
    return feed | {DECODER_MASK: np.ones((size, past + new), np.int64)}


def with_empty_cache(feed: Feed, inputs: Signature) -> Feed:
    """Return `feed` with what it lacks for a first call: an empty cache, positions and the decoder's start."""
    if not cache_inputs(inputs) or not feed:
        return feed
    size = len(next(iter(feed.values())))
    cache = [(t, t.shape) for t in cache_inputs(inputs) if t.shape]
    made = {t.name: np.zeros((size, int(shape[1]), 0, int(shape[3])), t.dtype) for t, shape in cache}
    made[DECODER_IDS] = np.zeros((size, 1), np.int64)
    if IDS in feed:
        made[MASK] = feed.get(MASK, np.ones_like(feed[IDS]))
        made[POSITIONS] = np.maximum(made[MASK].cumsum(axis=1) - 1, 0)
    return {tensor.name: made[tensor.name] for tensor in inputs if tensor.name in made} | feed
