"""Predicts the shapes of a model's tensors for a new batch, from how they have followed the inputs' so far."""

from calibration.graphs.graph import Feed

Shapes = dict[str, list[int]]


def _input_sizes(feed: Feed) -> list[int]:
    return [size for array in feed.values() for size in (*array.shape, array.size)]


class ShapePredictor:
    """Each axis keeps the explanations that have held: that it is constant, or equals one of the inputs' sizes."""

    def __init__(self) -> None:
        self._first: Shapes = {}
        # By tensor and axis: places in `_input_sizes`, and -1 for the axis's first size.
        self._sources: dict[str, list[list[int]]] = {}

    def learn(self, feed: Feed, shapes: Shapes) -> None:
        sizes = _input_sizes(feed)
        self._first = self._first or shapes
        for name, first in self._first.items():
            sources = self._sources.get(name) or [list(range(-1, len(sizes)))] * len(first)
            # An axis that is gone has no explanation.
            shape = shapes[name] if len(shapes[name]) == len(first) else [-1] * len(first)
            self._sources[name] = [
                [place for place in places if [*sizes, constant][place] == size]
                for places, constant, size in zip(sources, first, shape, strict=True)
            ]

    def predict(self, feed: Feed) -> Shapes | None:
        """Return the shapes, unless some axis has no explanation, or several that disagree."""
        sizes, found = _input_sizes(feed), {}
        for name, first in self._first.items():
            axes = zip(self._sources[name], first, strict=True)
            guesses = [{sizes[place] if place >= 0 else constant for place in places} for places, constant in axes]
            if any(len(guess) != 1 for guess in guesses):
                return None
            found[name] = [size for (size,) in guesses]
        return found or None
