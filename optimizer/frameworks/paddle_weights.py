"""Notices a `.pdiparams` file that was cut short. Paddle and its converter both read past the end, and may agree."""

from __future__ import annotations

import struct
from math import prod
from pathlib import Path
from typing import BinaryIO

from optimizer.runtime.errors import InputError

# Bytes an element, by Paddle's number for the type.
_SIZES = {0: 1, 1: 2, 2: 4, 3: 8, 4: 2, 5: 4, 6: 8, 20: 1, 21: 1, 22: 2}
_TYPE_TAG, _DIMENSION_TAG = 8, 16


def _varints(encoded: bytes) -> list[int]:
    numbers, number, shift = [], 0, 0
    for byte in encoded:
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            numbers.append(number)
            number = shift = 0
    return numbers


def _read(file: BinaryIO, count: int) -> bytes:
    if len(data := file.read(count)) < count:
        raise EOFError
    return data


def _tensor_bytes(file: BinaryIO) -> int | None:
    """Reads one tensor's header, and gives the size of what follows. None for a layout that is not known here."""
    version, levels, inner_version, length = struct.unpack("<IQII", _read(file, 20))
    if version or levels or inner_version:
        return None
    fields = _varints(_read(file, length))
    tags, values = fields[::2], fields[1::2]
    if not values or tags != [_TYPE_TAG, *[_DIMENSION_TAG] * (len(values) - 1)] or values[0] not in _SIZES:
        return None
    return _SIZES[values[0]] * prod(values[1:])


def refuse_truncated(path: Path) -> None:
    end = path.stat().st_size
    try:
        with path.open("rb") as file:
            while file.tell() < end and (size := _tensor_bytes(file)) is not None:
                if file.tell() + size > end:
                    raise EOFError
                file.seek(size, 1)
    except EOFError:
        raise InputError(f"{path} is cut short: it ends inside a tensor. Copy it again.") from None
