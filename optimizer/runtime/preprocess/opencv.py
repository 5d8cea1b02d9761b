"""Decodes and resizes JPEGs with OpenCV, which holds Python's lock far less than Pillow does."""

from dataclasses import field
from typing import Any

import cv2
import numpy as np

from optimizer.runtime import Array, Tensor
from optimizer.runtime.preprocess.images import ImagePreprocessor, Placement
from optimizer.runtime.preprocess.jpeg import Jpeg, read_jpeg, with_stray_markers
from optimizer.runtime.settings import NOT_A_SETTING

_FILTERS = {"bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC, "lanczos": cv2.INTER_LANCZOS4}
# A JPEG decodes to an eighth, a quarter or a half of its sides for less work.
_REDUCTIONS = {8: cv2.IMREAD_REDUCED_COLOR_8, 4: cv2.IMREAD_REDUCED_COLOR_4, 2: cv2.IMREAD_REDUCED_COLOR_2}


class OpenCvPreprocessor(ImagePreprocessor):
    # OpenCV smooths otherwise than Pillow, so an image that would be shrunk by more than the gates saw is Pillow's.
    max_shrink: float = field(metadata=NOT_A_SETTING)

    def _decode(self, jpeg: Jpeg, shrink: float) -> Array | None:
        # A reduced image whose last pixel is a partial one would be stretched by it.
        fitting = (n for n in _REDUCTIONS if self.antialias and n <= shrink and not (jpeg.height % n or jpeg.width % n))
        flags = _REDUCTIONS.get(next(fitting, 1), cv2.IMREAD_COLOR) | cv2.IMREAD_IGNORE_ORIENTATION
        if (pixels := cv2.imdecode(np.frombuffer(jpeg.content, np.uint8), flags)) is None:
            return None
        rows, columns, transposed = jpeg.turns
        pixels = pixels[:: -1 if rows else 1, :: -1 if columns else 1]
        return pixels.swapaxes(0, 1) if transposed else pixels

    def _resized(self, item: Any, tensor: Tensor) -> tuple[Array, Placement]:
        if (jpeg := read_jpeg(item)) is None or with_stray_markers([jpeg]):
            return super()._resized(item, tensor)
        own = jpeg.upright_size
        height, width = self.target_size(*own, tensor)
        least, most = sorted((own[0] / height, own[1] / width))
        unproven = (self.antialias and most > self.max_shrink) or least < 1 / 16
        if unproven or (pixels := self._decode(jpeg, least)) is None:
            return super()._resized(item, tensor)
        if pixels.shape[:2] != (height, width):
            smooths = self.antialias and (len(pixels) > height or pixels.shape[1] > width)
            method = cv2.INTER_AREA if smooths else _FILTERS[self.interpolation]
            pixels = cv2.resize(pixels, (width, height), interpolation=method)
        return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), Placement(*own, width / own[1], height / own[0], 0, 0)
