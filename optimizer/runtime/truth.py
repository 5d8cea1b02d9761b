"""The true things in one image, from a data set's annotations."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from optimizer.runtime import Array, np
from optimizer.runtime.preprocess.images import same_proportions


class Truth(NamedTuple):
    # Each is x, y, width, height, class and whether it is a crowd or unreadable, in the image's own pixels.
    rows: Array
    # Each one's `polygons`, `runs`, `keypoints`, `area` or `text`, as they were annotated.
    shapes: list[dict[str, Any]]
    # The image's height and width, and what brings the shapes' x and y to its pixels.
    size: Sequence[int] = ()
    zoom: Sequence[float] = (1, 1)

    @classmethod
    def read(cls, true: Mapping[str, Any], size: Sequence[float] = ()) -> Self:
        """Read an image's annotations. Without its `size`, they must be in its pixels."""
        rows, stated, zoom = np.reshape(true["rows"], (-1, 6)).astype(float), true["size"] or (1, 1), np.ones(2)
        if true["shares"] or (true["size"] and same_proportions(size, stated)):
            zoom = np.divide(size, stated)[::-1]
            rows[:, :4] *= np.tile(zoom, 2)
        return cls(rows, true.get("shapes") or [{}] * len(rows), list(map(int, size)), zoom.tolist())

    @property
    def crowds(self) -> Array:
        return np.asarray(self.rows[:, 5] != 0)

    @property
    def corners(self) -> Array:
        return np.concatenate([self.rows[:, :2], self.rows[:, :2] + self.rows[:, 2:4]], axis=1)

    def of_classes(self, classes: Sequence[float]) -> Self:
        """Return it with these classes, and without the things whose class is negative."""
        rows, kept = self.rows.copy(), np.flatnonzero(np.array(classes) >= 0)
        rows[:, 4] = classes
        return self._replace(rows=rows[kept], shapes=[self.shapes[row] for row in kept])

    def polygons(self, row: int) -> list[Array]:
        return [np.reshape(each, (-1, 2)) * self.zoom for each in self.shapes[row].get("polygons", ())]

    def outlines(self) -> list[Array]:
        """Return each thing's one polygon, or else its box as one."""
        boxes = self.corners[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
        return [own[0] if len(own := self.polygons(row)) == 1 else box for row, box in enumerate(boxes)]
