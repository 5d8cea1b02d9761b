"""Makes inputs for an engine: real ones stretched to a profile's corners, and seeded random ones."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from math import prod

from optimizer.runtime import Array, Feed, InputError, Signature, np
from optimizer.runtime.batching import batch_size, rebatch
from optimizer.runtime.generation import cache_inputs
from optimizer.runtime.profiles import CORNERS, Profile, contains
from optimizer.runtime.tensors import batch_axis, spell

_TRIAL_SIZES = (64, 32, 224, 256, 512, 16, 3, 1)
# A short vector of fixed length beside other inputs holds thresholds and the like.
_SETTINGS = 8


def is_mask(name: str, array: Array) -> bool:
    return "mask" in name.lower() and len(np.unique(array)) <= 2


def has_nan(feed: Feed) -> bool:
    return any(array.dtype.kind == "f" and np.isnan(array).any() for array in feed.values())


def format_shapes(feed: Feed) -> str:
    return ", ".join(f"{name} {spell(array.shape)}" for name, array in feed.items())


def stretch(array: Array, shape: Sequence[int]) -> Array:
    """Return `array` cut or repeated to `shape`, which keeps token ids valid and values realistic."""
    for axis, size in enumerate(shape):
        if not array.shape[axis]:
            array = np.zeros((*array.shape[:axis], size, *array.shape[axis + 1 :]), array.dtype)
        elif size != array.shape[axis]:
            array = array.take(np.arange(size) % array.shape[axis], axis)
    return array


def resize_batch(feed: Feed, batch: int) -> Feed:
    """Return `feed` with its samples cut or repeated to so many."""
    size = batch_size(feed)
    return {name: stretch(array, [batch]) if array.shape[:1] == (size,) else array for name, array in feed.items()}


def at_corner(feed: Feed, profile: Profile, corner: str) -> Feed:
    result = dict(feed)
    for name, span in profile.items():
        array = feed[name]
        wanted, by_value = span[corner], span.get("values")
        result[name] = np.array(wanted, array.dtype).reshape(array.shape) if by_value else stretch(array, wanted)
    return result


def corners(feed: Feed, profiles: Sequence[Profile]) -> Iterator[tuple[str, Feed]]:
    """Yield a label and inputs for each distinct corner of the profiles."""
    seen: set[str] = set()
    for number, profile in enumerate(profiles):
        distinct = {repr([span[corner] for span in profile.values()]): corner for corner in CORNERS if profile}
        for corner in (corner for shapes, corner in distinct.items() if shapes not in seen):
            yield f"profile {number} {corner}", at_corner(feed, profile, corner)
        seen |= distinct.keys()


def typical_feed(feed: Feed, inputs: Signature, profiles: Sequence[Profile], batch: int | None = None) -> Feed:
    """Return `feed` at the shape to time: the first profile's `opt`, or that of one that takes `batch`."""
    for profile in profiles or [{}]:
        result = at_corner(feed, profile, "opt") if profile else next(rebatch(feed, inputs))[0]
        if batch is not None:
            result = resize_batch(result, batch)
        if contains(profile, result) and all(t.admits(result[t.name].shape) for t in inputs):
            return result
    raise InputError(f"the engine does not take a batch of {batch}. Widen a profile, or time another batch size.")


def random_feed(inputs: Signature, shapes: Mapping[str, Sequence[int]], random: np.random.Generator) -> Feed:
    """Return inputs that most models accept: normal floats, ones for masks and settings, and integers of 0 or 1."""
    feed = {}
    for tensor in inputs:
        shape, dtype = tuple(shapes[tensor.name]), np.dtype(tensor.dtype)
        setting = len(inputs) > 1 and not tensor.dynamic and len(shape) <= 1 and prod(shape) <= _SETTINGS
        if not shape and re.fullmatch(r"sr|sampl\w+_rate", tensor.name.lower()):
            feed[tensor.name] = np.array(16000, dtype)
        elif "mask" in tensor.name.lower() or setting:
            feed[tensor.name] = np.ones(shape, dtype)
        elif dtype.kind in "iub":
            feed[tensor.name] = np.asarray(random.integers(0, 256 if dtype == np.uint8 else 2, shape), dtype)
        else:
            feed[tensor.name] = np.asarray(random.standard_normal(shape), dtype)
    return feed


def fill_shapes(inputs: Signature, batch: int, size: int) -> dict[str, list[int]]:
    """Return a shape for each input, with `batch` on a dynamic batch axis and `size` on every other dynamic one."""
    axes = [(t.name, enumerate(t.shape or ()), batch_axis(t, inputs)) for t in inputs]
    return {n: [d if isinstance(d, int) else batch if i == at else size for i, d in dims] for n, dims, at in axes}


def trial_feeds(inputs: Signature) -> Iterator[Feed]:
    """Yield seeded inputs at one plausible shape after another, for a model that says nothing of its axes."""
    candidates = {repr(shapes := fill_shapes(inputs, batch, size)): shapes for size in _TRIAL_SIZES for batch in (2, 1)}
    for shapes in candidates.values():
        feed = random_feed(inputs, shapes, np.random.default_rng(0))
        # A decoder's mask covers its cache and its new tokens, so it is as long as those only if the cache is empty.
        yield feed | {tensor.name: feed[tensor.name][:, :, :0] for tensor in cache_inputs(inputs)}
