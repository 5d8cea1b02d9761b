"""Joins what was heard in a recording's windows, so that no word is lost or doubled where they meet."""

from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import accumulate, pairwise
from typing import NamedTuple

from optimizer.runtime import Array, np

# Speech has at most so many characters a second. Two windows have heard the same if so many agree in a row, or fewer
# at the very end of the first or the start of the second.
_CHARACTERS_A_SECOND, _SAME, _SAME_AT_SEAM = 30, 8, 6


class Segment(NamedTuple):
    # In seconds from the recording's start.
    start: float
    end: float
    # With the space before it, in a language that writes one.
    text: str


def text_of(segments: Iterable[Segment]) -> str:
    return "".join(segment.text for segment in segments)


def _cut_text(segments: Sequence[Segment], start: int, end: int) -> list[Segment]:
    """Return them with only these characters of their joined text. A segment's times shrink with its text."""
    found = []
    for at, (first, last, text) in zip(accumulate((len(s.text) for s in segments), initial=0), segments, strict=False):
        low, high = max(start - at, 0), min(end - at, len(text))
        if low < high:
            pace = (last - first) / len(text)
            found.append(Segment(first + low * pace, first + high * pace, text[low:high]))
    return found


def _letters(text: str, start: int, end: int) -> tuple[list[str], list[int]]:
    """Return this part's letters and digits without their case, and their places in the text."""
    places = [at for at in range(max(start, 0), min(end, len(text))) if text[at].isalnum()]
    return [text[at].casefold() for at in places], places


def _meeting_point(before: str, after: str, shared: float) -> tuple[int, int]:
    """Return where one text ends and the next takes over: amid the longest run that both have near their seam."""
    reach = max(round(shared * _CHARACTERS_A_SECOND), 2 * _SAME)
    (tail, in_before), (head, in_after) = _letters(before, len(before) - reach, len(before)), _letters(after, 0, reach)
    first, second, size = SequenceMatcher(None, tail, head, autojunk=False).find_longest_match()
    at_seam = first + size == len(tail) or not second
    if size < (_SAME_AT_SEAM if at_seam else _SAME):
        # A few letters that end one text and start the other are a short word, and no chance.
        size = max((count for count in range(2, _SAME) if tail[-count:] == head[:count]), default=0)
        first, second = len(tail) - size, 0
    if not size or first < 0:
        return len(before), 0
    pairs = [(in_before[first + n], in_after[second + n]) for n in range(size)]
    starts = [(a - 1, b - 1) for a, b in pairs if a and b and before[a - 1] == after[b - 1] == " "]
    return (starts or pairs)[len(starts or pairs) // 2]


def join_segments(windows: Iterable[tuple[float, Sequence[Segment]]]) -> Iterator[Segment]:
    """Yield the segments of windows, each given with the seconds that it shares with the one before."""
    before: Sequence[Segment] = ()
    for shared, own in windows:
        after = own
        if shared:
            end, start = _meeting_point(text_of(before), whole := text_of(own), shared)
            before, after = _cut_text(before, 0, end), _cut_text(own, start, len(whole))
        yield from before
        before = after
    yield from before


class Frames(NamedTuple):
    """What a CTC model has heard in one window."""

    start: float
    seconds: float
    # The best class of each frame.
    classes: Array

    @property
    def times(self) -> Array:
        """Of each frame's middle."""
        return np.asarray(self.start + (np.arange(len(self.classes)) + 0.5) * self.seconds / len(self.classes))


def _seam(before: Frames, after: Frames, blank: int) -> float:
    """Return the time to pass from one window to the next: near their overlap's middle, and far from any token."""
    end = before.start + before.seconds
    places = np.linspace(after.start, end, 201)[50:151]
    tokens = np.concatenate([each.times[each.classes != blank] for each in (before, after)])
    return float(places[np.abs(places[:, None] - tokens).min(axis=1, initial=end).argmax()])


def join_frames(windows: Iterable[Frames], blank: int) -> Iterator[tuple[float, float, int]]:
    """Yield the start, the end and the class of each token: a run of frames of one class that is not the blank."""
    rest = iter(windows)
    before, since = next(rest), -np.inf
    while True:
        after = next(rest, None)
        until = np.inf if after is None else max(_seam(before, after, blank), since)
        kept = (before.times >= since) & (before.times < until)
        classes, times, half = before.classes[kept], before.times[kept], before.seconds / len(before.classes) / 2
        edges = np.flatnonzero(np.diff(classes, prepend=-1, append=-1)).tolist()
        for first, last in pairwise(edges):
            if classes[first] != blank:
                yield float(times[first] - half), float(times[last - 1] + half), int(classes[first])
        if after is None:
            return
        before, since = after, until
