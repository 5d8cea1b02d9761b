import numpy as np
import pytest
from PIL import Image

from optimizer import InputError
from optimizer.data.images import Images
from optimizer.runtime.tensors import Tensor

RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def pixels(folder, dtype="float32", channels=1, **options):
    (batch,) = Images(images=folder, **options).batches([Tensor("x", dtype, ("batch", channels, 8, 8))])
    return batch.feed["x"]


def save(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(folder / name, "PNG")


@pytest.mark.parametrize(("name", "dtype"), [("a.png", "<u2"), ("a.pgm", "<u2"), ("a.tif", "<u2"), ("a.tif", ">u2")])
def test_16_bit_images_give_their_high_byte(tmp_path, name, dtype):
    values = (RAMP * 65535).astype(dtype)
    Image.fromarray(values).save(tmp_path / name)
    np.testing.assert_array_equal(pixels(tmp_path, "uint8")[0, 0], values >> 8)


@pytest.mark.parametrize(("dtype", "black", "white"), [("f4", 0, 1), ("i4", -63_000, 63_000)])
def test_deep_images_need_their_range_and_share_one_scale(tmp_path, dtype, black, white):
    for name, ramp in (("bright.tif", RAMP), ("dim.tif", RAMP / 8)):
        Image.fromarray((black + ramp * (white - black)).astype(dtype)).save(tmp_path / name)
    with pytest.raises(InputError, match=r"bright\.tif .*`pixel_range: "):
        pixels(tmp_path)
    found = pixels(tmp_path, channels=3, pixel_range=(black, white))
    np.testing.assert_allclose(found, [[RAMP] * 3, [RAMP / 8] * 3], atol=3e-4)
    boxed = pixels(tmp_path, "uint8", pixel_range=(black, white), letterbox=8)
    np.testing.assert_allclose(boxed[0, 0], RAMP * 255, atol=0.6)
    with pytest.raises(InputError, match="outside `pixel_range`"):
        pixels(tmp_path, pixel_range=(black, white / 2))


@pytest.mark.parametrize(("name", "dtype"), [("a.png", "<u2"), ("a.pgm", "<u2"), ("a.tif", ">u2")])
def test_12_bits_in_16_are_read_with_a_warning_until_their_range_is_given(tmp_path, name, dtype):
    values = (RAMP * 4032).astype(dtype)
    Image.fromarray(values).save(tmp_path / name)
    np.testing.assert_array_equal(pixels(tmp_path, "uint8")[0, 0], values >> 8)
    (warning,) = Images(images=tmp_path).warnings()
    assert "no pixel above 4032" in warning
    assert not Images(images=tmp_path, pixel_range=(0, 4032)).warnings()
    np.testing.assert_allclose(pixels(tmp_path, pixel_range=(0, 4032))[0, 0], RAMP, atol=3e-4)
    Image.fromarray(values * 16).save(tmp_path / "bright.tif")
    assert not Images(images=tmp_path).warnings()


@pytest.mark.parametrize(
    ("names", "options", "warning"),
    [
        (["a.png", "b.png"], {}, None),
        (["day1/x/a.png", "day2/b.png"], {}, None),
        (["cat/a.png", "dog/a.png", "preview.png"], {}, "so none has a label"),
        (["a.png"], {"classes": ["cat"]}, "`classes` labels nothing"),
        (["0/a.png", "10/a.png", "misc/a.png"], {}, "`misc` is not a number"),
        (["ant/notes.txt", "cat/a.png"], {}, "`ant` has no images"),
        (["cat/a.png", "cat/b.heic"], {}, "cat/b.heic"),
    ],
)
def test_labels_that_are_dropped_or_shifted_are_said_to_be(tmp_path, names, options, warning):
    save(tmp_path, *names)
    assert [warning in text for text in Images(images=tmp_path, **options).warnings()] == ([True] if warning else [])
    assert len(pixels(tmp_path, **options)) == sum(name.endswith(".png") for name in names)


def test_a_stray_image_is_named_by_the_run(project):
    save(project.folder / "images", "cat/a.png", "dog/a.png", "preview.png")
    manifest = project.run("[build]", data={"validation": {"images": "images", "mean": 0}})
    assert any("data.validation: images lie beside the folders (1)" in warning for warning in manifest["warnings"])
    assert "preview.png" not in str(manifest)
    assert "preview.png" in (project.folder / "out.samples.html").read_text()
    data = {"validation": {"images": "images", "classes": ["cat", "dog"], "mean": 0}}
    project.fails(InputError, r"preview\.png is in no class folder", "[build]", data=data)
