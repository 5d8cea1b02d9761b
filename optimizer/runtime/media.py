"""The items in a folder, a video or a document of several pages, one at a time."""

import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from optimizer.runtime import Array, InputError, np, packages
from optimizer.runtime.preprocess import image_files

AUDIO = frozenset({".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".aif"})
VIDEOS = frozenset({".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".flv", ".mts"})
PDF = ".pdf"
# A page is drawn at 200 dots an inch, from PDF's 72.
_PDF_ZOOM = 200 / 72


def walk(
    folder: Path, suffixes: Collection[str], passed_over: Callable[[Path], None], without: Path | None
) -> Iterator[Path]:
    """Yield a folder's files by name, and then its folders' own, but for hidden ones and the folder `without`."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: cannot be listed ({error.strerror}).") from error

    visited = {os.path.realpath(without)} if without else set()
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(root)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        for path in (Path(root, name) for name in sorted(names) if not name.startswith(".")):
            if path.suffix.lower() in suffixes:
                yield path
            else:
                passed_over(path)


def has_frames(path: Path) -> bool:
    """Whether it is a video, or a document that may have several pages."""
    if (suffix := path.suffix.lower()) in (".jpg", ".jpeg") or not os.path.isfile(path):  # noqa: PTH113  Any name is no error to it.
        return False
    if suffix in (*VIDEOS, PDF):
        return True
    try:
        with image_files.open_image(path) as image:
            return image_files.has_several_pages(image)
    except InputError:
        return False


def _video_frames(path: Path) -> Iterator[Array]:
    packages.require(["av"], "a video")
    import av

    try:
        # A file may be a playlist of others, which are not to be fetched.
        with av.open(f"file:{path.absolute()}", options={"protocol_whitelist": "file"}) as video:
            if not video.streams.video:
                raise InputError("it holds no pictures. Give a video.")
            (stream := video.streams.video[0]).thread_type = "SLICE"
            for frame in video.decode(stream):
                yield np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
    except av.FFmpegError as error:
        raise InputError(f"it cannot be read as a video ({error.strerror}). Repair or remove it.") from error


def _pdf_pages(path: Path) -> Iterator[Array]:
    packages.require(["pypdfium2"], "a PDF")
    import pypdfium2

    try:
        with pypdfium2.PdfDocument(path) as document:
            document.init_forms()
            for page in document:
                if page.get_width() * page.get_height() * _PDF_ZOOM**2 > image_files.MAX_PIXELS:
                    raise InputError(f"a page has over {image_files.MAX_PIXELS:,} pixels. Give it as a smaller image.")
                yield np.asarray(page.render(_PDF_ZOOM).to_pil().convert("RGB"))
                page.close()
    except pypdfium2.PdfiumError as error:
        raise InputError(f"it cannot be read as a PDF ({error}). Repair or remove it.") from error


def _image_pages(path: Path, *, keeps_levels: bool) -> Iterator[Any]:
    from PIL import ImageOps

    with image_files.open_image(path) as image:
        for page in image_files.pages(image):
            yield ImageOps.exif_transpose(page) if keeps_levels else image_files.upright(page, "RGB", None, "the page")


def frames(path: Path, *, keeps_levels: bool) -> Iterator[Any]:
    """Yield each upright frame or page as an item, and last an InputError if the rest cannot be read.

    With `keeps_levels`, the pages of a deep image keep their values, for the preprocessing's `pixel_range`.
    """
    try:
        if (suffix := path.suffix.lower()) == PDF:
            yield from _pdf_pages(path)
        else:
            yield from _video_frames(path) if suffix in VIDEOS else _image_pages(path, keeps_levels=keeps_levels)
    except InputError as error:
        yield error
