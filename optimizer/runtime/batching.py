"""Splits and pads a batch into the sizes that an engine takes, and joins its outputs again."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from optimizer.runtime import Array, Feed, InputError, Signature, np
from optimizer.runtime.profiles import Profile, contains, outside

DEFAULT_BATCH = 8


def batch_size(feed: Mapping[str, Array]) -> int:
    return next((len(array) for array in feed.values() if array.ndim), 1)


def _batch_limits(feed: Feed, inputs: Signature, profiles: Sequence[Profile]) -> tuple[int, int]:
    size = batch_size(feed)
    first = next((tensor for tensor in inputs if feed[tensor.name].ndim), None)
    if any(contains(profile, feed) for profile in profiles) or not profiles:
        fixed = first.shape[0] if first and first.shape else None
        return (fixed, fixed) if isinstance(fixed, int) else (size, size)
    for profile in profiles:
        if first and first.name in profile and contains(profile, feed, any_batch=True):
            return profile[first.name]["min"][0], profile[first.name]["max"][0]
    problem = outside(feed, profiles)
    raise InputError(f"{problem}. Widen a profile, or change the data.")


def rebatch(feed: Feed, inputs: Signature, profiles: Sequence[Profile] = ()) -> Iterator[tuple[Feed, int]]:
    """Yield `feed` in batches of a size that the engine takes, each with how many of its samples are not padding."""
    size = batch_size({tensor.name: feed[tensor.name] for tensor in inputs})
    low, high = _batch_limits(feed, inputs, profiles)
    if low <= size <= high:
        yield feed, size
        return
    for start in range(0, size, high):
        real = min(high, size - start)
        rows = start + np.arange(max(real, low)) % real
        yield {name: array[rows] if array.shape[:1] == (size,) else array for name, array in feed.items()}, real


def run_batched(run: Callable[[Feed], Feed], feed: Feed, inputs: Signature, profiles: Sequence[Profile] = ()) -> Feed:
    """Return the outputs for `feed`, however the engine needs it split or padded."""
    parts = []
    for part, real in rebatch(feed, inputs, profiles):
        outputs = on_host(run(part))
        if part is feed:
            return outputs
        if odd := [name for name, array in outputs.items() if array.shape[:1] != (batch_size(part),)]:
            raise InputError(
                f"the output `{odd[0]}` has no batch axis, so a batch of {batch_size(feed)} cannot be split or padded "
                f"to {batch_size(part)}. Set the data's `batch_size` to that, and `limit` to a multiple of it."
            )
        parts.append({name: array[:real] for name, array in outputs.items()})
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def on_host(arrays: Mapping[str, Array]) -> Feed:
    """Return NumPy's arrays, with no strings as Python objects, which can be neither stored nor compared."""
    return {name: array.astype(str) if array.dtype == object else np.asarray(array) for name, array in arrays.items()}
