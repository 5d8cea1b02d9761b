"""Reshaping real inputs for an engine: into batches that it accepts, and into each profile's corners."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod

from optimizer.errors import InputError
from optimizer.system.lazy import np
from optimizer.tensors.arrays import Array, Feed, with_text
from optimizer.tensors.profiles import CORNERS, Profile, contains, measured_for, outside
from optimizer.tensors.signature import Signature, batch_axis

_TRIAL_SIZES = (64, 32, 224, 256, 512, 16, 3, 1)
# A short vector of fixed length beside other inputs holds thresholds and the like.
_SETTINGS = 8


def batch_size(feed: Mapping[str, Array]) -> int:
    return next((len(array) for array in feed.values() if array.ndim), 1)


def _batch_limits(feed: Feed, inputs: Signature, profiles: Sequence[Profile]) -> tuple[int, int]:
    size = batch_size(feed)
    first = next((tensor for tensor in inputs if feed[tensor.name].ndim), None)
    if any(contains(profile, measured_for(profile, feed)) for profile in profiles) or not profiles:
        fixed = first.shape[0] if first and first.shape else None
        return (fixed, fixed) if isinstance(fixed, int) else (size, size)
    for profile in profiles:
        if first and first.name in profile and contains(profile, measured_for(profile, feed), any_batch=True):
            return profile[first.name]["min"][0], profile[first.name]["max"][0]
    problem = outside(measured_for(profiles[0], feed), profiles)
    raise InputError(f"{problem}. Widen a profile, or change the data.")


def rebatch(feed: Feed, inputs: Signature, profiles: Sequence[Profile] = ()) -> Iterator[tuple[Feed, int]]:
    """`feed` in batches of a size that the engine takes, each with how many of its samples are not padding."""
    size = batch_size({tensor.name: feed[tensor.name] for tensor in inputs})
    low, high = _batch_limits(feed, inputs, profiles)
    if low <= size <= high:
        yield feed, size
        return
    for start in range(0, size, high):
        real = min(high, size - start)
        rows = start + np.arange(max(real, low)) % real
        yield {name: array[rows] if array.shape[:1] == (size,) else array for name, array in feed.items()}, real


def run_fitted(run: Callable[[Feed], Feed], feed: Feed, inputs: Signature, profiles: Sequence[Profile] = ()) -> Feed:
    """The outputs for `feed`, however the engine needs it split or padded."""
    parts = []
    for part, real in rebatch(feed, inputs, profiles):
        outputs = with_text(run(part))
        if part is feed:
            return outputs
        if odd := [name for name, array in outputs.items() if array.shape[:1] != (batch_size(part),)]:
            raise InputError(
                f"the output `{odd[0]}` has no batch axis, so a batch of {batch_size(feed)} cannot be split or padded "
                f"to {batch_size(part)}. Set the data's `batch_size` to that, and `limit` to a multiple of it."
            )
        parts.append({name: array[:real] for name, array in outputs.items()})
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def stretch(array: Array, shape: Sequence[int]) -> Array:
    """`array` cut or repeated to `shape`, which keeps token ids valid and values realistic."""
    for axis, size in enumerate(shape):
        if not array.shape[axis]:
            array = np.zeros((*array.shape[:axis], size, *array.shape[axis + 1 :]), array.dtype)
        elif size != array.shape[axis]:
            array = array.take(np.arange(size) % array.shape[axis], axis)
    return array


def resized(feed: Feed, batch: int) -> Feed:
    """With its samples cut or repeated to so many."""
    size = batch_size(feed)
    return {name: stretch(array, [batch]) if array.shape[:1] == (size,) else array for name, array in feed.items()}


def at_corner(feed: Feed, profile: Profile, corner: str) -> Feed:
    result = dict(feed)
    for name, span in profile.items():
        array = feed[name]
        result[name] = (
            np.array(span[corner], array.dtype).reshape(array.shape)
            if span.get("values")
            else stretch(array, span[corner])
        )
    return result


def corners(feed: Feed, profiles: Sequence[Profile]) -> Iterator[tuple[str, Feed]]:
    """A label and inputs for each distinct corner of each profile."""
    for number, profile in enumerate(profiles):
        if not profile:
            continue
        distinct = {repr([span[corner] for span in profile.values()]): corner for corner in CORNERS}
        for corner in distinct.values():
            yield f"profile {number} {corner}", at_corner(feed, profile, corner)


def typical(feed: Feed, inputs: Signature, profiles: Sequence[Profile], batch: int | None = None) -> Feed:
    """`feed` at the shape to time: the first profile's `opt`, or with `batch`, that of a profile that takes it."""
    for profile in profiles or [{}]:
        result = at_corner(feed, profile, "opt") if profile else next(rebatch(feed, inputs))[0]
        if batch is not None:
            result = resized(result, batch)
        if contains(profile, measured_for(profile, result)) and all(t.admits(result[t.name].shape) for t in inputs):
            return result
    raise InputError(f"the engine does not take a batch of {batch}. Widen a profile, or time another batch size.")


def seeded(inputs: Signature, shapes: Mapping[str, Sequence[int]], random: np.random.Generator) -> Feed:
    """Random inputs that most models accept: normal floats, ones for masks and settings, and integers of 0 or 1."""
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


def filled(inputs: Signature, batch: int, size: int) -> dict[str, list[int]]:
    """A shape for each input, with `batch` on a dynamic batch axis and `size` on every other dynamic one."""
    return {
        t.name: [
            d if isinstance(d, int) else batch if axis == batch_axis(t, inputs) else size
            for axis, d in enumerate(t.shape or ())
        ]
        for t in inputs
    }


def trial_feeds(inputs: Signature) -> Iterator[Feed]:
    """Seeded inputs at one plausible shape after another, for a model that says nothing of its dynamic axes."""
    candidates = {repr(shapes := filled(inputs, batch, size)): shapes for size in _TRIAL_SIZES for batch in (2, 1)}
    for shapes in candidates.values():
        yield seeded(inputs, shapes, np.random.default_rng(0))
