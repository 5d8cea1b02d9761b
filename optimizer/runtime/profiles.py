"""Shape profiles: the smallest, the typical and the largest inputs that an engine is built and validated for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from optimizer.runtime import Feed, Signature, Tensor
from optimizer.runtime.tensors import spell

CORNERS = ("min", "opt", "max")
# As stored: input name to {"min": [...], "opt": [...], "max": [...]}, and "values": true for a shape tensor.
Profile = dict[str, dict[str, Any]]


def narrow_inputs(inputs: Signature, profiles: Sequence[Profile]) -> list[Tensor]:
    """Return the inputs with each axis but the batch fixed where the profiles allow one size."""

    def sizes(name: str, axis: int) -> set[int]:
        spans = (profile[name] for profile in profiles if name in profile and not profile[name].get("values"))
        return {span[corner][axis] for span in spans for corner in CORNERS}

    def shape(tensor: Tensor) -> tuple[int | str, ...] | None:
        found = [sizes(tensor.name, axis) if axis else set() for axis in range(len(tensor.shape or ()))]
        return tensor.shape and tuple(s.pop() if len(s) == 1 else d for s, d in zip(found, tensor.shape, strict=True))

    return [replace(tensor, shape=shape(tensor)) for tensor in inputs]


def contains(profile: Profile, feed: Feed, *, any_batch: bool = False) -> bool:
    return contains_sizes(profile, profile_sizes(profile, feed), any_batch=any_batch)


def contains_sizes(profile: Profile, measured: Mapping[str, Sequence[int]], *, any_batch: bool = False) -> bool:
    for name, span in profile.items():
        sizes = measured[name]
        bounds = list(zip(span["min"], sizes, span["max"], strict=False))[any_batch and not span.get("values") :]
        if len(sizes) != len(span["min"]) or not all(low <= size <= high for low, size, high in bounds):
            return False
    return True


def profile_sizes(profile: Profile, feed: Feed) -> dict[str, list[int]]:
    """Return what the profile bounds of each input: its shape, or the values of a shape tensor."""
    return {n: feed[n].ravel().tolist() if span.get("values") else list(feed[n].shape) for n, span in profile.items()}


def nearest(profiles: Sequence[Profile], feed: Feed) -> int | None:
    """Return the number of the profile that contains `feed` and is tuned closest to it. In a tie, the narrower wins."""

    def rank(number: int) -> tuple[int, int]:
        sizes = profile_sizes(profiles[number], feed)
        axes = [a for n, s in profiles[number].items() for a in zip(sizes[n], *(s[c] for c in CORNERS), strict=True)]
        return sum(abs(size - opt) for size, _, opt, _ in axes), sum(high - low for _, low, _, high in axes)

    return min((n for n, p in enumerate(profiles) if contains(p, feed)), key=rank, default=None)


def outside(feed: Feed, profiles: Sequence[Profile]) -> str:
    """Return the message for inputs that no profile contains."""
    return sizes_outside(profile_sizes(profiles[0], feed), profiles)


def sizes_outside(measured: Mapping[str, Sequence[int]], profiles: Sequence[Profile]) -> str:
    given = ", ".join(f"{name} {spell(measured[name])}" for name in profiles[0])
    spans = (", ".join(f"{n} {spell(s['min'])} to {spell(s['max'])}" for n, s in p.items()) for p in profiles)
    return f"{given} is outside every profile ({'; '.join(spans)})"
