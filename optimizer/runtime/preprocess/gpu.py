"""Decodes, resizes and normalises JPEGs on the GPU, where the engine then finds them. Pillow reads other images."""

from collections.abc import Iterator, Sequence
from dataclasses import field
from functools import cached_property
from importlib.resources import files
from math import prod
from typing import Any, NamedTuple

import numpy as np

from optimizer.runtime import Array, Signature, Tensor
from optimizer.runtime.engines import cuda, streams
from optimizer.runtime.engines.dlpack import DeviceArray
from optimizer.runtime.engines.kernels import Kernel
from optimizer.runtime.engines.nvjpeg import JpegDecoder
from optimizer.runtime.preprocess import Batch, Encoded
from optimizer.runtime.preprocess.images import INPUT_SIZES, PLACEMENTS, ImagePreprocessor, Placement
from optimizer.runtime.preprocess.jpeg import Jpeg, read_jpeg, with_stray_markers
from optimizer.runtime.settings import NOT_A_SETTING

_RADII = {"bilinear": 1, "bicubic": 2, "lanczos": 3}
# A batch is decoded in parts of about so many bytes.
_DECODED_BYTES = 2**29
# The hardware decoder writes fastest to rows that start at a multiple of this.
_ROW_ALIGNMENT = 256
_LAYOUTS_KEPT = 4096


class _Source(NamedTuple):
    """What the kernel makes an image's input from."""

    # A file, or pixels that have their final size.
    content: Jpeg | Array
    # Of its rows on the device: the bytes from one to the next, and of them all.
    pitch: int
    size: int
    # The kernel's `Image`, with its origin counted from the first of those bytes.
    image: tuple[int, ...]
    placement: Placement


def _parts(sources: Sequence[_Source]) -> Iterator[range]:
    start = size = 0
    for number, source in enumerate(sources):
        if (size := size + source.size) >= _DECODED_BYTES or number == len(sources) - 1:
            yield range(start, number + 1)
            start, size = number + 1, 0


class _Lane:
    """What one thread needs on the device."""

    def __init__(self, device: int, table: Array) -> None:
        self.stream, self.decoder = streams.Stream(device), JpegDecoder(device)
        self.decoded, self.images = streams.Buffer(), streams.Buffer()
        self.table = self.stream.to_device(table)
        streams.free_with(self, device, self.decoded, self.images, self.stream)


