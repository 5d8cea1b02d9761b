"""Draws a result on its picture. The form of the result's JSON says how, so a task needs no code for this."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from optimizer.runtime import np
from optimizer.runtime.errors import printable

if TYPE_CHECKING:
    from PIL.Image import Image

_OPACITY = 130


def _color(label: str) -> tuple[int, ...]:
    from PIL import ImageColor

    return ImageColor.getrgb(f"hsv({zlib.crc32(label.encode()) % 360},100%,100%)")


def overlay(segments: Sequence[Mapping[str, Any]]) -> Image:
    """Return masks in run lengths as a clear image, with a colour for each label but the background."""
    from PIL import Image

    height, width = segments[0]["mask"]["size"]
    pixels = np.zeros((width * height, 4), np.uint8)
    for segment in (each for each in segments if each["label"] not in ("0", "background")):
        counts = segment["mask"]["counts"]
        pixels[np.repeat(np.arange(len(counts)) % 2 == 1, counts)] = *_color(segment["label"]), _OPACITY
    return Image.fromarray(pixels.reshape(width, height, 4).transpose(1, 0, 2))


def draw(picture: Image, result: Any) -> Image:
    """Return a copy with the result's masks, boxes and labels. Of a classifier's classes, the best is written."""
    from PIL import ImageDraw, ImageFont

    entries = (
        [each for each in result if isinstance(each, dict) and "label" in each] if isinstance(result, list) else []
    )
    picture, unit = picture.convert("RGB"), max(round(max(picture.size) / 400), 1)
    if masks := [each for each in entries if "mask" in each]:
        layer = overlay(masks).resize(picture.size)
        picture.paste(layer, mask=layer)
    canvas, font = ImageDraw.Draw(picture), ImageFont.load_default(6 + 5 * unit)

    def caption(entry: Mapping[str, Any], x: float, y: float) -> None:
        text = printable(entry["label"]) + (f" {entry['score']:.2f}" if entry.get("score") is not None else "")
        canvas.rectangle(canvas.textbbox((x, y), text, font), _color(entry["label"]))
        canvas.text((x, y), text, "black", font)

    boxes = [each for each in entries if "box" in each and None not in each["box"]]
    # The best is drawn last, on top.
    for entry in reversed(boxes):
        (left, right), (top, bottom) = sorted(entry["box"][::2]), sorted(entry["box"][1::2])
        canvas.rectangle((left, top, right, bottom), outline=_color(entry["label"]), width=unit + 1)
        caption(entry, max(left, 0), max(top - 8 - 5 * unit, 0))
    for line, entry in enumerate(masks or ([] if boxes else entries[:1])):
        caption(entry, unit, line * (8 + 6 * unit))
    return picture
