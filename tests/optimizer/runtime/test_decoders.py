"""The faster ways to read images, against Pillow's."""

import ctypes
import io
import shutil
import subprocess
from importlib.resources import files

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from optimizer import InputError
from optimizer.runtime.job import JobSettings
from optimizer.runtime.preprocess import decoders, image_files, resampling
from optimizer.runtime.preprocess.images import PLACEMENTS, ImagePreprocessor
from optimizer.runtime.preprocess.jpeg import Jpeg, read_jpeg, with_stray_markers
from optimizer.runtime.tensors import Tensor
from tests.support import photos

KERNEL = files("optimizer.runtime.preprocess").joinpath("resize.cu").read_text()
# What makes the kernel a C++ function, which one loop calls for every thread.
ON_THE_HOST = """#include <cmath>
#define __device__
#define __global__
struct { int x, y; } blockIdx, blockDim = {1}, threadIdx;
float sinpif(float x) { return sinf(x * 3.14159265f); }
%s
extern "C" void run(Image* images, Value* table, Value* batch, int count) {
    for (blockIdx.y = 0; blockIdx.y < count; ++blockIdx.y)
        for (blockIdx.x = 0; blockIdx.x < 48 * 48 + 5; ++blockIdx.x) resize(images, table, batch, 48, 48);
}"""


def both(way, decoder, items, max_shrink=16):
    options, tensor = photos.WAYS[way]
    own = ImagePreprocessor(**options)
    fast = decoders.with_decoder(own, JobSettings(decoder=decoder, max_shrink=max_shrink), [tensor], 0)
    return own, fast, tensor, next(own.prepare(items, [tensor]))


@settings(max_examples=40, deadline=None)
@given(st.tuples(*[st.integers(1, 200)] * 4))
def test_resizing_without_smoothing_gives_the_very_levels_of_opencv(sizes):
    pixels = np.random.default_rng(0).integers(0, 256, (*sizes[:2], 3), np.uint8)
    assert np.array_equal(resampling.resize(pixels, *sizes[2:], "bilinear"), cv2.resize(pixels, sizes[:1:-1]))


def test_only_plain_and_whole_jpegs_leave_pillow():
    for content in photos.plain_jpegs():
        assert read_jpeg(content).upright_size == image_files.decode(content, "RGB", pixel_range=None).size[::-1]
    whole = photos.plain_jpegs()[0]
    without_tables = whole[:2] + whole[whole.index(b"\xff\xc0") :]
    for content in [*photos.other_files(), whole[:-40], whole[:30] + whole[-2:], without_tables, b"", "missing.jpg"]:
        assert read_jpeg(content) is None


def test_a_jpeg_needs_each_of_its_tables_in_whichever_segments():
    whole = photos.encoded(photos.photo(64, 64))
    first, end = whole.index(b"\xff\xdb"), whole.index(b"\xff\xc0")
    brightness, colours = (whole[at + 4 : at + 69] for at in range(first, end, 69))
    assert read_jpeg(whole[:first] + b"\xff\xdb\x00\x84" + brightness + colours + whole[end:])
    assert read_jpeg(whole[: first + 69] + whole[end:]) is None


@pytest.mark.parametrize("way", photos.WAYS)
def test_opencv_is_near_pillow_and_places_boxes_alike(way):
    items = [*photos.plain_jpegs(), photos.encoded(photos.photo(64, 64), progressive=True), *photos.other_files()]
    own, fast, tensor, wanted = both(way, "opencv", items)
    (got,) = fast.prepare(items, [tensor])
    assert photos.levels_apart(own, tensor, got.feed["x"], wanted.feed["x"])[0] <= (0 if way == "letterboxed" else 1.5)
    assert np.array_equal(got.feed["x"][-3:], wanted.feed["x"][-3:])
    assert np.allclose(got.extras[PLACEMENTS], wanted.extras[PLACEMENTS])
    with pytest.raises(InputError, match="truncated"):
        next(fast.prepare([items[0][:-200]], [tensor]))


