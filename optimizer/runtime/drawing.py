"""Draws a result on its picture. The form of the result's JSON says how, so a task needs no code for this."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from optimizer.runtime import np
from optimizer.runtime.errors import printable
from optimizer.runtime.masks import from_run_lengths

if TYPE_CHECKING:
    from PIL.Image import Image

_OPACITY = 130


def _color(label: str) -> tuple[int, ...]:
    from PIL import ImageColor

    return ImageColor.getrgb(f"hsv({zlib.crc32(label.encode()) % 360},100%,100%)")


def caption_of(entry: Mapping[str, Any]) -> str:
    """Return a thing's class and score, and then the later stages' texts, or else their best classes."""
    texts = [result for key, result in entry.items() if key != "label" and isinstance(result, str)]
    ranked = (result[0] for result in entry.values() if isinstance(result, list) and result)
    classes = [best["label"] for best in ranked if isinstance(best, dict) and "label" in best]
    own = (
        [entry["label"], *([] if entry.get("score") is None else [f"{entry['score']:.2f}"])] if "label" in entry else []
    )
    return ": ".join(filter(None, [" ".join(own), ", ".join(texts or classes)]))


def outline_of(entry: Mapping[str, Any]) -> list[tuple[float, float]]:
    """Return the corners of a thing's polygon, or else of its box. There are none if it has no place."""
    if "polygon" not in entry and len(box := entry.get("box", ())) == 4:
        entry = {"polygon": [box[:2], (box[2], box[1]), box[2:], (box[0], box[3])]}
    corners = [(x, y) for x, y in entry.get("polygon", ())]
    return [] if any(None in corner for corner in corners) else corners


def seen_points(entry: Mapping[str, Any]) -> list[tuple[float, float]]:
    return [
        (x, y) for x, y, *score in entry.get("keypoints", ()) if None not in (x, y, *score) and min([1, *score]) >= 0.5
    ]


def overlay(segments: Sequence[Mapping[str, Any]]) -> Image:
    """Return masks in run lengths as a clear image, with a colour for each label but the background."""
    from PIL import Image

    height, width = segments[0]["mask"]["size"]
    pixels = np.zeros((height, width, 4), np.uint8)
    for segment in (each for each in segments if "box" in each or each["label"] not in ("0", "background")):
        pixels[from_run_lengths(segment["mask"])] = *_color(segment["label"]), _OPACITY
    return Image.fromarray(pixels)


def draw(picture: Image, result: Any) -> Image:
    """Return a copy with the result's masks, outlines, points and labels. Of a classifier's, the best is written."""
    from PIL import ImageDraw, ImageFont

    entries = [each for each in result if isinstance(each, dict)] if isinstance(result, list) else []
    picture, unit = picture.convert("RGB"), max(round(max(picture.size) / 400), 1)
    if masks := [each for each in entries if "mask" in each and "label" in each]:
        layer = overlay(masks).resize(picture.size)
        picture.paste(layer, mask=layer)
    canvas, font = ImageDraw.Draw(picture), ImageFont.load_default(6 + 5 * unit)

    def caption(entry: Mapping[str, Any], x: float, y: float) -> None:
        if text := printable(caption_of(entry)):
            canvas.rectangle(
                canvas.textbbox((x, y), text, font),
                tuple((level + 255) // 2 for level in _color(entry.get("label", ""))),
            )
            canvas.text((x, y), text, "black", font)

    things = list(filter(outline_of, entries))
    # The best is drawn last, on top.
    for entry in reversed(things):
        corners, color = outline_of(entry), _color(entry.get("label", ""))
        canvas.polygon(corners, outline=color, width=unit + 1)
        for point in seen_points(entry):
            canvas.circle(point, unit + 2, color, "black")
        left, top = map(min, zip(*corners, strict=True))
        caption(entry, max(left, 0), max(top - 8 - 5 * unit, 0))
    whole = [{"label": result}] if isinstance(result, str) else masks or entries[:1]
    for line, entry in enumerate([] if things else whole):
        caption(entry, unit, line * (8 + 6 * unit))
    return picture
