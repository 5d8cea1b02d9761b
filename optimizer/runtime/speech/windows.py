"""Cuts a recording into the windows that a model hears one at a time, and tells which of them hold nothing."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from optimizer.runtime import Array, np

# Loudness is measured in frames of so many seconds, and in decibels under full scale.
_FRAME = 0.01
# Under this, nothing was recorded.
_NOTHING = -80
# A pause lasts so many seconds, and is so many decibels quieter than the speech around it.
_PAUSE, _PAUSE_DEPTH = 0.3, 18
# A pause at a window's end is preferred to one in its middle that is up to so many decibels quieter.
_LATE_PAUSE = 10
# The loudness of speech, over a tenth of a second, varies by more decibels than this. That of a hum or a hiss does not.
_STEADY = 4


class Window(NamedTuple):
    samples: Array
    rate: int
    # In seconds: where it starts in the recording, and how much of its start the window before has too.
    start: float = 0
    shared: float = 0

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def between(self, start: float, end: float) -> "Window":
        """Return this part of it, in seconds from its own start."""
        samples = self.samples[round(start * self.rate) : round(end * self.rate)]
        return Window(samples, self.rate, self.start + start, 0 if start else self.shared)

    def divided(self) -> list["Window"]:
        parts = cut_at_pauses([self.samples], len(self.samples) * 2 // 3, self.rate)
        return [part._replace(start=self.start + part.start) for part in parts]

    def loudness(self, seconds: float) -> Array:
        """Return the loudness over so many seconds from each frame on, for as long as they fit."""
        size = min(round(_FRAME * self.rate), len(self.samples))
        power = self.samples[: len(self.samples) // size * size].reshape(-1, size).var(axis=1, dtype=np.float64)
        count = min(max(round(seconds / _FRAME), 1), len(power))
        return np.asarray(10 * np.log10(np.convolve(power, np.ones(count) / count, "valid") + 1e-12))

    @property
    def is_empty(self) -> bool:
        """Whether it is digital silence."""
        return bool(np.abs(self.samples).max() < 10 ** (_NOTHING / 20) * 3)

    @property
    def is_steady(self) -> bool:
        loudness = self.loudness(0.1)
        return bool(loudness.max() - np.median(loudness) < _STEADY)

    def sounding_seconds(self, start: float, end: float) -> float:
        """Return for how long this part is as loud as speech is in the whole. Steady sound does not count."""
        if (part := self.between(start, end)).is_steady:
            return 0
        return float((part.loudness(_PAUSE) > np.quantile(self.loudness(_PAUSE), 0.9) - _PAUSE_DEPTH).sum() * _FRAME)

    def onset(self, start: float, end: float) -> float:
        """Return the time at which sound begins between these two of the recording, past a long and quiet start."""
        first, last = (round((time - self.start) * self.rate) for time in (start, end))
        if len(samples := self.samples[first:last]) < 2 * self.rate:
            return start
        loudness = Window(samples, self.rate).loudness(0.1)
        floor = max(np.median(loudness[: round(1 / _FRAME)]), _NOTHING)
        seconds = float((loudness > floor + _STEADY).argmax()) * _FRAME
        return start + seconds if seconds > 1 and loudness.max() > floor + _PAUSE_DEPTH else start


def _find_cut(window: Window) -> tuple[int, int]:
    """Return where a full window should end, and where the next should start. They overlap if it has no pause."""
    pause, frame = min(_PAUSE, window.seconds / 10), round(_FRAME * window.rate)
    loudness, margin = window.loudness(pause), len(window.samples) // 20
    first = len(loudness) // 2
    later = loudness[first:]
    best = first + int((later - np.linspace(0, _LATE_PAUSE, len(later))).argmin())
    cut = best * frame + round(pause / 2 * window.rate)
    if loudness[best] <= max(np.quantile(loudness, 0.9) - _PAUSE_DEPTH, _NOTHING):
        return cut, cut
    cut = min(cut, len(window.samples) - margin)
    return cut + margin, cut - margin


def cut_at_pauses(blocks: Iterable[Array], length: int, rate: int) -> Iterator[Window]:
    """Yield windows of up to `length` samples, each of which ends at the quietest moment of its second half."""
    waiting, start, shared = np.empty(0, np.float32), 0, 0
    for block in blocks:
        waiting = np.concatenate([waiting, block])
        while len(waiting) > length:
            end, resume = _find_cut(Window(waiting[:length], rate))
            yield Window(waiting[:end].copy(), rate, start / rate, shared / rate)
            waiting, start, shared = waiting[resume:], start + resume, end - resume
    if len(waiting) > shared:
        yield Window(waiting, rate, start / rate, shared / rate)


def cut_evenly(blocks: Iterable[Array], length: int, rate: int) -> Iterator[Window]:
    """Yield windows of `length` samples, which can share batches. Each repeats at least a sixth of the one before."""
    # Whole tenths of a second keep the windows' frames in step.
    stride = (length - length // 6) // (rate // 10) * (rate // 10) or length - length // 6
    # `waiting` begins where the last window did.
    waiting, start, skip = np.empty(0, np.float32), 0, 0
    for block in blocks:
        waiting = np.concatenate([waiting, block])
        while len(waiting) >= skip + length:
            waiting, start = waiting[skip:], start + skip
            yield Window(waiting[:length].copy(), rate, start / rate, (length - skip) / rate if skip else 0)
            skip = stride
    if not skip:
        yield from [Window(waiting, rate)] if len(waiting) else []
    elif skip := len(waiting) - length:
        yield Window(waiting[skip:], rate, (start + skip) / rate, (length - skip) / rate)
