"""Made-up inputs that exercise an engine, for a release to hold in place of the user's data.

Of real inputs they keep only the shape, the sign, and the magnitude as a power of two.
"""

from collections.abc import Callable, Iterable

from optimizer.core.tensors.comparison import distance
from optimizer.core.tensors.feeds import is_mask
from optimizer.runtime import Array, Feed, np
from optimizer.runtime.batching import DEFAULT_BATCH, batch_size

# Outputs saturate where the features differ in scale, so fainter inputs are tried too. 0 has integers of 0 and 1.
_GAINS = (1, 1, 4, 1 / 8, 1 / 64, 1 / 512, 0)
# The sides of the patches in a picture or a sound. Networks ignore plain noise.
_PATCHES = (1, 4, 16, 64)
_JITTER = 1e-5
_LARGEST_SETTING = 8
# Where a large offset hides how outputs move, the limit for replaying them shrinks by up to so many times.
_MOST_TIGHTENED = 5


def _texture(shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Return noise with a deviation of 1, which has patches of several sizes along the long axes of a sample."""
    found = np.zeros(shape, np.float32)
    for patch in (patches := _PATCHES if len(shape) > 2 else _PATCHES[:1]):
        sides = [patch if axis and size > _PATCHES[2] else 1 for axis, size in enumerate(shape)]
        coarse = random.standard_normal([-(-size // side) for size, side in zip(shape, sides, strict=True)], np.float32)
        found += coarse[np.ix_(*(np.arange(size) // side for size, side in zip(shape, sides, strict=True)))]
    return np.asarray(found / len(patches) ** 0.5)


def _like(name: str, real: Array, gain: float, random: np.random.Generator) -> Array:
    if is_mask(name, real):
        return np.ones_like(real)
    if real.dtype.kind == "f":
        size = (gain or 1) * 2.0 ** np.round(np.log2(np.sqrt(np.square(real, dtype=float).mean()) or 1))
        values = size * _texture(real.shape, random)
        return np.asarray(values if real.min() < 0 else np.abs(values), real.dtype)
    if real.dtype == np.uint8 and real.ndim == 4:
        return np.asarray((128 + 64 * gain * _texture(real.shape, random)).clip(0, 255), np.uint8)
    if real.dtype.kind not in "iub":
        return random.integers(0, 100, real.shape).astype(str)
    # Tokens share one vocabulary, and other columns each have their own. Those of a few rows would show the rows.
    most = real.max() if "ids" in name.lower() else np.atleast_1d(real).max(axis=0)
    most = most if real.ndim == 2 and len(real) >= DEFAULT_BATCH else np.min(most)
    most = np.where(most > 0, 2 ** np.log2(np.maximum(most, 1.0)).astype(int), 0)
    return np.asarray(random.integers(0, (most if gain else np.minimum(most, 1)) + 1, real.shape), real.dtype)


def _settings(real: Feed, batches: Callable[[], Iterable[Feed]]) -> Feed:
    """Return the inputs that are no sample's and must stay valid: an empty cache, or a rate that every batch has."""
    found = {name: array for name, array in real.items() if not array.size}
    for name, array in real.items():
        if array.ndim <= 1 and array.size <= _LARGEST_SETTING and array.shape[:1] != (batch_size(real),):
            same = [np.array_equal(feed[name], array) for feed in batches()]
            found |= {name: array} if len(same) > 1 and all(same) else {}
    return found


def made_up_samples(
    run: Callable[[Feed], Feed], batches: Callable[[], Iterable[Feed]], limit: float
) -> tuple[list[Feed], bool]:
    """Return a batch, its outputs and their `limit`, or nothing; and whether those are telling.

    Telling outputs move by twice that limit for other inputs, and by under half of it if the inputs are rounded.
    """
    random, real = np.random.default_rng(0), next(iter(batches()))
    settings = _settings(real, batches)

    def make_up(gain: float) -> Feed:
        return {name: settings[name] if name in settings else _like(name, a, gain, random) for name, a in real.items()}

    fallback: list[Feed] = []
    for gain in _GAINS:
        feed = make_up(gain)
        rounded = {
            name: np.asarray(a * (1 + _JITTER), a.dtype) for name, a in feed.items() if a.dtype.kind == "f" and a.size
        }
        try:
            outputs = run(feed)
            noise = distance(outputs, run(feed | rounded) if rounded else outputs)
            own = min(distance(outputs, run(make_up(gain))) / 2, limit)
        except Exception as error:
            print(f"The engine refuses made-up inputs: {error}")
            continue
        if own >= max(limit / _MOST_TIGHTENED, 2 * noise):
            return [feed, outputs, {"limit": np.array(own)}], True
        if not fallback and 2 * noise <= limit:
            fallback = [feed, outputs]
    return fallback, False
