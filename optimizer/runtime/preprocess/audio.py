"""From a recording to a model's input: its windows, normalised, padded, and perhaps as a spectrogram."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from optimizer.runtime import Array, InputError, Signature, Tensor, generation, np
from optimizer.runtime.preprocess import ITEMS, Batch, Encoded, Preprocessor
from optimizer.runtime.settings import Count
from optimizer.runtime.speech import recordings
from optimizer.runtime.speech.recordings import Recording
from optimizer.runtime.speech.windows import Window, cut_at_pauses, cut_evenly

# For a model that takes any length: the longest clip that is read at once, and the length of a window.
MAX_SECONDS, WINDOW_SECONDS = 600, 30
# The gates run all of a recording's windows at once, so a data set's may fill a fixed input only so many times.
_MOST_WINDOWS = 8
# A clip may be so much longer than an input, and loses that.
_SLACK = 0.05
# Among a batch's extras: each window's start and length, and how much it shares with the one before, in seconds.
SPANS = "spans"


class Clip(NamedTuple):
    """A window as the input takes it, and which of its samples are not padding."""

    values: Array
    real: Array
    window: Window


def audio_input(inputs: Signature) -> Tensor | None:
    """Return the one input that takes sound. None if there are others, but for a mask."""
    found = [tensor for tensor in generation.prompt_inputs(inputs) if "mask" not in tensor.name]
    return found[0] if len(found) == 1 and found[0].dtype.startswith("float") else None


class AudioPreprocessor(Preprocessor):
    kind = "audio"
    packages = recordings.PACKAGES

    sampling_rate: Count = 16000
    """The rate that the model takes. Files are resampled to it, and their channels averaged."""
    normalize: bool = False
    """Give each clip a mean of 0 and a variance of 1."""
    window: Count = 400
    """For a model that takes `[batch, bins, frames]` of log-mel features, as Whisper does: samples in a frame."""
    hop: Count = 160
    """For such a model: samples from one frame to the next."""
    split: bool = False
    """Hear a long recording in windows, and do not refuse it. Speech recognition does so by default."""

    def _tensor(self, inputs: Signature) -> Tensor:
        if (tensor := audio_input(inputs)) is None:
            listed = ", ".join(map(str, inputs))
            raise InputError(f"audio feeds one float input, and the model has {listed}. Use `npz` or `loader`.")
        return tensor

    def _form(self, inputs: Signature) -> tuple[int | None, int | None]:
        """Return the input's mel bins, if it takes those, and its samples, if their number is fixed."""
        shape = self._tensor(inputs).shape or ("?", "?")
        bins = shape[1] if len(shape) == 3 and isinstance(shape[1], int) and shape[1] > 1 else None
        return bins, shape[-1] * (self.hop if bins else 1) if isinstance(shape[-1], int) else None

    def window_length(self, inputs: Signature) -> int:
        return self._form(inputs)[1] or WINDOW_SECONDS * self.sampling_rate

    def is_long(self, recording: Recording, length: int) -> bool:
        return recording.seconds > length / self.sampling_rate + _SLACK

    def cut(self, recording: Recording, inputs: Signature, length: int) -> Iterator[Window]:
        """Yield its windows of up to `length` samples. A model that generates needs them to end between words."""
        if not self.is_long(recording, length):
            return iter([Window(recording.whole()[:length], recording.rate)])
        cut = cut_at_pauses if generation.cache_inputs(inputs) else cut_evenly
        return cut(recording.blocks(), length, recording.rate)

    def encode(self, window: Window, inputs: Signature, least: int = 0) -> Encoded:
        """Return the window as an item, padded to the input's length or to `least` samples."""
        (bins, fixed), samples = self._form(inputs), window.samples
        samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7) if self.normalize else samples
        length = fixed or max(len(samples), least)
        values, real = np.pad(samples, (0, length - len(samples))), np.arange(length) < len(samples)
        if bins:
            from optimizer.runtime.preprocess.mel import log_mel

            values, real = log_mel(values, bins, self.window, self.hop, self.sampling_rate), real[:: self.hop]
        else:
            values = values.reshape(*[1] * (len(self._tensor(inputs).shape or "??") - 2), length)
        # Padding changes what most speech models hear, so clips of different lengths share no batch.
        return Encoded([Clip(values, real, window)], values.shape)

    def _read_one(self, item: Any, inputs: Signature) -> Encoded:
        recording, fixed = Recording(item, self.sampling_rate), self._form(inputs)[1]
        most = fixed * (_MOST_WINDOWS if self.split else 1) if fixed else MAX_SECONDS * self.sampling_rate
        length = self.window_length(inputs) if self.split else most
        if self.is_long(recording, most):
            taker = "a data set" if self.split else "the model"
            raise InputError(
                f"{recording.name} lasts {recording.seconds:.1f} s, and {taker} takes "
                f"{most / self.sampling_rate:.1f} s. Cut it into shorter clips."
            )
        first, *others = (self.encode(window, inputs) for window in self.cut(recording, inputs, length))
        clips = [clip for each in (first, *others) for clip in each.value]
        return Encoded(clips, object(), rows=len(clips)) if others else first

    def read(self, items: Sequence[Any], inputs: Signature) -> list[Encoded]:
        """An item is what `Recording` takes. It becomes a clip for each of its windows."""
        return [self._read_one(item, inputs) for item in items]

    def collate(self, items: Sequence[Encoded], inputs: Signature, length: int = 0) -> Batch:
        clips: list[Clip] = [clip for item in items for clip in item.value]
        values, masks = np.stack([clip.values for clip in clips]), np.stack([clip.real for clip in clips])
        tensor = audio_input(inputs)
        feed = {each.name: values if each is tensor else masks for each in generation.prompt_inputs(inputs)}
        if len(clips) == len(items):
            return Batch(feed)
        spans = [(window.start, window.seconds, window.shared) for *_, window in clips]
        numbers = np.arange(len(items)).repeat([item.rows for item in items])
        return Batch(feed, extras={ITEMS: numbers, SPANS: np.array(spans)})
