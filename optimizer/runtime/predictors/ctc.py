"""Transcribes with a CTC model, which gives a class for each frame."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from optimizer.runtime import np
from optimizer.runtime.predictor import Call
from optimizer.runtime.predictors.speech import SpeechPredictor
from optimizer.runtime.preprocess import Encoded
from optimizer.runtime.speech.joining import Frames, Segment, text_of
from optimizer.runtime.speech.recordings import Recording

# A segment ends at a pause of so many seconds, or before the word that would make it longer than so many.
_PAUSE, _LONGEST = 0.5, 7
# Such a model's first layers take about 200 MB for a window.
_MOST_WINDOWS = 4


def _phrases(words: Iterable[Segment]) -> Iterator[Segment]:
    phrase: list[Segment] = []
    for word in words:
        if phrase and (word.start - phrase[-1].end >= _PAUSE or word.end - phrase[0].start > _LONGEST):
            yield Segment(phrase[0].start, phrase[-1].end, text_of(phrase))
            phrase = []
        phrase.append(word)
    if phrase:
        yield Segment(phrase[0].start, phrase[-1].end, text_of(phrase))


@dataclass(frozen=True)
class CtcPredictor(SpeechPredictor):
    @property
    def _windows_at_once(self) -> int:
        return min(self.largest_batch, _MOST_WINDOWS)

    def _frames(self, windows: Sequence[Encoded], call: Call) -> Iterator[Frames]:
        scores = self._outputs(self._batch(windows).feed, call)[self._speech.output or ""]
        for ((_, real, window),), own in zip((each.value for each in windows), scores, strict=True):
            # Normalising would make a sound of silence.
            classes = np.full(len(own), self._speech.blank) if window.is_empty else own.argmax(axis=1)
            yield Frames(window.start, window.seconds / real.mean(), classes)

    def _hear_clips(self, clips: Sequence[Encoded], call: Call) -> list[Iterable[Segment]]:
        return [_phrases(self._speech.words([frames])) for frames in self._frames(clips, call)]

    def _hear_recording(self, recording: Recording, call: Call) -> Iterator[Segment]:
        return _phrases(self._speech.words(f for batch in self._batches(recording) for f in self._frames(batch, call)))
