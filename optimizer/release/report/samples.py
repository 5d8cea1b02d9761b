"""The samples that changed most, worked out for `templates/samples.html`: reference beside engine."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from pydantic import ValidationError

from optimizer.core.storage.records import Record
from optimizer.evaluation.views import View

_MAX_PICTURES = 6
_SIDES = ("reference", "engine")


class Picture(Record):
    width: int
    height: int
    jpeg: str


class TextSpan(NamedTuple):
    text: str
    label: str = ""
    # The other side does not have it.
    differs: bool = False


class SampleSide(NamedTuple):
    view: View
    pieces: list[TextSpan]


class SamplePair(NamedTuple):
    title: str
    picture: Picture | None
    reference: SampleSide
    engine: SampleSide


def _with_spans(view: View, other: View) -> list[TextSpan]:
    pieces, done = [], 0
    for span in view.spans:
        inside = TextSpan(view.text[span["start"] : span["end"]], span["label"], span not in other.spans)
        pieces += [TextSpan(view.text[done : span["start"]]), inside]
        done = span["end"]
    return [*pieces, TextSpan(view.text[done:])]


def _sides(reference: View, engine: View) -> tuple[SampleSide, SampleSide]:
    if reference.spans or engine.spans:
        return SampleSide(reference, _with_spans(reference, engine)), SampleSide(engine, _with_spans(engine, reference))
    before, after = (re.findall(r"\S+|\s+", view.text) for view in (reference, engine))
    edits = SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    return (
        SampleSide(reference, [TextSpan("".join(before[a:b]), differs=kind != "equal") for kind, a, b, _, _ in edits]),
        SampleSide(engine, [TextSpan("".join(after[a:b]), differs=kind != "equal") for kind, _, _, a, b in edits]),
    )


def pairs(changed: Sequence[Mapping[str, Any]]) -> list[SamplePair]:
    """Return the samples that can be drawn. A gate may have written anything here, so other records are skipped."""
    found = []
    for sample in (sample for sample in changed if sample.keys() & {"views", "picture"}):
        classes = {side: {"text": f"class {sample[side]}" if side in sample else ""} for side in _SIDES}
        with suppress(ValidationError, KeyError, TypeError):
            picture = Picture.model_validate(sample["picture"]) if "picture" in sample else None
            views = (View.model_validate(sample.get("views", classes)[side]) for side in classes)
            found.append(SamplePair(str(sample.get("name", sample["index"])), picture, *_sides(*views)))
    drawn = [pair for pair in found if pair.picture][:_MAX_PICTURES]
    return drawn or [pair for pair in found if pair.reference.view.text or pair.engine.view.text]
