"""Regroups a decoder's texts by length, so that little of the time that calibrating takes goes to padding."""

from collections.abc import Iterable, Iterator
from itertools import islice

from optimizer.runtime import Feed, Signature, np
from optimizer.runtime.generation import IDS, MASK, POSITIONS, cache_inputs, with_empty_cache

# So many batches are sorted together.
_WINDOW = 32


def _takes_any_texts(feed: Feed, inputs: Signature) -> bool:
    """Whether `feed` is what any padded texts would make of it: tokens of a free length, and an empty cache."""
    cache = cache_inputs(inputs)
    fixed = any(isinstance(size, int) for t in inputs if t not in cache for size in t.shape or (0,))
    if fixed or MASK not in feed or feed[MASK].shape != feed[IDS].shape:
        return False
    made = with_empty_cache({IDS: feed[IDS], MASK: feed[MASK]}, inputs)
    if not all(name in made and made[name].shape == array.shape for name, array in feed.items()):
        return False
    return POSITIONS not in feed or not ((feed[POSITIONS] - made[POSITIONS]) * feed[MASK]).any()


def _sorted_batches(feeds: list[Feed], pad: int, inputs: Signature) -> Iterator[Feed]:
    texts = (ids[mask != 0] for feed in feeds for ids, mask in zip(feed[IDS], feed[MASK], strict=True))
    rest = iter(sorted(texts, key=len, reverse=True))
    for like in feeds:
        chosen = list(islice(rest, len(like[IDS])))
        width = max(len(chosen[0]), 1)
        ids = np.stack([np.pad(text, (width - len(text), 0), constant_values=pad) for text in chosen])
        mask = np.arange(width) >= np.array([[width - len(text)] for text in chosen])
        made = with_empty_cache({IDS: ids, MASK: mask.astype(np.int64)}, inputs)
        yield {name: made[name].astype(array.dtype) for name, array in like.items()}


def by_length(feeds: Iterable[Feed], inputs: Signature) -> Iterator[Feed]:
    """Yield the same texts in batches of the same sizes, longer ones first, each padded on the left to its longest."""
    stream = iter(feeds)
    while window := list(islice(stream, _WINDOW)):
        usual = all(_takes_any_texts(feed, inputs) for feed in window)
        pads = [token for feed in window if usual for token in feed[IDS][feed[MASK] == 0][:1]]
        yield from _sorted_batches(window, pads[0], inputs) if pads else window
