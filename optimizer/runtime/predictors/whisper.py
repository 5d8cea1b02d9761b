"""Transcribes with a model that writes its text, as Whisper does: its language, its timestamps, and its silences."""

import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from optimizer.runtime import Array, Feed, InputError, np
from optimizer.runtime.activations import log_softmax, softmax
from optimizer.runtime.generation import LOGITS, GenerationConfig, named_token
from optimizer.runtime.generation.decoder import Decoder
from optimizer.runtime.generation.sequences import Sequences
from optimizer.runtime.predictor import Call, explain_failure
from optimizer.runtime.predictors.speech import SpeechPredictor
from optimizer.runtime.predictors.text import TextPredictor
from optimizer.runtime.preprocess import Encoded
from optimizer.runtime.speech.joining import Segment, join_segments, text_of
from optimizer.runtime.speech.recordings import Recording
from optimizer.runtime.speech.windows import Window

_NO_SPEECH_TOKENS = ("<|nospeech|>", "<|nocaptions|>")
# Whisper's authors take a window for silence if it says so with this chance, and is this unsure of what it writes.
_NO_SPEECH, _UNSURE = 0.6, -1.0
# Of a sound whose loudness is steady, this chance is enough. Speech under a louder hum or hiss gets less.
_NO_SPEECH_IF_STEADY = 0.4
# From one timestamp to the next, and the least that is worth hearing again after a window's last whole segment.
_TICK, _LEAST_REST = 0.02, 0.3
# What lies outside every segment is heard again if it has so many seconds of sound. Less may be a timestamp's error.
_LEAST_SKIPPED = 1.5
_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")
# Its authors take a text that compresses by more than this for a loop. A window of so many seconds is kept whole.
_LOOPING, _LEAST_DIVIDED = 2.4, 5


class Heard(NamedTuple):
    # In seconds: where it starts in the recording, and how much of its start was heard before too.
    start: float
    shared: float
    segments: list[Segment]


def _loops(text: str) -> bool:
    return len(text.encode()) > _LOOPING * len(zlib.compress(text.encode()))


def _with_prompt(settings: GenerationConfig, language: str | None, task: str | None) -> GenerationConfig:
    """Return the settings with this language and task forced. A named language is transcribed, unless told."""
    languages, tasks = sorted(set(settings.languages.values())), set(settings.tasks.values())
    spoken = next((own for own in settings.forced if own[0] in languages), languages)
    spoken = spoken if language is None else [named_token("language", language, settings.languages)]
    asked = [own for own in settings.forced if own[0] in tasks]
    if task is not None or (not asked and tasks):
        asked = [[named_token("task", task or "transcribe", settings.tasks)]]
    return replace(settings, forced=[spoken, *asked, *settings.forced[-1:]])


def _add_prompt(decoder: Decoder, sequences: Sequences, owners: Array, sure: Array, spoken: dict[int, int]) -> None:
    """Add each window's forced tokens. The first is the language, which `spoken` keeps for the recording that owns it.

    A recording's first windows that are `sure` to hold speech decide it.
    """
    if not (forced := decoder.settings.forced):
        return
    chances = softmax(sequences.logits()[:, forced[0]])
    for owner in set(owners[sure].tolist()) - spoken.keys():
        spoken[owner] = int(chances[sure & (owners == owner)].sum(axis=0).argmax())
    chosen = [spoken.get(owner, own) for owner, own in zip(owners.tolist(), chances.argmax(axis=1), strict=True)]
    sequences.add(np.array(forced[0])[chosen])
    replace(decoder, settings=replace(decoder.settings, forced=forced[1:])).add_forced(sequences)


def _divide_at_gaps(window: Window, segments: list[Segment]) -> tuple[list[Heard], list[Window]]:
    """Return the runs of a window's segments, and the parts between and around them that may hold speech too."""
    runs, gaps, since = [Heard(window.start, window.shared, [])], [], 0.0
    for segment in (*segments, None) if segments else ():
        until = segment.start - window.start if segment else window.seconds
        # A part must be shorter than the whole, or it would be heard for ever.
        fits = _LEAST_SKIPPED <= until - since < window.seconds - _LEAST_REST
        if fits and window.sounding_seconds(since, until) >= _LEAST_SKIPPED:
            gaps.append(window.between(since, until))
            runs.append(Heard(window.start + until, 0, []))
        if segment:
            runs[-1].segments.append(segment)
            since = max(since, segment.end - window.start)
    return [run for run in runs if run.segments], gaps


