"""Each library's settings in our terms, against that library's own code, at many sizes."""

import json
import runpy

import cv2
import numpy as np
import pytest
import timm
import transformers as hf

from optimizer.data.preprocessing import ImageOptions
from optimizer.frameworks.model_files import ModelFiles
from optimizer.frameworks.stated import image_processor, paddle
from optimizer.frameworks.stated import timm as timm_config
from optimizer.frameworks.stated.generation import read_generation
from optimizer.frameworks.stated.images import read_images
from optimizer.runtime import Tensor
from optimizer.runtime.preprocess import resampling
from tests.support.pretrained import picture
from tests.support.project import ROOT

INPUTS = [Tensor("x", "float32", ("n", 3, "h", "w"))]
SIZES = [tuple(size) for size in np.random.default_rng(0).integers(33, 130, (24, 2)).tolist()] + [(64, 64), (200, 40)]


def prepared(stated, image):
    assert not stated.unread
    return next(ImageOptions().with_defaults(stated.preprocessing).build().prepare([image], INPUTS)).feed["x"]


def test_the_stored_defaults_are_the_installed_classes():
    stored = image_processor.known_classes()
    assert runpy.run_path(str(ROOT / "benchmarks" / "fidelity_defaults.py"))["describe"](stored) == stored


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("CLIP", {"size": 40, "crop_size": 37}),
        ("ConvNext", {"size": 48}),
        ("DPT", {"size": 56, "keep_aspect_ratio": True, "ensure_multiple_of": 14}),
        ("DPT", {"do_resize": False, "do_pad": True, "size_divisor": 16}),
        ("Detr", {"size": 48, "max_size": 75}),
        ("Detr", {"size": {"max_height": 50, "max_width": 60}, "pad_size": {"height": 64, "width": 64}}),
        ("EfficientNet", {"size": 50, "resample": 0, "rescale_offset": True}),
        ("GLPN", {}),
        ("Levit", {"size": 40, "crop_size": 40}),
        ("MobileViT", {"size": 32, "crop_size": 41}),
        ("Perceiver", {"size": 28, "crop_size": 32}),
        ("PoolFormer", {"size": 40, "crop_size": 40}),
        ("Sam", {"size": {"longest_edge": 50}, "pad_size": {"height": 50, "width": 50}}),
        ("Swin2SR", {}),
        ("Yolos", {"size": {"shortest_edge": 48, "longest_edge": 100}}),
    ],
)
def test_a_file_that_leaves_keys_out_gives_its_classs_pixels(tmp_path, name, settings):
    (tmp_path / "processor_config.json").write_text(
        json.dumps({"image_processor": settings | {"image_processor_type": f"{name}ImageProcessorFast"}})
    )
    stated, library = read_images(ModelFiles(".", tmp_path)), hf.AutoImageProcessor.from_pretrained(tmp_path)
    for image in (picture(*size) for size in SIZES):
        got, wanted = prepared(stated, image), library(image, return_tensors="np")["pixel_values"]
        assert got.shape == wanted.shape, image.size
        assert np.abs(got - wanted).mean() < 0.005 * wanted.std(), image.size


SWITCHES = [
    {},
    {"do_resize": False},
    {"do_rescale": False},
    {"do_normalize": False},
    {"do_normalize": True, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]},
    {"do_center_crop": True, "crop_size": {"height": 30, "width": 30}},
    {"do_pad": True, "pad_size": {"height": 200, "width": 200}},
    {"size": {"height": 40, "width": 56}},
    {"size": 52},
]


