"""Tells the JPEGs that every decoder reads alike from those that are left to Pillow."""

import os
import struct
from collections.abc import Sequence
from functools import lru_cache
from operator import mul
from typing import Any, NamedTuple

from optimizer.runtime import np
from optimizer.runtime.preprocess import image_files

_START, _END = b"\xff\xd8", b"\xff\xd9"
_BASELINE, _HUFFMAN, _RESTART, _SCAN, _QUANTISATION, _EXIF, _ADOBE = 0xC0, 0xC4, 0xD0, 0xDA, 0xDB, 0xE1, 0xEE
# The brightness at the resolution of the colours, at twice their width, or at twice both sides.
_SAMPLINGS = (b"\x11", b"\x21", b"\x22", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")
_MAX_SIDE = 8192
# A quantisation table has its number, and 64 values.
_TABLE_BYTES = 65
# The share of all codes that a Huffman code of each length takes.
_CODE_SHARES = [2.0**-length for length in range(1, 17)]
_TO_READ = os.O_RDONLY | getattr(os, "O_BINARY", 0)


class Jpeg(NamedTuple):
    content: bytes
    # As it is stored.
    height: int
    width: int
    # EXIF's number, from 1 to 8.
    orientation: int
    # Where its coded pixels start.
    scan: int

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.width, self.height) if self.orientation > 4 else (self.height, self.width)

    @property
    def turns(self) -> tuple[bool, bool, bool]:
        """What makes it upright, in this order: reversing its rows, reversing its columns, and transposing it."""
        return self.orientation in (3, 4, 6, 7), self.orientation in (2, 3, 7, 8), self.orientation > 4


@lru_cache(maxsize=64)
def _has_sound_codes(tables: bytes) -> bool:
    """Whether libjpeg takes these Huffman tables. nvJPEG takes more, and makes noise of the pixels."""
    while tables:
        end, is_dc = 17 + sum(counts := tables[1:17]), tables[0] < 16
        if sum(map(mul, counts, _CODE_SHARES)) >= 1 or (is_dc and max(tables[17:end], default=0) > 15):
            return False
        tables = tables[end:]
    return True


def _segments(content: bytes) -> tuple[dict[int, bytes], int]:
    """Return the start of each segment by its marker, and where the scan is. There are none if they lead to no scan.

    For the quantisation tables, it gives the number of each, from all their segments.
    """
    found, place = dict[int, bytes](), len(_START)
    while place + 4 < len(content) and content[place] == 0xFF:
        marker, start = content[place + 1], place + 4
        place += 2 + (content[place + 2] << 8 | content[place + 3])
        if marker == _QUANTISATION:
            found[marker] = found.get(marker, b"") + content[start:place:_TABLE_BYTES]
        elif marker == _HUFFMAN and not _has_sound_codes(content[start:place]):
            break
        else:
            found[marker] = content[start : start + 15]
        if marker == _SCAN:
            return found, place
    return {}, 0


def read_jpeg(item: Any) -> Jpeg | None:
    """Return the item if it is a whole baseline JPEG of 8 bits, in grey or YCbCr, given by its path or its bytes."""
    if image_files.is_path(item) and os.fspath(item).lower().endswith((".jpg", ".jpeg")):
        # Each call to the system lets go of Python's lock, so it makes as few as it can.
        try:
            descriptor = os.open(item, _TO_READ)
            try:
                item = os.read(descriptor, os.fstat(descriptor).st_size)
            finally:
                os.close(descriptor)
        except (OSError, ValueError):
            return None
    # Other decoders fill a truncated file with grey, where Pillow refuses it.
    if not (isinstance(item, bytes) and item.startswith(_START) and item.endswith(_END)):
        return None
    segments, scan = _segments(item)
    if len(frame := segments.get(_BASELINE, b"")) < 15:
        return None
    bits, height, width, count = struct.unpack_from(">BHHB", frame)
    components = frame[6 : 6 + 3 * count]
    is_rgb = components[::3] == b"RGB" or (count == 3 and segments.get(_ADOBE, b"")[11:12] == b"\0")
    if bits != 8 or count > 3 or is_rgb or components[1::3] not in _SAMPLINGS:
        return None
    # Some versions of nvJPEG decode a file that has lost a table, with no complaint.
    if not set(components[2::3]) <= set(segments.get(_QUANTISATION, b"")):
        return None
    if len(set(components[::3])) < count or segments[_SCAN][1 : 1 + 2 * count : 2] != components[::3]:
        return None
    if not (0 < height <= _MAX_SIDE and 0 < width <= _MAX_SIDE):
        return None
    orientation = image_files.orientation(item) if _EXIF in segments else 1
    return Jpeg(item, height, width, orientation, scan)


def with_stray_markers(jpegs: Sequence[Jpeg]) -> set[int]:
    """Return the places of those that have a marker among their pixels. Only Pillow refuses that damage."""
    scans = [memoryview(jpeg.content)[jpeg.scan : -len(_END)] for jpeg in jpegs]
    coded = np.frombuffer(b"".join(scans), np.uint8)
    places = np.flatnonzero(coded[:-1] == 0xFF)
    after = coded[places + 1]
    stray = places[(after != 0) & (after & 0xF8 != _RESTART)]
    return set(np.searchsorted(np.cumsum(list(map(len, scans))), stray, "right").tolist()) if len(stray) else set()
