"""The samples that `part` and `limit` choose. Those of one query or one group stay together."""

from collections.abc import Hashable, Iterable, Sequence

from optimizer.runtime import Array, InputError, np

# A text that more of the pairs share than one in so many is a template, and no query.
_FEWEST_QUERIES = 5


def _numbered(names: Iterable[Hashable]) -> Array:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(name, len(numbers)) for name in names], int)


def find_queries(pairs: Sequence[tuple[str, str]]) -> Array | None:
    """Return the number of each pair's query: of the two texts, the one that repeats most. None if neither does."""
    columns = (_numbered(texts) for texts in zip(*pairs, strict=True))
    repeated = (numbers for numbers in columns if 1 < np.bincount(numbers).max() <= len(pairs) / _FEWEST_QUERIES)
    return min(repeated, key=np.max, default=None)


def _joined(groups: Array, queries: Array) -> Array:
    """Return the units that keep both whole. Where that leaves one with most samples, the queries alone."""
    owners = groups.copy()
    while True:
        before = owners
        for units in (queries, groups):
            np.minimum.at(lowest := np.full(units.max() + 1, len(owners)), units, owners)
            owners = lowest[units]
        if np.array_equal(before, owners):
            return _numbered(owners) if 2 * np.bincount(owners).max() <= len(owners) else queries


def _shuffled(units: Array, seed: int) -> tuple[Array, Array]:
    """Return the units in a seeded order, and the size of each."""
    order = np.random.default_rng(seed).permutation(len(sizes := np.bincount(units)))
    return order[sizes[order] > 0], sizes


def _part(units: Array, part: tuple[float, float], seed: int) -> Array:
    (start, end), (order, sizes) = (round(share * len(units)) for share in part), _shuffled(units, seed)
    middles = sizes[order].cumsum() - sizes[order] // 2 - 1
    rows = np.flatnonzero(np.isin(units, order[(start <= middles) & (middles < end)]))
    if 2 * len(rows) < end - start:
        raise InputError(
            f"`part` asks for {end - start} samples, and gets {len(rows)} if it keeps each of the {len(sizes)} groups "
            "or queries whole. Widen it, change `seed`, or divide the data yourself."
        )
    return rows


def _whole_units(units: Array, limit: int, seed: int) -> Array:
    """Return which samples are of the units that fit into `limit`, or of the smallest if none does."""
    order, sizes = _shuffled(units, seed)
    fitting = order[sizes[order] <= max(limit, sizes[order].min())]
    return np.isin(units, fitting[: max((sizes[fitting].cumsum() <= limit).sum(), 1)])


def choose_rows(
    count: int,
    part: tuple[float, float] | None,
    limit: int | None,
    seed: int,
    labels: Array | None,
    groups: Sequence[str] | None,
    queries: Array | None,
) -> Array:
    """Return the indices to use, of `count` samples. Where none need stay together, `limit` is stratified."""
    rows = np.arange(count)
    units = rows if queries is None else queries
    if groups:
        units = _numbered(groups) if queries is None else _joined(_numbered(groups), queries)
    if part is not None:
        rows = _part(units, part, seed)
    if limit is None or limit >= len(rows):
        return rows
    # Groups such as languages are too large for a limit to keep whole.
    if units.max() + 1 < count and limit / 2 <= (kept := _whole_units(units[rows], limit, seed)).sum() <= limit:
        return np.asarray(rows[kept])
    if queries is not None:
        return np.asarray(rows[_whole_units(queries[rows], limit, seed)])
    edges = np.arange(limit + 1) * len(rows) // limit
    ranked = rows if labels is None or labels.ndim != 1 else rows[np.argsort(labels[rows], kind="stable")]
    return np.sort(ranked[np.random.default_rng(seed).integers(edges[:-1], edges[1:])])
