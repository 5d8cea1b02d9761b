"""What makes a model generative: the names of its cache, and how its tokens are chosen.

Such a model is one ordinary graph for every pass. With an empty cache, it reads a whole text in one call.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from optimizer.storage.records import Record
from optimizer.system.lazy import np
from optimizer.tensors.arrays import Feed
from optimizer.tensors.profiles import Profile
from optimizer.tensors.signature import Signature, Tensor

PAST, PRESENT = "past_key_values.", "present."
IDS, DECODER_IDS, MASK, POSITIONS, LOGITS = "input_ids", "decoder_input_ids", "attention_mask", "position_ids", "logits"
# What gates keep in place of the logits. Each next token's log-probability in the given text, or 1 where there is none.
LIKELIHOODS = "likelihoods"
# At each of those places, and then at each step of generating: the likeliest tokens, with their log-probabilities.
LIKELIEST, CHANCES = "likeliest", "chances"
# The new tokens, and -1 after the last.
GENERATED = "generated"
_CONTEXTS = ("max_target_positions", "max_position_embeddings", "n_positions")
_USUAL_CONTEXT = 512
# A profile that the recipe does not write reaches this far, or as far as the data does.
_USUAL_LENGTH, _TIMED_PROMPT = 1024, 64


class Generation(Record):
    # The tokens that end a text, and the one that pads it.
    stop: list[int]
    pad: int
    # The most tokens that the decoder can hold.
    context: int
    # With an encoder: the decoder's first token, and for each of the next few, those that it is chosen among.
    start: int | None = None
    forced: list[list[int]] = []
    # Tokens that are never chosen, and that are not chosen first.
    suppress: list[int] = []
    suppress_first: list[int] = []

    @property
    def tokens(self) -> str:
        """The input that takes the decoder's tokens."""
        return IDS if self.start is None else DECODER_IDS

    @classmethod
    def stated(cls, config: Mapping[str, Any], inputs: Signature) -> Generation:
        """From Transformers' `config.json` with its `generation_config.json` laid over it."""
        stop = np.ravel([] if config.get("eos_token_id") is None else config["eos_token_id"]).tolist()
        pad = config.get("pad_token_id")
        found = cls(
            stop=stop,
            pad=next(iter(stop), 0) if pad is None else pad,
            context=next((config[key] for key in _CONTEXTS if config.get(key)), _USUAL_CONTEXT),
            suppress=config.get("suppress_tokens") or [],
            suppress_first=config.get("begin_suppress_tokens") or [],
        )
        if any(tensor.name == DECODER_IDS for tensor in inputs):
            found.start, found.forced = config.get("decoder_start_token_id") or 0, _forced(config)
        return found


def _forced(config: Mapping[str, Any]) -> list[list[int]]:
    """A speech model first names the language that it hears, its task, and that it writes no timestamps."""
    languages, tasks = config.get("lang_to_id") or {}, config.get("task_to_id") or {}
    choices = [sorted(languages.values()), [tasks.get("transcribe")]] if config.get("is_multilingual") else []
    choices += [[config.get("no_timestamps_token_id")], [config.get("forced_bos_token_id")]]
    return [tokens for tokens in choices if tokens and None not in tokens]


def cache(inputs: Signature) -> list[Tensor]:
    """Each is `[batch, heads, past, head size]`."""
    return [tensor for tensor in inputs if tensor.name.startswith(PAST) and len(tensor.shape or ()) == 4]


def present(past: str) -> str:
    return PRESENT + past.removeprefix(PAST)


def prompt_inputs(inputs: Signature) -> list[Tensor]:
    """Those that a raw item has to fill."""
    own = {DECODER_IDS, *(tensor.name for tensor in cache(inputs))} if cache(inputs) else set()
    return [tensor for tensor in inputs if tensor.name not in own]


def completed(feed: Feed, inputs: Signature) -> Feed:
    """With what it lacks of the first call's inputs: an empty cache, positions, and a place for the decoder's start."""
    if not cache(inputs) or not feed:
        return feed
    size = len(next(iter(feed.values())))
    made = {t.name: np.zeros((size, int(t.shape[1]), 0, int(t.shape[3])), t.dtype) for t in cache(inputs) if t.shape}
    made[DECODER_IDS] = np.zeros((size, 1), np.int64)
    if IDS in feed:
        made[MASK] = feed.get(MASK, np.ones_like(feed[IDS]))
        made[POSITIONS] = np.maximum(made[MASK].cumsum(axis=1) - 1, 0)
    return {tensor.name: made[tensor.name] for tensor in inputs if tensor.name in made} | feed


def _span(least: list[int], usual: list[int], most: list[int]) -> dict[str, Any]:
    return {"min": least, "opt": usual, "max": most}


def profile(found: Profile, inputs: Signature, generation: Generation, batch: int | None) -> Profile:
    """`found` with all that generating adds. `batch` is the one to time, or None if the recipe wrote `found`."""
    first = next(iter(found.values()))
    low, usual, high = 1, batch or first["opt"][0], max(first["max"][0], batch or 1)
    own = found.get(IDS) if generation.start is None else None
    longest = min(generation.context, _USUAL_LENGTH)
    if own:
        longest = max(own["max"][1], longest) if batch else own["max"][1]
    prompt = min(own["opt"][1], _TIMED_PROMPT if batch else longest) if own else 1
    result = {
        name: _span([low, *s["min"][1:]], [usual, *s["opt"][1:]], [high, *s["max"][1:]]) for name, s in found.items()
    }
    if generation.start is not None and batch:
        for span in (result[name] for name in (IDS, MASK) if name in result):
            span["min"][1], span["max"][1] = 1, max(span["max"][1], longest)
    for tensor in inputs:
        if tensor in cache(inputs) and tensor.shape:
            heads, size = int(tensor.shape[1]), int(tensor.shape[3])
            result[tensor.name] = _span([low, heads, 0, size], [usual, heads, 0, size], [high, heads, longest, size])
        elif tensor.name in (generation.tokens, POSITIONS) or (tensor.name == MASK and own):
            most = 2 * longest if tensor.name == MASK else longest
            result[tensor.name] = _span([low, 1], [usual, prompt], [high, most])
        elif tensor.name not in result and tensor.shape:
            result[tensor.name] = _span(*([size, *map(int, tensor.shape[1:])] for size in (low, usual, high)))
    return result
