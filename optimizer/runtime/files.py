"""Text as people save it, and file names that come from elsewhere."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from optimizer.runtime import InputError

# In a folder that a step wrote: its description. A release has that in its manifest.
META = "artifact.json"


def is_inside(name: str) -> bool:
    """Whether a name from elsewhere stays below the folder that it is joined to, on any system."""
    return not re.search(r"^[/\\]|^[a-zA-Z]:|(^|[/\\])\.\.([/\\]|$)", name)


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from error


def decode_text(content: bytes, path: Path | str) -> str:
    """Return UTF-8 or UTF-16 bytes as text, with Unix line endings. `path` is for errors."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from error
    text = re.sub(r"\r\n?", "\n", text)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}:{line}: this line holds a NUL byte, so it is not text. Save the file as UTF-8.")
    return text


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number."""
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def has_surrogate(text: str) -> bool:
    return bool(re.search(r"[\ud800-\udfff]", text))
