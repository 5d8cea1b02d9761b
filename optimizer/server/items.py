"""What a request may give as an item. The runtime takes a text for a file's name, so no such text may reach it."""

import base64
import io
import zipfile
from contextlib import suppress
from typing import Any

from optimizer.runtime import InputError
from optimizer.runtime.predictor import Predictor
from optimizer.runtime.speech.recordings import Recording
from optimizer.server import Limits

# Pillow knows more, and reads some of those by starting another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "PPM")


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


def _check_image(content: bytes, limits: Limits) -> None:
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            fits = image.width * image.height <= limits.pixels
    except Image.DecompressionBombError:
        fits = False
    except UnidentifiedImageError as error:
        raise InputError(
            f"it is no image. Send the content of a {', '.join(_FORMATS)} file, and not its name."
        ) from error
    except Exception as error:
        raise InputError(f"it cannot be read as an image ({error}). Repair it.") from error
    if not fits:
        raise InputError(f"it has over {limits.pixels:,} pixels. Shrink it, or raise the server's --max-pixels.")


def _check_sound(value: Any, limits: Limits) -> None:
    # What is no sound at all is refused when it is read.
    with suppress(TypeError, ValueError):
        if (seconds := Recording(value, 16_000).seconds) > limits.seconds:
            raise InputError(
                f"it lasts {seconds:,.0f} s, and the limit is {limits.seconds:,}. "
                "Cut it, or raise the server's --max-seconds."
            )


def _check_archive(content: bytes, limits: Limits) -> None:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > limits.body:
            raise InputError(f"it unpacks to over {limits.body:,} bytes. Send less, or raise the server's --max-body.")


def check_size(predictor: Predictor, limits: Limits, value: Any) -> None:
    """Refuse an item that would unpack to more than the limits, by what its header states."""
    kind = predictor.choose_preprocessor(value).kind
    if kind == "audio":
        _check_sound(value, limits)
    elif kind == "images" and isinstance(value, bytes):
        _check_image(value, limits)
    elif kind == "arrays" and isinstance(value, bytes):
        _check_archive(value, limits)
