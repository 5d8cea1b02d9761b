"""The job of a model that transcribes. Short clips share batches, and a long recording's windows do."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any, Self, cast

from optimizer.runtime import InputError
from optimizer.runtime.batcher import read_ahead
from optimizer.runtime.grouping import Group
from optimizer.runtime.items import Item
from optimizer.runtime.predictor import Call, Predictor
from optimizer.runtime.preprocess import Batch, Encoded, conform
from optimizer.runtime.preprocess.audio import AudioPreprocessor, audio_input
from optimizer.runtime.speech.joining import Segment, text_of
from optimizer.runtime.speech.recordings import Recording
from optimizer.runtime.speech.windows import Window
from optimizer.runtime.tasks.speech_recognition import SpeechRecognition


@dataclass(frozen=True)
class SpeechPredictor(Predictor):
    """Its subclasses say how windows are heard."""

    @property
    def _speech(self) -> SpeechRecognition:
        return cast("SpeechRecognition", self.processor.task)

    @property
    def _audio(self) -> AudioPreprocessor:
        return cast("AudioPreprocessor", self.processor.preprocessor)

    def with_options(self, *, timestamps: bool | None = None, **options: Any) -> Self:
        changed = super().with_options(**options)
        if timestamps is None:
            return changed
        if not isinstance(timestamps, bool):
            raise InputError(f"`timestamps` is {timestamps!r}. Give True or False, for the times of segments.")
        return replace(changed, processor=replace(self.processor, task=replace(self._speech, timestamps=timestamps)))

    @cached_property
    def _lengths(self) -> tuple[int, int]:
        """The fewest and the most samples of a window, which the engine's profiles may narrow."""
        tensor, usual = audio_input(self._inputs), self._audio.window_length(self._inputs)
        spans = [profile[tensor.name] for profile in self.profiles if tensor and tensor.name in profile]
        if not (tensor and tensor.shape and spans) or isinstance(tensor.shape[-1], int):
            return 0, usual
        each = self._audio.hop if len(tensor.shape) == 3 and tensor.shape[1] != 1 else 1
        return min(s["min"][-1] for s in spans) * each, min(max(s["max"][-1] for s in spans) * each, usual)

    def _encode_window(self, window: Window) -> Encoded:
        return self._audio.encode(window, self._inputs, self._lengths[0])

    def _encode_one(self, value: Any) -> Encoded:
        """A long recording stays unread until its turn comes."""
        if self.choose_preprocessor(opened := self._open(value)) is not self._audio or not self._audio.split:
            return super()._encode([value])[0]
        try:
            recording, length = Recording(opened, self._audio.sampling_rate), self._lengths[1]
        except (TypeError, ValueError) as error:
            raise InputError(f"this release takes audio, and cannot use this ({error}).") from error
        if self._audio.is_long(recording, length):
            return Encoded(recording, object())
        return self._encode_window(next(self._audio.cut(recording, self._inputs, length)))

    def _encode(self, values: Sequence[Any]) -> list[Encoded]:
        return list(map(self._encode_one, values))

    def _batch(self, windows: Sequence[Encoded]) -> Batch:
        return conform(self._audio.collate(windows, self._inputs), self._inputs)

    def _batches(self, recording: Recording) -> Iterator[list[Encoded]]:
        """Yield a recording's windows in batches. A thread prepares the next while one runs."""
        windows = self._audio.cut(recording, self._inputs, self._lengths[1])
        parts = iter(lambda: list(islice(windows, self._windows_at_once)), [])
        return read_ahead(lambda part: list(map(self._encode_window, part)), parts, 1)

    def pieces(self, item: Encoded) -> Iterable[Encoded]:
        return chain.from_iterable(self._batches(item.value)) if isinstance(item.value, Recording) else [item]

    @property
    def _windows_at_once(self) -> int:
        return self.largest_batch

    def _hear_clips(self, clips: Sequence[Encoded], call: Call) -> list[Iterable[Segment]]:
        """Return the segments of each of these whole recordings."""
        raise NotImplementedError

    def _hear_recording(self, recording: Recording, call: Call) -> Iterator[Segment]:
        raise NotImplementedError

    def _format(self, heard: Iterable[Segment]) -> Any:
        segments = list(heard)
        text = self._speech.tidy(text_of(segments)).strip()
        if not self._speech.timestamps:
            return text
        found, since = [], 0.0
        for start, end, words in (segment for segment in segments if segment.text.strip()):
            start, since = max(start, since), max(end, start, since)
            found.append({"start": round(start, 2), "end": round(since, 2), "text": self._speech.tidy(words).strip()})
        return {"text": text, "segments": found}

    def _results(self, group: Group, items: Mapping[int, Encoded], call: Call) -> list[Any]:
        own = [items[place] for place in group.places]
        if isinstance(own[0].value, Recording):
            return [self._format(self._hear_recording(own[0].value, call))]
        if isinstance(own[0].value, list):
            return list(map(self._format, self._hear_clips(own, call)))
        if self._speech.timestamps:
            raise InputError("`timestamps` needs a recording, and this is a model's input already.")
        return super()._results(group, items, call)

    def stream(self, item: Item) -> Generator[str, None, None]:
        """Yield the transcript a segment at a time."""
        try:
            value, call = (encoded := self._encode_one(item.value)).value, Call(self.runner)
            if isinstance(value, dict):
                raise InputError("`stream` needs a recording, and this is a model's input already.")
            if isinstance(value, Recording):
                heard: Iterable[Segment] = self._hear_recording(value, call)
            else:
                heard = self._hear_clips([encoded], call)[0]
            for number, text in enumerate(segment.text for segment in heard if segment.text.strip()):
                yield self._speech.tidy(text) if number else self._speech.tidy(text).lstrip()
        except InputError as error:
            raise item.blamed(error) from error
