"""A result as the report draws it. The form of its JSON says how, so a task needs no code for this."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from optimizer.core.storage.records import Record
from optimizer.data.masks import to_base64_png
from optimizer.runtime.drawing import caption_of, outline_of, overlay, seen_points

_SHOWN_CLASSES, _SHOWN_NUMBERS, _SHOWN_CHARACTERS, _MASK_SIDE = 5, 6, 300, 240


class View(Record):
    """A result as the report draws it."""

    text: str = ""
    # What the model was asked, where `text` does not hold that.
    prompt: str = ""
    # In `text`, each with its `start`, `end` and `label`.
    spans: list[dict[str, Any]] = []
    # In the pixels of the sample's image, each with its `box`, `label` and `score`.
    boxes: list[dict[str, Any]] = []
    # The same for things that are more than a box, each with its `outline`, `points` and `caption`.
    things: list[dict[str, Any]] = []
    # A small PNG in base64, to lay over the whole image. It is clear where there is nothing.
    mask: str | None = None


def _small_overlay(segments: Sequence[Mapping[str, Any]]) -> str:
    from PIL import Image

    image = overlay(segments)
    image.thumbnail((_MASK_SIDE, _MASK_SIDE), Image.Resampling.NEAREST)
    return to_base64_png(image)


def _view_of_things(entries: Sequence[Mapping[str, Any]]) -> View:
    """Lines of text are too many to caption, so their texts follow the picture."""
    lines = "label" not in entries[0]
    things = [
        {"outline": outline_of(each), "points": seen_points(each), "caption": "" if lines else caption_of(each)}
        for each in filter(outline_of, entries)
    ]
    text = " | ".join(filter(None, map(caption_of, entries))) if lines else ""
    return View(things=things, text=text, mask=_small_overlay(entries) if "mask" in entries[0] else None)


def view_of(result: Any, texts: Sequence[str]) -> View:
    """Return the view of what `predict` gives. `texts` are the item's one or two, if it has any."""
    prompt = " | ".join(filter(None, texts))[:_SHOWN_CHARACTERS]
    match result:
        case [{"box": _, "label": _, "score": _, **others}, *_] if not others:
            return View(boxes=result)
        case [{"box": _} | {"polygon": _}, *_]:
            return _view_of_things(result)
        case [{"mask": {"size": _, "counts": _}, "label": str()}, *_]:
            return View(mask=_small_overlay(result))
        case [{"start": _, "end": _, "label": _}, *_] | [] if texts:
            return View(text=texts[0], spans=[{key: each[key] for key in ("start", "end", "label")} for each in result])
        case []:
            return View(boxes=[])
        case [{"label": _, "score": float()}, *_]:
            text = ", ".join(f"{each['label']} {each['score']:.2f}" for each in result[:_SHOWN_CLASSES])
        case [float(), *_]:
            text = ", ".join(f"{number or 0:.4g}" for number in result[:_SHOWN_NUMBERS])
            text += " …" if len(result) > _SHOWN_NUMBERS else ""
        case float():
            text = f"{result:.6g}"
        case str(words) | {"text": str(words)}:
            text = words
        case _:
            text = json.dumps(result)[:_SHOWN_CHARACTERS]
    return View(prompt=prompt, text=text)
