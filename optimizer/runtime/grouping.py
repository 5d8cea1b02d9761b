"""Which items share a batch, and the shape that it is padded to."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from optimizer.runtime import Signature
from optimizer.runtime.job import JobSettings
from optimizer.runtime.preprocess import Encoded
from optimizer.runtime.profiles import Profile

# So many tokens take an encoder on one core about as long as another call does.
_TOKENS_A_CALL = 16


class Group(NamedTuple):
    """The items of one batch, by their places in the window."""

    places: list[int]
    # The tokens of each row, or 0 if the items are no texts.
    length: int
    # The most rows that it may have.
    limit: int


@dataclass(frozen=True)
class Grouper:
    job: JobSettings
    inputs: Signature
    profiles: Sequence[Profile]
    # Whether texts may be padded beyond the longest of them.
    extends: bool
    generates: bool = False

    @property
    def _most_padding(self) -> float:
        """The tokens of padding past which another batch is cheaper. A decoder pays for a batch at every step."""
        if self.job.buckets:
            return float("inf")
        return self.job.tokens / 16 if self.generates else max(self.job.tokens / 64, _TOKENS_A_CALL)

    @property
    def _spans(self) -> list[dict[str, list[int]]]:
        """Each profile's span of the first input that has a batch."""
        name = next((tensor.name for tensor in self.inputs if tensor.shape), None)
        return [profile[name] for profile in self.profiles if name in profile and not profile[name].get("values")]

    def length_for(self, tokens: int) -> int:
        """Return the length to pad a text to: its bucket's, or the nearest to that in a profile."""
        if not (tokens and self.extends):
            return tokens
        bucket = next(iter(self.job.buckets[bisect_left(self.job.buckets, tokens) :]), tokens)
        spans = [span for span in self._spans if span["max"][-1] >= tokens]
        allowed = (min(max(bucket, span["min"][-1]), span["max"][-1]) for span in spans)
        return min(allowed, key=lambda length: abs(length - bucket), default=tokens if self._spans else bucket)

    def limit_for(self, length: int = 0) -> int:
        """Return the most rows of a batch of this length."""
        fixed = next((tensor.shape[0] for tensor in self.inputs if tensor.shape), None)
        spans = [s for s in self._spans if not length or s["min"][-1] <= length <= s["max"][-1]]
        if isinstance(fixed, int):
            return min(fixed, self.job.batch_size)
        # Below a profile's least batch, fewer items would only mean more padding.
        budget = max(self.job.tokens // length, min((s["min"][0] for s in spans), default=1), 1) if length else None
        limits = self.job.batch_size, budget, max((span["max"][0] for span in spans), default=None)
        return min(filter(None, limits))

    def padded_size(self, rows: int, limit: int) -> int:
        """Return how many rows the engine gets for so many, which are within `limit`."""
        return min(1 << (rows - 1).bit_length(), limit) if self.job.pad_batches else rows

    def group(self, items: Mapping[int, Encoded]) -> list[Group]:
        """Return the batches of items, which are given by their places. Texts go from the longest to the shortest."""
        by_form: dict[Hashable, list[int]] = defaultdict(list)
        for place in sorted(items, key=lambda place: -items[place].tokens):
            by_form[items[place].form].append(place)
        allowed, groups = self._most_padding, list[Group]()
        for places in by_form.values():
            room = padding = longest = 0
            for place in places:
                _, _, tokens, rows = items[place]
                padding += (longest - tokens) * rows
                if rows > room or padding > allowed:
                    length = self.length_for(tokens)
                    groups.append(Group([], length, room := self.limit_for(length)))
                    # Padding that a profile forces on it is no reason to end the batch.
                    padding, longest = 0, tokens if length == tokens else 0
                groups[-1].places.append(place)
                room -= rows
        return groups
