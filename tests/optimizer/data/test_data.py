import numpy as np
import pytest
from PIL import Image

from optimizer import InputError
from optimizer.data import SOURCES, tables
from optimizer.data.labels import parse_labels
from optimizer.runtime.preprocess import GROUPS
from optimizer.runtime.tensors import Tensor
from tests.support import graphs

CLEAN = 'file,label\na.png,1\n"b, 图.png",0\n'


def read(inputs=None, **options):
    data = next(source for key, source in SOURCES.items() if key in options)(**options)
    return list(data.batches([inputs or Tensor("x", "float32", ("batch", 3, 4, 4))]))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        "file;label\na.png;1\nb, 图.png;0\n".encode(),
        'Exported labels\n\nFile, Label\n\na.png, 1.0\n,\n"b, 图.png",0\n\n'.encode(),
        "file\tlabel\na.png\t1\nb, 图.png\t0".encode(),
        '{"file": "a.png", "label": 1}\n\n{"file": "b, 图.png", "label": 0}\n'.encode(),
    ],
    ids=["bom", "utf-16", "semicolons", "title and blanks", "tabs", "json lines"],
)
def test_tables_as_people_save_them_read_as_the_clean_one(tmp_path, content):
    (path := tmp_path / "labels.csv").write_bytes(content)
    table = tables.read(path, ["file", "label"])
    assert (table.columns["file"], parse_labels(table, "label", {}).tolist()) == (["a.png", "b, 图.png"], [1, 0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("label", "lable"), "no column `label`. Did you mean `lable`"),
        (CLEAN + "c.png\n", ":4: this row has 1 fields"),
        (CLEAN + "c.png,cat\n", ":4: the label `cat`"),
        (CLEAN + '"c.png,1\n', "Close the quote"),
        (CLEAN + "c\0.png,1\n", ":4: this line holds a NUL byte"),
        (CLEAN + "c.png,1e999\n", ":4: the label `1e999` is too large"),
        (CLEAN + 'c.png,"1,200"\n', ":4: .* Write 1200, or 1.2000"),
        ("file;label\na.png;7\nb.png;1.200\n", ":3: .* two ways"),
        (CLEAN + "c.png,2\nTotal,3\n", ":5: this row is the total"),
        ('{"file": ["a.png"], "label": 1}', ":1: `file` holds several values"),
        ('{"file": "\\ud83d", "label": 1}', ":1: `file` holds half of a surrogate pair"),
    ],
)
def test_a_broken_table_is_named_by_line(tmp_path, content, message):
    (path := tmp_path / "labels.csv").write_text(content, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        parse_labels(tables.read(path, ["file", "label"]), "label", {})


def test_a_json_list_can_name_a_group(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png")
    (path := tmp_path / "rows.jsonl").write_text('{"file": "a.png", "label": 1, "tags": ["dusk"], "unread": [1]}')
    (batch,) = read(images=tmp_path, labels=path, group="tags")
    assert batch.extras[GROUPS].tolist() == ['["dusk"]']


def test_a_decimal_comma_is_known_by_the_rest_of_its_column(tmp_path):
    (path := tmp_path / "rows.csv").write_text("text;score\na;3,125\nb;\N{MINUS SIGN}1,5\nc;2\n", encoding="utf-8")
    assert parse_labels(tables.read(path, ["score"]), "score", {}).tolist() == [3.125, -1.5, 2]


@pytest.mark.parametrize("separator", "\t,")
def test_a_cell_may_be_as_long_as_a_book(tmp_path, separator):
    book = "word " * 70_000
    (path := tmp_path / "rows.txt").write_text(f"text{separator}id\n{book}{separator}1\n")
    assert (tables.header(path), tables.read(path, ["text"]).columns) == (["text", "id"], {"text": [book]})


def test_every_kind_of_image_becomes_rgb_and_stray_files_are_passed_over(tmp_path):
    for mode, name in (("L", "a.png"), ("CMYK", "b.TIF"), ("RGBA", "c.PNG"), ("P", "d.gif")):
        Image.new("RGB", (8, 8), "white").convert(mode).save(tmp_path / name)
    for name in ("Thumbs.db", "._a.png", "notes.txt"):
        (tmp_path / name).write_text("stray")
    np.testing.assert_allclose(read(images=tmp_path)[0].feed["x"], np.ones((4, 3, 4, 4)), atol=0.01)


def test_exif_rotation_bgr_nhwc_uint8_and_letterbox(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4), (255, 0, 0)).save(tmp_path / "a.png", exif=exif)
    (pixels,) = read(Tensor("x", "uint8", (1, 4, 4, 3)), images=tmp_path, letterbox=4, color="BGR")[0].feed["x"]
    assert pixels[0].tolist() == [[114] * 3, [0, 0, 255], [0, 0, 255], [114] * 3]


def test_labels_come_from_folders_a_class_list_or_a_table_and_a_limit_spreads_over_them(tmp_path):
    for name, number in ((name, number) for name in ("cat", "dog") for number in range(10)):
        (tmp_path / name).mkdir(exist_ok=True)
        Image.new("RGB", (4, 4), (number, 0, 0)).save(tmp_path / name / f"{number}.png")
    (tmp_path / "classes.txt").write_bytes("ant\r\ndog\r\ncat\r\n".encode("utf-16"))
    (tmp_path / "labels.csv").write_text("file,label\ndog\\1.png,Cat\n")
    assert read(images=tmp_path, limit=4)[0].labels.tolist() == [0, 0, 1, 1]
    assert read(images=tmp_path, limit=2, classes=tmp_path / "classes.txt")[0].labels.tolist() == [2, 1]
    assert read(images=tmp_path, labels=tmp_path / "labels.csv", classes=["dog", "cat"])[0].labels.tolist() == [1]
    first, same, other = (read(images=tmp_path, limit=4, seed=seed)[0].extras["names"].tolist() for seed in (0, 0, 1))
    assert first == same != other


def test_bad_data_is_named(project, monkeypatch):
    project.file("images/broken.jpg", "no image")
    project.fails(InputError, "broken.jpg cannot be read", "[build]", data="{validation: {images: images, mean: 0}}")
    Image.new("RGB", (20, 20)).save(project.folder / "images" / "broken.jpg")
    monkeypatch.setattr("optimizer.runtime.preprocess.image_files.MAX_PIXELS", 100)
    project.fails(InputError, "20 x 20, and the limit is 100 pixels")
    samples = graphs.images(16, 0)
    samples["x"][11, 0, 0, 0] = np.nan
    np.savez(project.folder / "calibration.npz", **samples)
    project.fails(InputError, "data.calibration: sample 11 of `x` holds NaN", "[calibrate, fp16, build]")
    np.savez(project.folder / "calibration.npz", x=samples["x"][:0])
    project.fails(InputError, "data.calibration: there are no samples")


def test_a_row_of_totals_is_not_taken_for_a_sentence(tmp_path):
    (words := tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\ngood\n")
    (path := tmp_path / "rows.csv").write_text("text,score\ngood,2\ngood,3\n,5\n")
    with pytest.raises(InputError, match=r"rows\.csv:4: this row has no text"):
        read(Tensor("input_ids", "int64", ("batch", "n")), text=path, column="text", label="score", vocabulary=[words])
