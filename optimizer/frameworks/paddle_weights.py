"""Notices a `.pdiparams` file that was cut short. Paddle and its converter both read past the end, and may agree."""

import struct
from math import prod
from pathlib import Path
from typing import BinaryIO

from optimizer.runtime import InputError

# Bytes an element, by Paddle's number for the type.
_SIZES = {0: 1, 1: 2, 2: 4, 3: 8, 4: 2, 5: 4, 6: 8, 20: 1, 21: 1, 22: 2}
# The fields of Paddle's TensorDesc message, each as its number and its wire type, which is varint.
_TYPE_FIELD, _DIMENSION_FIELD = (1, 0), (2, 0)


def _read(file: BinaryIO, count: int) -> bytes:
    if len(data := file.read(count)) < count:
        raise EOFError
    return data


def _tensor_bytes(file: BinaryIO) -> int | None:
    """Read one tensor's header, and return the size of its data. None for a layout that is not known here."""
    from google.protobuf import empty_pb2, message, unknown_fields

    version, levels, inner_version, length = struct.unpack("<IQII", _read(file, 20))
    if version or levels or inner_version:
        return None
    try:
        fields = list(unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(_read(file, length))))
    except message.DecodeError:
        return None
    tags = [(field.field_number, field.wire_type) for field in fields]
    values: list[int] = [field.data for field in fields]
    if tags != [_TYPE_FIELD, *[_DIMENSION_FIELD] * (len(values) - 1)] or values[0] not in _SIZES:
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
