"""Entities from a sequence of tags, as a tagger gives them and as a corpus lists them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

TAG = re.compile(r"O|[BIESLU][-_]\S+")


class EntityRun(NamedTuple):
    """Tags `first` to `last`, inclusive, which make one entity."""

    first: int
    last: int
    label: str


def entity_runs(tags: Sequence[str]) -> list[EntityRun]:
    """Return the entities among tags in IOB1, IOB2, BIOES or BILOU, or with no prefix or no type."""
    runs: list[EntityRun] = []
    is_open = False
    for index, tag in enumerate(tags):
        prefix, label = (
            (tag[0], tag[2:]) if TAG.fullmatch(tag) else (tag, "entity") if tag in ("B", "I") else ("I", tag)
        )
        if prefix in "IEL" and is_open and runs[-1].label == label:
            runs[-1] = EntityRun(runs[-1].first, index, label)
        elif prefix != "O":
            runs.append(EntityRun(index, index, label))
        is_open = prefix in "BI"
    return runs
