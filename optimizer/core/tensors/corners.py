"""Inputs for the corners of the profiles, made from real batches, and only such as the model accepts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from optimizer.core.tensors import feeds
from optimizer.runtime import Feed, InputError, np
from optimizer.runtime.batching import batch_size
from optimizer.runtime.profiles import Profile, contains


@dataclass(frozen=True)
class CornerRun:
    label: str
    # Both are None if the model took nothing that was tried.
    feed: Feed | None
    outputs: Feed | None
    # Says what ran in place of the corner itself.
    caveat: str | None = None


def _sample_size(feed: Feed) -> float:
    return sum(array.size for array in feed.values()) / max(batch_size(feed), 1)


def _with_valid_masks(feed: Feed) -> Feed:
    """Return `feed` with no row of a mask all zeros, as cutting a text that is padded on the left can leave."""
    masks = {name: array for name, array in feed.items() if "mask" in name.lower() and array.ndim == 2}
    return feed | {n: np.where(a.any(axis=1, keepdims=True), a, np.ones_like(a)) for n, a in masks.items()}


class CornerSamples:
    """Is shown every batch, and keeps three: the first that has no empty input, the smallest and the largest."""

    def __init__(self) -> None:
        self._kept: dict[str, Feed] = {}

    def add(self, feed: Feed) -> None:
        kept = self._kept
        if "opt" not in kept or not all(array.size for array in kept["opt"].values()):
            kept["opt"] = feed
        kept["min"] = min(kept.get("min", feed), feed, key=_sample_size)
        kept["max"] = max(kept.get("max", feed), feed, key=_sample_size)

    def _real(self, corner: str, made: Feed, profiles: Sequence[Profile]) -> Iterator[Feed]:
        """Yield the real batch nearest to a corner: with as many samples as the corner, and then as it is."""
        for feed in (feeds.resize_batch(self._kept[corner], batch_size(made)), self._kept[corner]):
            if any(contains(profile, feed) for profile in profiles):
                yield feed

    def run(self, compute: Callable[[Feed], Feed], profiles: Sequence[Profile]) -> Iterator[CornerRun]:
        """Yield each corner's inputs and outputs. `compute` raises InputError for inputs that the model refuses.

        A corner stretches each input by itself. That fails where inputs depend on each other, as a mask does on the
        cache that it covers, and then a real batch stands in.
        """

        def attempt(feed: Feed) -> Feed | None:
            try:
                outputs = compute(feed)
            except InputError:
                return None
            return None if feeds.has_nan(outputs) else outputs

        for label, made in feeds.corners(self._kept["opt"], profiles):
            made = _with_valid_masks(made)
            if (outputs := attempt(made)) is not None:
                yield CornerRun(label, made, outputs)
                continue
            shapes = feeds.format_shapes(made)
            caveat = f"the corner {label} was not tried, since the FP32 model fails or gives NaN on {shapes}"
            for real in self._real(label.rpartition(" ")[2], made, profiles):
                if (outputs := attempt(real)) is not None:
                    caveat += f". A real batch of {feeds.format_shapes(real)} ran in its place"
                    yield CornerRun(label, real, outputs, caveat)
                    break
            else:
                yield CornerRun(label, None, None, caveat)
