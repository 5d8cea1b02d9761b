"""The samples that changed most, worked out for `templates/samples.html`: reference beside engine."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from pydantic import ValidationError

from optimizer.core.storage.records import Record
from optimizer.evaluation.views import View

_PICTURES = 6


class Picture(Record):
    width: int
    height: int
    jpeg: str


class Piece(NamedTuple):
    text: str
    label: str = ""
    # The other side does not have it.
    differs: bool = False


class Side(NamedTuple):
    view: View
    pieces: list[Piece]


class Pair(NamedTuple):
    title: str
    picture: Picture | None
    reference: Side
    engine: Side


def _with_spans(view: View, other: View) -> list[Piece]:
    pieces, done = [], 0
    for span in view.spans:
        inside = Piece(view.text[span["start"] : span["end"]], span["label"], span not in other.spans)
        pieces += [Piece(view.text[done : span["start"]]), inside]
        done = span["end"]
    return [*pieces, Piece(view.text[done:])]


def _sides(reference: View, engine: View) -> tuple[Side, Side]:
    if reference.spans or engine.spans:
        return Side(reference, _with_spans(reference, engine)), Side(engine, _with_spans(engine, reference))
    before, after = (re.findall(r"\S+|\s+", view.text) for view in (reference, engine))
    edits = SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    return (
        Side(reference, [Piece("".join(before[a:b]), differs=kind != "equal") for kind, a, b, _, _ in edits]),
        Side(engine, [Piece("".join(after[a:b]), differs=kind != "equal") for kind, _, _, a, b in edits]),
    )


def pairs(changed: Sequence[Mapping[str, Any]]) -> list[Pair]:
    """Of those that can be drawn. A gate may have written anything here, so other records are passed over."""
    found = []
    for sample in (sample for sample in changed if sample.keys() & {"views", "picture"}):
        classes = {
            side: {"text": f"class {sample[side]}" if side in sample else ""} for side in ("reference", "engine")
        }
        with suppress(ValidationError, KeyError, TypeError):
            picture = Picture.model_validate(sample["picture"]) if "picture" in sample else None
            views = (View.model_validate(sample.get("views", classes)[side]) for side in classes)
            found.append(Pair(str(sample.get("name", sample["index"])), picture, *_sides(*views)))
    drawn = [pair for pair in found if pair.picture][:_PICTURES]
    return drawn or [pair for pair in found if pair.reference.view.text or pair.engine.view.text]
