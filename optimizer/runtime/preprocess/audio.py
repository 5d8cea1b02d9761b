"""From an audio file to a model's input: decoding, resampling and normalising."""

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from optimizer.runtime import Array, InputError, Signature, Tensor, generation, np
from optimizer.runtime.packages import require
from optimizer.runtime.preprocess import Batch, Encoded, Preprocessor
from optimizer.runtime.settings import Count

EXTENSIONS = frozenset({".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".aif"})
# The longest clip, for a model that takes any length.
MAX_SECONDS = 600


def _name(item: Any) -> str:
    return str(item) if isinstance(item, str | os.PathLike) else "the clip"


def _check_length(item: Any, seconds: float, most: float) -> None:
    if seconds > most + 0.05:
        raise InputError(
            f"{_name(item)} lasts {seconds:.1f} s, and the model takes {most:.1f} s. Cut it into shorter clips."
        )


def audio_input(inputs: Signature) -> Tensor | None:
    """Return the one input that takes sound. None if there are others, but for a mask."""
    found = [tensor for tensor in generation.prompt_inputs(inputs) if "mask" not in tensor.name]
    return found[0] if len(found) == 1 and found[0].dtype.startswith("float") else None


class AudioPreprocessor(Preprocessor):
    kind = "audio"
    packages = ("soundfile", "soxr")

    sampling_rate: Count = 16000
    """The rate that the model takes. Files are resampled to it, and their channels averaged."""
    normalize: bool = False
    """Give each clip a mean of 0 and a variance of 1."""
    window: Count = 400
    """For a model that takes `[batch, bins, frames]` of log-mel features, as Whisper does: samples in a frame."""
    hop: Count = 160
    """For such a model: samples from one frame to the next."""

    def _read(self, item: Any, most: float) -> tuple[Array, int]:
        """Return frames by channels, and their rate. A file of over `most` seconds is refused unread."""
        import soundfile

        if isinstance(item, Mapping):
            if (key := "raw" if "raw" in item else "array") not in item or "sampling_rate" not in item:
                raise InputError("a dict of audio has the keys `raw` or `array`, and `sampling_rate`.")
            item = np.asarray(item[key]), item["sampling_rate"]
        item = io.BytesIO(item) if isinstance(item, bytes) else item
        if isinstance(item, str | os.PathLike) or hasattr(item, "read"):
            try:
                if hasattr(item, "seek"):
                    item.seek(0)
                with soundfile.SoundFile(item) as file:
                    _check_length(item, file.frames / file.samplerate, most)
                    return file.read(dtype="float32", always_2d=True), file.samplerate
            except soundfile.LibsndfileError as error:
                missing = isinstance(item, str | os.PathLike) and not Path(item).exists()
                cause = "does not exist" if missing else f"cannot be read as audio ({error.error_string})"
                raise InputError(f"{_name(item)} {cause}. Give a WAV, FLAC, OGG or MP3 file.") from error
        with_rate = isinstance(item, tuple | list) and len(item) == 2 and np.ndim(item[0]) > 0
        samples, rate = (np.asarray(item[0]), int(item[1])) if with_rate else (np.asarray(item), self.sampling_rate)
        if samples.dtype in (np.int16, np.int32):
            samples = samples / -np.iinfo(samples.dtype).min
        if samples.dtype.kind != "f" or samples.ndim not in (1, 2) or rate < 1:
            raise InputError("this is no audio. Give a path, an array of samples, or such an array and its rate.")
        frames = samples[:, None] if samples.ndim == 1 else samples
        return (frames.T if 0 < len(frames) < frames.shape[1] else frames).astype(np.float32), rate

    def waveform(self, item: Any, most: float = MAX_SECONDS) -> Array:
        require(self.packages, "audio data")
        import soxr

        frames, rate = self._read(item, most)
        _check_length(item, len(frames) / rate, most)
        if not frames.size:
            raise InputError(f"{_name(item)} is empty. Remove it.")
        mono = frames.mean(axis=1)
        mono = mono if rate == self.sampling_rate else soxr.resample(mono, rate, self.sampling_rate)
        return np.asarray((mono - mono.mean()) / np.sqrt(mono.var() + 1e-7) if self.normalize else mono)

    def _to_input(self, item: Any, tensor: Tensor) -> tuple[Array, Array]:
        """Return the clip as the input takes it, and which of its samples are not padding."""
        shape = tensor.shape or ("?", "?")
        bins = shape[1] if len(shape) == 3 and isinstance(shape[1], int) and shape[1] > 1 else None
        fixed = shape[-1] * (self.hop if bins else 1) if isinstance(shape[-1], int) else None
        samples = self.waveform(item, fixed / self.sampling_rate if fixed else MAX_SECONDS)[:fixed]
        length = fixed or len(samples)
        padded, real = np.pad(samples, (0, length - len(samples))), np.arange(length) < len(samples)
        if bins:
            from optimizer.runtime.preprocess.mel import log_mel

            return log_mel(padded, bins, self.window, self.hop, self.sampling_rate), real[:: self.hop]
        return padded.reshape(*[1] * (len(shape) - 2), length), real

    def read(self, items: Sequence[Any], inputs: Signature) -> list[Encoded]:
        """An item is a file's path or bytes, an array of samples at the model's rate, or one and its rate."""
        if (tensor := audio_input(inputs)) is None:
            listed = ", ".join(map(str, inputs))
            raise InputError(f"audio feeds one float input, and the model has {listed}. Use `npz` or `loader`.")
        # Padding changes what most speech models hear, so clips of different lengths share no batch.
        return [Encoded(clip, clip[0].shape) for clip in (self._to_input(item, tensor) for item in items)]

    def collate(self, items: Sequence[Encoded], inputs: Signature, length: int = 0) -> Batch:
        clips, masks = map(np.stack, zip(*(item.value for item in items), strict=True))
        tensor = audio_input(inputs)
        return Batch({each.name: clips if each is tensor else masks for each in generation.prompt_inputs(inputs)})