@pytest.mark.parametrize("switch", SWITCHES, ids=",".join)
def test_every_known_class_obeys_a_switch_as_transformers_does_or_names_it(tmp_path, switch):
    image, compared = picture(131, 77), 0
    for name, known in image_processor.known_classes().items():
        sizes = {
            key: dict.fromkeys(known["defaults"].get(key, ()), side) for key, side in (("size", 64), ("crop_size", 48))
        }
        settings = {key: size for key, size in sizes.items() if size} | {
            "image_processor_type": f"{name}ImageProcessor"
        }
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings | switch))
        try:
            wanted = hf.AutoImageProcessor.from_pretrained(tmp_path)(image, return_tensors="np")["pixel_values"]
        except (ValueError, TypeError, RuntimeError, AttributeError, ImportError):
            continue
        if not (stated := read_images(ModelFiles(".", tmp_path))).unread:
            got, compared = prepared(stated, image), compared + 1
            assert got.shape == wanted.shape, name
            assert np.abs(got - wanted).mean() < 0.012 * wanted.std(), name
    assert compared > 45


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("sides", [(32, 32), (32, 48)])
def test_timms_crop_modes(mode, sides):
    config = {"input_size": (3, *sides), "crop_mode": mode, "crop_pct": 0.9}
    transform = timm.data.create_transform(**timm.data.resolve_data_config(config))
    for image in (picture(*size) for size in SIZES):
        assert prepared(timm_config.read(config), image)[0] == pytest.approx(transform(image).numpy(), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "flag"), [("bilinear", cv2.INTER_LINEAR), ("bicubic", cv2.INTER_CUBIC), ("nearest", cv2.INTER_NEAREST)]
)
@pytest.mark.parametrize("size", [(31, 17), (211, 160)])
def test_resizing_without_smoothing_is_opencvs(name, flag, size):
    pixels = np.random.default_rng(0).integers(0, 256, (77, 101, 3), np.uint8)
    assert (
        np.abs(
            resampling.resize(pixels, *size[::-1], name).astype(int) - cv2.resize(pixels, size, interpolation=flag)
        ).max()
        <= 1
    )


@pytest.mark.parametrize(
    ("model", "step", "sides"),
    [
        ("", None, (736, 1472)),
        ("", {"resize_long": 960}, (512, 1024)),
        ("", {"limit_side_len": 320, "limit_type": "max"}, (160, 320)),
        ("", {"limit_side_len": 320}, (320, 640)),
        ("", {"image_shape": [96, 160]}, (96, 160)),
        ("PP-OCRv5_mobile_det", {"resize_long": 960}, (256, 512)),
    ],
)
def test_paddles_detector_resize(model, step, sides):
    config = {"Global": {"model_name": model}, "PreProcess": {"transform_ops": [{"DetResizeForTest": step}]}}
    assert prepared(paddle.read(config), picture(500, 250)).shape[2:] == sides


def test_paddles_other_steps_are_named():
    steps = [
        {"SARRecResizeImg": {"image_shape": [3, 48, 320]}},
        {"DetResizeForTest": {"image_shape": [8, 8], "keep_ratio": True}},
    ]
    stated = paddle.read({"PreProcess": {"transform_ops": steps}, "PostProcess": {"name": "SARLabelDecode"}})
    assert {each.key for each in stated.unread} == {"SARRecResizeImg", "image_shape", "keep_ratio", "name"}


def test_bos_starts_a_decoder_that_has_no_start_of_its_own(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"bos_token_id": 5, "eos_token_id": 2, "num_beams": 3, "d_model": 8})
    )
    settings, unread = read_generation(ModelFiles(".", tmp_path), {}, has_encoder=True)
    assert (settings.start, settings.stop, settings.num_beams, unread) == (5, [2], 3, [])


def test_paddles_detector_and_recogniser_state_their_settings():
    reader = {"PreProcess": {"transform_ops": [{"RecResizeImg": {"image_shape": [3, 32, 320]}}]}}
    stated = paddle.read(reader | {"PostProcess": {"name": "CTCLabelDecode", "character_dict": ["a"]}})
    assert (stated.preprocessing["line_height"], stated.unread) == (32, [])
    stated = paddle.read({"PostProcess": {"name": "DBPostProcess", "box_thresh": 0.6, "unclip_ratio": 1.5}})
    assert {"score": 0.6, "unclip": 1.5}.items() <= stated.tasks["text-detection"].items()


@pytest.mark.parametrize(("inner", "positions"), [(None, 512), ({"max_position_embeddings": 77}, 77)])
def test_a_text_towers_positions_come_before_the_models(tmp_path, inner, positions):
    (tmp_path / "config.json").write_text(json.dumps({"max_position_embeddings": 512, "text_config": inner}))
    assert ModelFiles(".", tmp_path).positions() == positions