class GpuPreprocessor(ImagePreprocessor):
    device: int = field(metadata=NOT_A_SETTING)
    # The engine's one input, of a fixed height and width.
    tensor: Tensor = field(metadata=NOT_A_SETTING)

    @cached_property
    def _idle_lanes(self) -> list[_Lane]:
        return []

    @cached_property
    def _size(self) -> tuple[int, int]:
        return self.frame_of(*self.target_size(1, 1, self.tensor))[0]

    @cached_property
    def kernel_options(self) -> dict[str, Any]:
        return {
            "FILTER": self.interpolation,
            "RADIUS": _RADII[self.interpolation],
            "SMOOTH": int(self.antialias),
            "CHANNELS_LAST": int(self.channels_last(self.tensor)),
            "BGR": int(self.color == "bgr" and not self.tensor.pixels),
            "FILL": ", ".join(map(str, self.margin_color)),
            "Value": {1: "char", 2: "short", 4: "int"}[self.table.itemsize],
        }

    @cached_property
    def _kernel(self) -> Kernel:
        return Kernel(files(__package__).joinpath("resize.cu").read_text(), "resize", self.kernel_options, self.device)

    @cached_property
    def table(self) -> Array:
        """The input's value for each level of each channel, rounded as it is on the host."""
        levels = np.arange(256, dtype=np.uint8)[None, :, None].repeat(3, axis=2)
        return np.ascontiguousarray(self.normalise(levels, self.tensor), self.tensor.dtype)

    @cached_property
    def _layouts(self) -> dict[Any, tuple[int, int, tuple[int, ...], Placement]]:
        """The results of `_lay_out`, by height, width and orientation."""
        return {}

    def _lay_out(self, jpeg: Jpeg) -> tuple[int, int, tuple[int, ...], Placement]:
        """Return the rest of its `_Source`."""
        pitch, own = 3 * jpeg.width + -3 * jpeg.width % _ROW_ALIGNMENT, jpeg.upright_size
        rows, columns, transposed = jpeg.turns
        origin = rows * (jpeg.height - 1) * pitch + columns * (jpeg.width - 1) * 3
        steps = (-pitch if rows else pitch, -3 if columns else 3)[:: -1 if transposed else 1]
        resized = self.target_size(*own, self.tensor)
        corner = self.frame_of(*resized)[1]
        placement = self.placement_in(self._size, Placement(*own, resized[1] / own[1], resized[0] / own[0], *corner))
        return pitch, pitch * jpeg.height, (origin, *steps, *own, *resized, *corner), placement

    def _read_on_host(self, item: Any) -> _Source:
        pixels, placement = self.framed(item, self.tensor)
        pitch, size = pixels[0].size, pixels.size + -pixels.size % _ROW_ALIGNMENT
        image = 0, pitch, 3, *self._size, *self._size, 0, 0
        return _Source(np.ascontiguousarray(pixels), pitch, size, image, self.placement_in(self._size, placement))

    def _read_one(self, item: Any) -> _Source:
        if (jpeg := read_jpeg(item)) is None:
            return self._read_on_host(item)
        if (layout := self._layouts.get(key := jpeg[1:4])) is None:
            layout = self._lay_out(jpeg)
            if len(self._layouts) < _LAYOUTS_KEPT:
                self._layouts[key] = layout
        return _Source(jpeg, *layout)

    def read(self, items: Sequence[Any], inputs: Signature) -> list[Encoded]:
        return [Encoded(self._read_one(item), self._size) for item in items]

    def _write(self, lane: _Lane, sources: Sequence[_Source], destination: int) -> None:
        """Write the inputs of these images at an address on the device."""
        ends = np.cumsum([source.size for source in sources])
        addresses = (lane.decoded.reserve(int(ends[-1])) + np.concatenate([[0], ends[:-1]])).tolist()
        placed = list(zip(sources, addresses, strict=True))
        jpegs = [(s.content.content, at, s.pitch) for s, at in placed if isinstance(s.content, Jpeg)]
        if jpegs and not lane.decoder.decode(jpegs, lane.stream.address):
            lane.stream.wait()
            # One at a time finds the file that it refuses. Pillow then reads that, or says what is wrong with it.
            for number, source in enumerate(sources if sources[1:] else [self._read_on_host(jpegs[0][0])]):
                self._write(lane, [source], destination + number * 3 * prod(self._size) * self.table.itemsize)
            return
        for source, address in placed:
            if not isinstance(source.content, Jpeg):
                lane.stream.copy_to(address, source.content)
        images = np.array([source.image for source in sources], np.int64)
        images[:, 0] += addresses
        pointers = lane.stream.upload(images, lane.images), lane.table.address, destination
        self._kernel.launch(lane.stream, (self._size[0] * self._size[1], len(sources)), pointers, self._size)
        lane.stream.wait()

    def collate(self, items: Sequence[Encoded], inputs: Signature, length: int = 0) -> Batch:
        sources: list[_Source] = [item.value for item in items]
        jpegs = [(n, source.content) for n, source in enumerate(sources) if isinstance(source.content, Jpeg)]
        for number, jpeg in (jpegs[place] for place in with_stray_markers([jpeg for _, jpeg in jpegs])):
            sources[number] = self._read_on_host(jpeg.content)
        shape = (len(items), *self._size, 3) if self.channels_last(self.tensor) else (len(items), 3, *self._size)
        with cuda.using(self.device), streams.CAPTURE_LOCK.shared():
            try:
                lane = self._idle_lanes.pop()
            except IndexError:
                lane = _Lane(self.device, self.table)
            try:
                batch: DeviceArray = lane.stream.new_array(shape, self.table.dtype)
                for part in _parts(sources):
                    start = batch.address + part.start * batch.nbytes // len(items)
                    self._write(lane, sources[part.start : part.stop], start)
            finally:
                self._idle_lanes.append(lane)
        placements = np.array([source.placement for source in sources], float)
        feed: dict[str, Any] = {self.tensor.name: batch}
        return Batch(feed, extras={INPUT_SIZES: np.tile(self._size, (len(items), 1)), PLACEMENTS: placements})
