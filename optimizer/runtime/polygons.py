"""Areas and overlaps of polygons, each of which is rows of x and y."""

from collections.abc import Sequence

from optimizer.runtime import Array, np
from optimizer.runtime.boxes import overlaps

_Points = list[list[float]]


def _signed_area(points: _Points) -> float:
    return sum(x * v - y * u for (x, y), (u, v) in zip(points, points[1:] + points[:1], strict=True)) / 2


def area(polygon: Array) -> float:
    return abs(_signed_area(polygon.tolist()))


def bounds(polygons: Sequence[Array] | Array) -> Array:
    """Return the x1, y1, x2, y2 of each."""
    return np.array([[*each.min(axis=0), *each.max(axis=0)] for each in polygons], float).reshape(-1, 4)


def of_box(corners: Sequence[float]) -> Array:
    left, top, right, bottom = corners
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]], float)


def clockwise(corners: Array) -> Array:
    """Return four corners from the top left."""
    across = corners[np.argsort(corners[:, 0], kind="stable")].reshape(2, 2, 2)
    left, right = (pair[np.argsort(pair[:, 1], kind="stable")] for pair in across)
    return np.array([left[0], right[0], right[1], left[1]])


def sides(corners: Array) -> tuple[int, int]:
    """Return the width and the height in whole pixels, given four corners from the top left."""
    lengths = np.linalg.norm(corners - np.roll(corners, -1, axis=0), axis=1)
    return int(max(*lengths[::2], 1)), int(max(*lengths[1::2], 1))


def _shared_area(convex: _Points, other: _Points) -> float:
    """Cut `other` along each edge of `convex` (Sutherland and Hodgman, 1974)."""
    if not (turn := _signed_area(convex)):
        return 0
    for (x, y), (u, v) in zip(convex, convex[1:] + convex[:1], strict=True):
        depths = [((u - x) * (py - y) - (v - y) * (px - x)) * turn for px, py in other]
        kept = []
        for place, (point, depth) in enumerate(zip(other, depths, strict=True)):
            if depth * (before := depths[place - 1]) < 0:
                share = before / (before - depth)
                kept.append([start + (end - start) * share for start, end in zip(other[place - 1], point, strict=True)])
            kept += [point] * (depth >= 0)
        other = kept
    return abs(_signed_area(other))


def shared_areas(convex: Sequence[Array] | Array, others: Sequence[Array] | Array) -> tuple[Array, Array, Array]:
    """Return the area that each pair shares, and each side's own as a column and a row. `others` may be concave."""
    shared = np.zeros((len(convex), len(others)))
    for row, column in zip(*np.nonzero(overlaps(bounds(convex), bounds(others))), strict=True):
        shared[row, column] = _shared_area(convex[row].tolist(), others[column].tolist())
    own, theirs = (np.maximum(np.array(list(map(area, side)), float), 1e-12) for side in (convex, others))
    return shared, own[:, None], theirs[None]


def ious(convex: Sequence[Array] | Array, others: Sequence[Array] | Array, crowds: Array | bool = False) -> Array:
    """Return each pair's IoU. With a crowd among `others`, it is the share of the first polygon that lies in it."""
    shared, own, theirs = shared_areas(convex, others)
    return np.asarray(shared / (own + np.where(crowds, 0, theirs - shared)))


def pair_up(similarity: Array, least: float = 0.5) -> list[tuple[int, int]]:
    """Return pairs of a row and a column that are so similar, the most similar first. Each is in one at most."""
    rows, columns = np.nonzero(similarity >= least)
    pairs: dict[int, int] = {}
    taken = set()
    for at in np.argsort(-similarity[rows, columns], kind="stable"):
        if (row := int(rows[at])) not in pairs and (column := int(columns[at])) not in taken:
            pairs[row] = column
            taken.add(column)
    return list(pairs.items())


def reading_order(polygons: Sequence[Array] | Array) -> list[int]:
    """Return their indices from the top down, and from the left within a row of text."""
    corners = bounds(polygons)
    middles, heights = corners[:, 1::2].mean(axis=1), corners[:, 3] - corners[:, 1]
    rows: list[list[int]] = []
    for index in np.argsort(middles, kind="stable").tolist():
        row = rows[-1] if rows else []
        shared = np.minimum(corners[row, 2], corners[index, 2]) - np.maximum(corners[row, 0], corners[index, 0])
        narrower = np.minimum(corners[row, 2] - corners[row, 0], corners[index, 2] - corners[index, 0])
        level = row and middles[index] - middles[row[-1]] < min(heights[index], heights[row[-1]]) / 2
        if level and (shared < narrower / 2).all():
            row.append(index)
        else:
            rows.append([index])
    return [index for row in rows for index in sorted(row, key=lambda each: corners[each, 0])]
