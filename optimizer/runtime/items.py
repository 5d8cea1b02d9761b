"""The items that a caller gives, with their places, and the files that hold arrays."""

import io
import json
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

from optimizer.runtime import InputError, Signature, np

ARRAY_FILES = frozenset({".npy", ".npz"})


class Item(NamedTuple):
    value: Any
    # What an error calls it, such as `items[3]` or `queries.txt:4`.
    place: str

    @property
    def size(self) -> int:
        """About the bytes that it holds."""
        value = self.value
        if isinstance(value, str | bytes):
            return len(value)
        return 4 * value.width * value.height if hasattr(value, "getbands") else getattr(value, "nbytes", 0)

    def blamed(self, error: InputError) -> InputError:
        """Return the error, with the item's place and the start of its text."""
        name, value = self.place, self.value
        if isinstance(value, os.PathLike) and os.fspath(value) != name:
            name += f" ({os.fspath(value)!r})"
        elif isinstance(value, str | list | tuple):
            shortened = reprlib.Repr()
            shortened.maxstring, shortened.maxlevel = 80, 2
            name += f" ({shortened.repr(value)})"
        return InputError(f"{name}: {error}")


def _snapshot(value: Any) -> Any:
    """Return what stays as it is when its source goes on, and fills the same buffer or closes the file."""
    if isinstance(value, str | bytes | os.PathLike):
        return value
    if isinstance(value, list | tuple):
        return [part if isinstance(part, float | int) else _snapshot(part) for part in value]
    if isinstance(value, Mapping):
        return {key: _snapshot(part) for key, part in value.items()}
    if isinstance(value, np.ndarray | bytearray | memoryview):
        return value.copy() if isinstance(value, np.ndarray) else bytes(value)
    # What cannot be read here is refused, in its place, when it is read again.
    with suppress(OSError, ValueError, SyntaxError):
        if hasattr(value, "read"):
            if value.seekable():
                value.seek(0)
            return value.read()
        if hasattr(value, "getbands") and not getattr(value, "is_animated", False):
            value.load()
            # A copy would forget the depth that its file states.
            return value if value.mode.startswith("I") and value.format else value.copy()
    return value


def number_items(items: Iterable[Any], inputs: Signature) -> Iterator[Item]:
    """Return them with their places. One item in place of a list is refused, since its letters or rows are none."""
    single = not isinstance(items, Iterable) or isinstance(items, str | bytes | Mapping | Set)
    if isinstance(items, np.ndarray) and items.dtype.kind not in "UO":
        single = items.ndim < len(inputs[0].shape or "?")
    if hasattr(items, "columns"):
        raise InputError("`predict` takes a list of items, not a table. Give one column, or a list of its rows.")
    if single:
        raise InputError(f"`predict` takes a list of items, not a {type(items).__name__}. Write `predict([item])`.")
    values = items if isinstance(items, list | tuple | np.ndarray) else map(_snapshot, items)
    return (Item(value, f"items[{number}]") for number, value in enumerate(values))


def is_array_file(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and os.fspath(value)[-4:].lower() in ARRAY_FILES


def read_arrays(value: Any, inputs: Signature) -> Any:
    """Return the arrays that a file's path or bytes, or a text of JSON, stand for. Anything else stays as it is."""
    if isinstance(value, bytes) or is_array_file(value):
        try:
            with io.BytesIO(value) if isinstance(value, bytes) else Path(value).open("rb") as file:
                found = np.load(file)
                return found if isinstance(found, np.ndarray) else dict(found)
        except (OSError, ValueError, EOFError, BadZipFile) as error:
            raise InputError(f"this cannot be read as arrays ({error}). Write it with `numpy.save`.") from error
    try:
        return json.loads(os.fspath(value)) if isinstance(value, str | os.PathLike) else value
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"this release takes arrays for {', '.join(map(str, inputs))}. Give an array, .npy, .npz or JSON. "
            "For raw items, build it with a data set of them."
        ) from error
