"""What a model's generation settings do to the scores of the next token, in the order that Transformers applies."""

from collections.abc import Sequence

from optimizer.runtime import Array, np
from optimizer.runtime.generation import GenerationConfig


def _barred(settings: GenerationConfig, text: list[int], new: int) -> list[int]:
    """Return the tokens that would repeat an n-gram, finish a bad word, or end the text too soon."""
    tokens = []
    if size := settings.no_repeat_ngram_size:
        tail = text[len(text) - size + 1 :]
        tokens += [text[at + size - 1] for at in range(len(text) - size + 1) if text[at : at + size - 1] == tail]
    for *before, last in settings.bad_words_ids:
        if text[len(text) - len(before) :] == before and (before or last not in settings.stop):
            tokens.append(last)
    too_short = len(text) < settings.min_length if settings.min_new_tokens is None else new < settings.min_new_tokens
    return tokens + settings.stop if too_short else tokens


def _pair_timestamps(settings: GenerationConfig, scores: Array, written: list[int]) -> None:
    """Make Whisper open and close each segment with a timestamp, and never go back in time. In place."""
    assert settings.no_timestamps_token_id is not None
    zero = settings.no_timestamps_token_id + 1
    scores[zero - 1] = -np.inf
    stamps = [token for token in written if token >= zero]
    after_stamp = bool(written) and written[-1] >= zero
    closes = after_stamp and len(written) > 1 and written[-2] < zero
    if closes:
        scores[: min(settings.stop)] = -np.inf
    elif after_stamp:
        scores[zero:] = -np.inf
    if stamps:
        scores[zero : stamps[-1] + (not closes)] = -np.inf
    if not written:
        scores[:zero] = -np.inf
        if settings.max_initial_timestamp_index is not None:
            scores[zero + settings.max_initial_timestamp_index + 1 :] = -np.inf
    if np.logaddexp.reduce(scores[zero:]) > scores[:zero].max():
        scores[:zero] = -np.inf


def has_rules(settings: GenerationConfig) -> bool:
    """Whether `apply_rules` can change a score."""
    barring = (settings.no_repeat_ngram_size, settings.bad_words_ids, settings.suppress, settings.suppress_first)
    lengths = (settings.min_length > 1, settings.min_new_tokens)
    forcing = (settings.forced_bos_token_id is not None, settings.forced_eos_token_id, settings.timestamps)
    return any((settings.repetition_penalty != 1, *barring, *lengths, *forcing))


def apply_rules(settings: GenerationConfig, scores: Array, text: list[int], new: int, most: int | None) -> Array:
    """Return new scores for the token after `text`. The last `new` of that were generated, of at most `most`."""
    scores = scores.astype(np.float32)
    if (penalty := settings.repetition_penalty) != 1:
        scores[text] = np.where(scores[text] < 0, scores[text] * penalty, scores[text] / penalty)
    scores[_barred(settings, text, new)] = -np.inf
    opening = settings.forced_bos_token_id
    forced: Sequence[int] = [opening] if opening is not None and len(text) == 1 else ()
    if forced := (new + 1 == most and settings.forced_eos_token_id) or forced:
        scores[:] = -np.inf
        scores[forced] = 0
    first = int(opening is not None and len(text) - new == 1)
    scores[settings.suppress + (settings.suppress_first if new == first else [])] = -np.inf
    if settings.timestamps:
        _pair_timestamps(settings, scores, text[len(text) - new :])
    return scores
