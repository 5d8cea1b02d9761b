"""The log-mel spectrogram that Whisper and its relatives take."""

from functools import cache

import numpy as np

from optimizer.runtime import Array

# Slaney's scale is linear up to this frequency and mel, and logarithmic above.
_KNEE_HERTZ, _KNEE_MEL, _LOG_STEP = 1000, 15, np.log(6.4) / 27
# In powers of ten under the loudest bin.
_RANGE = 8


@cache
def _filters(bins: int, window: int, rate: int) -> Array:
    """Return the mel filter bank, of triangles of equal area."""
    mels = np.linspace(0, _KNEE_MEL + np.log(rate / 2 / _KNEE_HERTZ) / _LOG_STEP, bins + 2)
    edges = _KNEE_HERTZ * np.where(mels < _KNEE_MEL, mels / _KNEE_MEL, np.exp(_LOG_STEP * (mels - _KNEE_MEL)))
    hertz = np.fft.rfftfreq(window, 1 / rate)
    return np.array([np.interp(hertz, edges[n : n + 3], [0, 2 / (edges[n + 2] - edges[n]), 0]) for n in range(bins)])


def log_mel(samples: Array, bins: int, window: int, hop: int, rate: int) -> Array:
    """Return the log-mel spectrogram, as `[bins, len(samples) / hop]`."""
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, window // 2, "reflect"), window)[::hop][:-1]
    power = np.abs(np.fft.rfft(frames * np.hanning(window + 1)[:-1].astype(np.float32))) ** 2
    logs = np.log10(np.maximum(_filters(bins, window, rate).astype(np.float32) @ power.T, 1e-10))
    return np.asarray((np.maximum(logs, logs.max() - _RANGE) + 4) / 4, np.float32)