@dataclass(frozen=True)
class WhisperPredictor(SpeechPredictor, TextPredictor):
    def with_options(self, *, language: str | None = None, task: str | None = None, **options: Any) -> Self:
        changed, settings = super().with_options(**options), self.generation
        assert settings is not None
        if changed.stops:
            raise InputError("`stop` is for a text that is continued, and not for a transcript. Remove it.")
        if changed._speech.timestamps and not settings.has_timestamps:
            raise InputError("the model writes no timestamps, or an earlier version built it. Remove `timestamps`.")
        if language is None and task is None:
            return changed
        return replace(changed, generation=_with_prompt(settings, language, task))

    def _transcriber(self, call: Call, *, timed: bool) -> Decoder:
        decoder = self.decoder(call)
        if not (timed and decoder.settings.has_timestamps):
            return decoder
        # The last forced token is the one that asks for none.
        return replace(
            decoder, settings=replace(decoder.settings, forced=decoder.settings.forced[:-1], timestamps=True)
        )

    def _no_speech(self, logits: Array) -> Array:
        """Return the chance that nobody speaks in each window, which the model gives before it writes anything."""
        token = next(filter(None, map(self._speech.token_named, _NO_SPEECH_TOKENS)), None)
        return np.exp(log_softmax(logits)[:, token]) if token else np.zeros(len(logits))

    def _is_unsure(self, decoder: Decoder, feed: Feed, prompt: list[int], tokens: list[int]) -> bool:
        ids = np.array([prompt + tokens])
        logits = decoder.forward(feed, ids[:, :-1], np.ones_like(ids[:, :-1]))[LOGITS][0, len(prompt) - 1 :]
        return bool(log_softmax(logits)[np.arange(len(tokens)), tokens].mean() < _UNSURE)

    def _write_batch(
        self, decoder: Decoder, batch: Sequence[Encoded], owners: Array, spoken: dict[int, int]
    ) -> list[list[int]]:
        """Return each window's tokens."""
        feed, windows, settings = self._batch(batch).feed, [each.value[0].window for each in batch], decoder.settings
        most, found = decoder.token_limit(1 + len(settings.forced), self.max_new_tokens), [list[int]() for _ in batch]
        with explain_failure(self.runner, feed):
            with decoder.start(feed, most) as sequences:
                chances, steady = self._no_speech(sequences.logits()), np.array([each.is_steady for each in windows])
                doubted, rows = chances > _NO_SPEECH, np.flatnonzero(~steady | (chances <= _NO_SPEECH_IF_STEADY))
                if not len(rows):
                    return found
                if len(rows) < len(batch):
                    sequences.keep(rows)
                _add_prompt(decoder, sequences, owners[rows], ~doubted[rows], spoken)
                prompts = sequences.ids.tolist()
                *_, texts = decoder.write(sequences, most)
            for row, prompt, tokens in zip(rows.tolist(), prompts, texts, strict=True):
                own = {name: array[row : row + 1] for name, array in feed.items()}
                found[row] = [] if doubted[row] and self._is_unsure(decoder, own, prompt, tokens) else tokens
        return found

    def _segments(self, window: Window, tokens: list[int], settings: GenerationConfig) -> tuple[list[Segment], float]:
        """Return a window's segments, and the time in it from which the model has left the rest unwritten, or 0."""
        tokens = [token for token in tokens if token not in settings.stop]
        zero = (settings.no_timestamps_token_id or 0) + 1 if settings.timestamps else np.inf
        spans, words, start = [], list[int](), 0.0
        for token in tokens:
            if token < zero:
                words.append(token)
                continue
            time = min((token - zero) * _TICK, window.seconds)
            spans += [(start, time, words)] if words else []
            words, start = [], time
        # One timestamp at the very end says that all was written. Two, or words after the last, say that more follows.
        left_off = spans and (words or min(tokens[-2:]) >= zero)
        rest = spans[-1][1] if left_off and _LEAST_REST <= spans[-1][1] < window.seconds - _LEAST_REST else 0
        spans += [(start, window.seconds, words)] if words and not rest else []
        timed = ((window.start + start, window.start + end, self._speech.text_of(own)) for start, end, own in spans)
        # One that samples may write a timestamp although none is asked for.
        return [Segment(window.onset(start, end), end, _TIMESTAMP.sub("", text)) for start, end, text in timed], rest

    def _hear(
        self, decoder: Decoder, batch: Sequence[Encoded], spoken: dict[int, int], *, whole: bool
    ) -> list[list[Segment]]:
        """Return each window's segments. Unless they are `whole` recordings, they are parts of one.

        What the model leaves out of a window is heard by itself, and a part that it loops on is heard in two.
        """
        heard: list[list[Heard]] = [[] for _ in batch]
        waiting, size = list(enumerate(batch)), decoder.most_texts(decoder.max_length + len(batch[0].value[0].real))
        while waiting := [(place, each) for place, each in waiting if not each.value[0].window.is_empty]:
            running, waiting = waiting[:size], waiting[size:]
            owners = np.array([place if whole else 0 for place, _ in running])
            texts = self._write_batch(decoder, [each for _, each in running], owners, spoken)
            for (place, each), tokens in zip(running, texts, strict=True):
                segments, rest = self._segments(window := each.value[0].window, tokens, decoder.settings)
                if not whole and window.seconds > _LEAST_DIVIDED and _loops(text_of(segments)):
                    again = window.divided()
                else:
                    runs, again = _divide_at_gaps(window.between(0, rest or window.seconds), segments)
                    heard[place] += runs
                    again += [window.between(rest, window.seconds)] if rest else []
                waiting += [(place, self._encode_window(part)) for part in again]
        return [list(join_segments(run[1:] for run in sorted(own))) for own in heard]

    def _hear_clips(self, clips: Sequence[Encoded], call: Call) -> list[Iterable[Segment]]:
        return list(self._hear(self._transcriber(call, timed=self._speech.timestamps), clips, {}, whole=True))

    def _hear_recording(self, recording: Recording, call: Call) -> Iterator[Segment]:
        def windows() -> Iterator[tuple[float, list[Segment]]]:
            # Timestamps say how far the model has got, and keep it from looping.
            decoder, spoken = self._transcriber(call, timed=True), dict[int, int]()
            for batch in self._batches(recording):
                heard = self._hear(decoder, batch, spoken, whole=False)
                yield from zip((each.value[0].window.shared for each in batch), heard, strict=True)

        return join_segments(windows())