def test_damage_that_pillow_refuses_is_refused_by_any_decoder():
    whole, restarted = photos.plain_jpegs()[3], photos.encoded(photos.photo(90, 90), restart_marker_blocks=2)
    damaged = whole[:-2000] + b"\xff\xc7" + whole[-1998:]
    assert with_stray_markers(list(map(read_jpeg, (whole, damaged, restarted, damaged)))) == {1, 3}
    own, fast, tensor, _ = both("cropped", "opencv", [whole])
    for preprocessor in (own, fast):
        with pytest.raises(InputError, match="broken data stream"):
            next(preprocessor.prepare([damaged], [tensor]))


def test_opencv_shrinks_no_more_than_the_gates_saw():
    items = [photos.encoded(photos.photo(side, side)) for side in (100, 400)]
    _, fast, tensor, wanted = both("cropped", "opencv", items, max_shrink=2)
    same = (next(fast.prepare(items, [tensor])).feed["x"] == wanted.feed["x"]).all(axis=(1, 2, 3))
    assert same.tolist() == [False, True]


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize("way", photos.WAYS)
def test_the_kernel_compiles_for_a_gpu_and_gives_pillows_levels_on_the_host(way, tmp_path):
    from optimizer.runtime.engines.kernels import compile_kernel

    items = [*photos.plain_jpegs(), *photos.other_files()]
    own, fast, tensor, wanted = both(way, "nvjpeg", items)
    assert compile_kernel(KERNEL, fast.kernel_options, "9.0").startswith(b"\x7fELF")
    (tmp_path / "kernel.cpp").write_text(ON_THE_HOST % KERNEL)
    macros = [f"-D{name}={value}" for name, value in fast.kernel_options.items()]
    subprocess.run(["g++", "-shared", "-fPIC", *macros, "kernel.cpp", "-o", "kernel.so"], cwd=tmp_path, check=True)
    sources, memory = [item.value for item in fast.read(items, [tensor])], []
    for source in sources:
        rows = source.content
        if isinstance(rows, Jpeg):
            with image_files.open_image(rows.content) as stored:
                rows = np.asarray(Image.Image.convert(stored, "RGB"))
        memory.append(np.pad(rows.reshape(len(rows), -1), [(0, 0), (0, source.pitch - rows[0].size)]))
    images = np.array([source.image for source in sources], np.int64)
    images[:, 0] += [rows.ctypes.data for rows in memory]
    got = np.zeros_like(wanted.feed["x"], order="C")
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (images, fast.table, got))
    ctypes.CDLL(tmp_path / "kernel.so").run(*pointers, len(items))
    mean, most = photos.levels_apart(own, tensor, got, wanted.feed["x"])
    assert mean < 0.15 and most < 2.01
    assert np.allclose([source.placement for source in sources], wanted.extras[PLACEMENTS])


@pytest.mark.parametrize(
    ("options", "shape", "wanted"),
    [
        ({"resize": 56, "crop": 48}, ("batch", 3, "h", "w"), ["opencv", "nvjpeg"]),
        ({"resize": 56}, ("batch", 3, "h", "w"), ["opencv"]),
        ({"resize": 40, "max_side": 48, "pad_to": 48}, ("batch", 3, 48, 48), ["opencv"]),
        ({"interpolation": "nearest"}, ("batch", 3, 48, 48), []),
        ({"pixel_range": (0, 1)}, ("batch", 3, 48, 48), []),
        ({}, ("batch", 1, 48, 48), []),
    ],
)
def test_a_decoder_is_offered_only_for_what_it_can_do(options, shape, wanted):
    assert decoders.suitable(ImagePreprocessor(**options), [Tensor("x", "float32", shape)], gpu=True) == wanted


@pytest.mark.parametrize("damage", photos.damaged_headers())
def test_a_header_that_pillow_refuses_reaches_no_other_decoder(damage):
    content = photos.damaged_headers()[damage]
    with pytest.raises(OSError, match="broken data stream"):
        photos.Image.open(io.BytesIO(content)).load()
    assert read_jpeg(content) is None
