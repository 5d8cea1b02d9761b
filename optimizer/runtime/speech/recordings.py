"""Reads a recording block by block, as one channel at the model's rate."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from optimizer.runtime import Array, InputError, np
from optimizer.runtime.packages import require

PACKAGES = ("soundfile", "soxr")
_BLOCK = 2**18


def _frames(item: Any, usual_rate: int) -> tuple[Array, int]:
    """Return samples that are in memory as frames by channels, and their rate."""
    if isinstance(item, Mapping):
        if (key := "raw" if "raw" in item else "array") not in item or "sampling_rate" not in item:
            raise InputError("a dict of audio has the keys `raw` or `array`, and `sampling_rate`.")
        item = np.asarray(item[key]), item["sampling_rate"]
    with_rate = isinstance(item, tuple | list) and len(item) == 2 and np.ndim(item[0]) > 0
    samples, rate = (np.asarray(item[0]), int(item[1])) if with_rate else (np.asarray(item), usual_rate)
    is_sound = samples.dtype.kind == "f" or samples.dtype in (np.int16, np.int32)
    if not is_sound or samples.ndim not in (1, 2) or rate < 1:
        raise InputError("this is no audio. Give a path, an array of samples, or such an array and its rate.")
    frames = samples[:, None] if samples.ndim == 1 else samples
    return (frames.T if 0 < len(frames) < frames.shape[1] else frames), rate


class Recording:
    """A file's path or bytes, an array of samples at `rate`, or such an array and its own rate."""

    def __init__(self, item: Any, rate: int) -> None:
        require(PACKAGES, "audio data")
        self._item, self.rate = io.BytesIO(item) if isinstance(item, bytes) else item, rate
        self.name = str(item) if isinstance(item, str | os.PathLike) else "the clip"
        self._frames: Array | None = None
        if isinstance(item, str | os.PathLike) or hasattr(self._item, "read"):
            with self._open() as file:
                count, self._own_rate = file.frames, file.samplerate
        else:
            self._frames, self._own_rate = _frames(item, rate)
            count = len(self._frames)
        if not count or (self._frames is not None and not self._frames.size):
            raise InputError(f"{self.name} is empty. Remove it.")
        self.seconds: float = count / self._own_rate

    @contextmanager
    def _open(self) -> Iterator[Any]:
        import soundfile

        try:
            if hasattr(self._item, "seek"):
                self._item.seek(0)
            with soundfile.SoundFile(self._item) as file:
                yield file
        except soundfile.LibsndfileError as error:
            missing = isinstance(self._item, str | os.PathLike) and not Path(self._item).exists()
            cause = "does not exist" if missing else f"cannot be read as audio ({error.error_string})"
            raise InputError(f"{self.name} {cause}. Give a WAV, FLAC, OGG or MP3 file.") from error

    def _own_blocks(self) -> Iterator[Array]:
        if (frames := self._frames) is not None:
            scale = 1 if frames.dtype.kind == "f" else -np.iinfo(frames.dtype).min
            yield from (frames[at : at + _BLOCK].astype(np.float32) / scale for at in range(0, len(frames), _BLOCK))
            return
        with self._open() as file:
            while len(block := file.read(_BLOCK, "float32", always_2d=True)):
                yield block

    def blocks(self) -> Iterator[Array]:
        import soxr

        resampler = soxr.ResampleStream(self._own_rate, self.rate, 1) if self._own_rate != self.rate else None
        for block in self._own_blocks():
            if not np.isfinite(mono := block.mean(axis=1)).all():
                raise InputError(f"{self.name} holds NaN or infinity. Repair or remove it.")
            yield resampler.resample_chunk(mono) if resampler else mono
        if resampler:
            yield resampler.resample_chunk(np.empty(0, np.float32), last=True)

    def whole(self) -> Array:
        if not len(samples := np.concatenate([np.empty(0, np.float32), *self.blocks()])):
            raise InputError(f"{self.name} is empty. Remove it.")
        return samples
