"""What a request may give as an item. The runtime takes a text for a file's name, so no such text may reach it."""

from __future__ import annotations

import base64
import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from math import prod
from typing import TYPE_CHECKING, Any

from optimizer.runtime import InputError
from optimizer.runtime.predictor import Predictor
from optimizer.runtime.preprocess.image_files import has_several_pages
from optimizer.runtime.preprocess.images import ImagePreprocessor, image_input
from optimizer.runtime.profiles import narrow_inputs
from optimizer.runtime.speech.recordings import Recording
from optimizer.server import Limits

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows more, and reads some of those by starting another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "PPM")
_NO_IMAGE = f"it is no image. Send the content of a {', '.join(_FORMATS)} file, and not its name."


def item_from(value: Any, kind: str, place: str) -> Any:
    """Return the item that a request's value stands for. Unless the release takes text, a text is a file in base64."""
    if kind == "text" or not isinstance(value, str):
        return value
    try:
        encoded = value.partition(";base64,")[2] if value.startswith("data:") else value
        return base64.b64decode(encoded.replace("\n", ""), validate=True)
    except ValueError as error:
        raise InputError(
            f"{place} is not base64. The server opens no path or URL: send the file's content, as the body, "
            "in base64, or as a data: URL."
        ) from error


@contextmanager
def _open_image(content: bytes) -> Iterator[Image]:
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            yield image
    except InputError:
        raise
    except UnidentifiedImageError as error:
        raise InputError(_NO_IMAGE) from error
    except Exception as error:
        raise InputError(f"it cannot be read as an image ({error}). Repair or shrink it.") from error


def _extent(value: Any) -> tuple[int, int]:
    """Return how many values some JSON holds, and the length of its longest text."""
    level: list[Any] = [[value]]
    count = longest = 0
    while level:
        values = list(chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level))
        count, kinds = count + len(values), set(map(type, values))
        if str in kinds:
            longest = max(longest, *(len(each) for each in values if isinstance(each, str)))
        level = [each for each in values if isinstance(each, list | dict)] if kinds & {list, dict} else []
    return count, longest


class SizeCheck:
    """Refuses an item that would unpack to more than the limits, before it is read."""

    def __init__(self, predictor: Predictor, limits: Limits) -> None:
        self._predictor, self._limits = predictor, limits
        self._image = image_input(narrow_inputs(predictor.inputs, predictor.profiles))

    def _check_image(self, preprocessor: ImagePreprocessor, content: Any) -> None:
        if not isinstance(content, bytes):
            raise InputError(_NO_IMAGE)
        with _open_image(content) as image:
            size = image.height, image.width
            # A thin image grows when its short side is resized.
            resized = preprocessor.target_size(*size, self._image) if self._image and min(size) else size
            if max(prod(size), prod(resized)) > (most := self._limits.pixels):
                problem = f"it has over {most:,} pixels, as it is or once it is resized"
                raise InputError(f"{problem}. Shrink or crop it, or raise the server's --max-pixels.")
            if has_several_pages(image):
                raise InputError("it has several pages or frames. Send each as an item of its own.")

    def _check_sound(self, value: Any) -> None:
        # What is no sound at all is refused when it is read.
        with suppress(TypeError, ValueError):
            if (seconds := Recording(value, 16_000).seconds) > (most := self._limits.seconds):
                problem = f"it lasts {seconds:,.0f} s, and the limit is {most:,}"
                raise InputError(f"{problem}. Cut it, or raise the server's --max-seconds.")

    def _check_bytes(self, size: int) -> None:
        if size > (most := self._limits.body):
            raise InputError(f"it unpacks to over {most:,} bytes. Send less, or raise the server's --max-body.")

    def __call__(self, value: Any) -> None:
        preprocessor = self._predictor.choose_preprocessor(value)
        if preprocessor.kind != "text" and isinstance(value, list | dict):
            # In an array of texts, each value takes as much room as the longest.
            self._check_bytes(prod(_extent(value)))
        if preprocessor.kind == "audio":
            self._check_sound(value)
        elif isinstance(preprocessor, ImagePreprocessor):
            self._check_image(preprocessor, value)
        elif preprocessor.kind == "arrays" and isinstance(value, bytes):
            with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(value)) as archive:
                self._check_bytes(sum(member.file_size for member in archive.infolist()))
