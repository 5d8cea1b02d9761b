"""PP-OCRv4's three models, from RapidOCR's wheel, on drawn pages."""

import json
from collections import Counter
from pathlib import Path

import onnx
import pytest
import rapidocr_onnxruntime
from onnx import numpy_helper
from PIL import Image, ImageDraw, ImageFont, ImageOps

from optimizer import GateError, InputError
from tests.support.pairs import predict, rejected, validated

MODELS = Path(rapidocr_onnxruntime.__file__).with_name("models")
FINDER, TURNER, READER = (str(next(MODELS.glob(f"*_{kind}_*.onnx"))) for kind in ("det", "cls", "rec"))
STAGES = [{"name": name, "model": model} for name, model in (("lines", FINDER), ("angle", TURNER), ("text", READER))]
TEXTS = [
    "Invoice 2041",
    "Total 19.50",
    "Thank you",
    "Paid by card",
    "Order B-77",
    "Due in May",
    "Page 3 of 4",
    "Tax 7%",
]
FONT = ImageFont.load_default(26)
# Small pages are not enlarged, which would take ten times as long.
PAGES = {"images": "pages", "annotations": "Label.txt", "max_side": 320, "multiple_of": 32}


def write_pages(project, count=4):
    """Returns each page's texts. The labels are saved as an editor on Windows does."""
    rows, texts = [], [[TEXTS[(2 * number + row) % len(TEXTS)] for row in range(3)] for number in range(count)]
    for number, own in enumerate(texts):
        pen, lines = ImageDraw.Draw(page := Image.new("RGB", (288, 192), "white")), []
        for row, text in enumerate(own):
            pen.text(place := (20 + 9 * number, 15 + 55 * row), text, "black", FONT)
            left, top, right, bottom = pen.textbbox(place, text, FONT, stroke_width=3)
            lines.append(
                {"transcription": text, "points": [[left, top], [right, top], [right, bottom], [left, bottom]]}
            )
        page.save(project.file(f"pages/{number}.png", b""))
        rows.append(f"pages/{number}.png\t{json.dumps(lines)}")
    project.file("Label.txt", "\r\n".join(rows).encode("utf-8-sig"))
    return texts


def write_words(project):
    for number, text in enumerate(texts := [*TEXTS, " ".join(TEXTS[:4])]):
        line = Image.new("RGB", (int(FONT.getlength(text)) + 12, 36), "white")
        ImageDraw.Draw(line).text((6, 2), text, "black", FONT)
        line.save(project.file(f"words/{number}.png", b""))
    project.file("rec_gt.txt", "".join(f"words/{number}.png\t{text}\n" for number, text in enumerate(texts)))
    project.file(
        "words/Metadata.csv", "file_name,text\n" + "".join(f"{n}.png,{text}\n" for n, text in enumerate(texts))
    )
    return texts


def with_last_bias(path, change):
    model = onnx.load(path)
    last = next(node for node in reversed(model.graph.node) if node.op_type == "Add")
    bias = next(node for node in model.graph.node if node.output[0] == last.input[1]).attribute[0].t
    bias.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(bias).copy()), bias.name))
    return model


def test_a_page_is_read_in_order_and_upside_down_too(project):
    texts = write_pages(project)
    manifest = project.run("[build]", model=None, stages=STAGES, data={"validation": PAGES})
    tasks = [stage["task"]["name"] for stage in manifest["stages"]]
    assert tasks == ["text-detection", "text-orientation", "text-recognition"]
    gates = project.gates(manifest)
    assert gates["cer"]["value"] < 0.04 and gates["text_recall"]["value"] == gates["text_precision"]["value"] == 1
    assert "opencv" in (project.out / "requirements.txt").read_text()
    page = Image.open(project.folder / "pages/0.png")
    upright, turned, blank = predict(project, page, page.rotate(180), Image.new("RGB", (90, 70), "white"))
    assert [line["text"] for line in upright] == [line["text"] for line in turned[::-1]] == texts[0]
    assert ({line["angle"][0]["label"] for line in turned}, blank) == ({"180"}, [])

    (clear := Image.new("RGBA", page.size)).putalpha(ImageOps.invert(page.convert("L")))
    assert [line["text"] for line in predict(project, clear)[0]] == texts[0]

    project.file("Label.txt", (project.folder / "Label.txt").read_text("utf-8-sig").replace("Thank you", "Thanks all"))
    limits = "[build, {parity: {metrics: {cer: {max: 0.04}, exact_match: {min: 0.9}}}}]"
    error = project.fails(
        GateError, "through all the stages, cer", limits, model=None, stages=STAGES, data={"validation": PAGES}
    )
    assert "through all the stages, exact_match" in str(error)


@pytest.mark.slow
def test_real_pages_are_read_as_rapidocr_reads_them(project, shared):
    write_pages(project, 1)
    project.run("[build]", model=None, stages=STAGES, data={"validation": {"images": "pages"}})
    pages, peer = sorted((shared / "paddle/images/pages").iterdir())[6:10], rapidocr_onnxruntime.RapidOCR()
    ours = Counter(line["text"] for page in predict(project, *pages) for line in page)
    theirs = Counter(line[1] for page in pages for line in peer(page)[0])
    assert ours.total() == theirs.total() > 15 and (ours & theirs).total() >= 0.98 * theirs.total()
    ImageDraw.Draw(strip := Image.new("RGB", (2600, 100), "white")).text(
        (900, 30), TEXTS[0], "black", FONT.font_variant(size=40)
    )
    ((line,),) = predict(project, strip)
    assert line["text"] == TEXTS[0] and line["polygon"][0] == pytest.approx([900, 35], abs=12)


def test_lines_must_be_turned_before_they_are_read(project):
    write_pages(project, 1)
    stages = [STAGES[0], STAGES[2], STAGES[1]]
    project.fails(
        InputError,
        "`angle` turns lines upright after",
        "[build]",
        model=None,
        stages=stages,
        data={"validation": PAGES},
    )


def test_a_detector_that_loses_lines_fails(project):
    write_pages(project)
    damaged = with_last_bias(FINDER, lambda bias: bias - 60)
    said = rejected(project, onnx.load(FINDER), damaged, data={"validation": PAGES}, task="text-detection")
    assert "text_recall" in said and "polygon_recall" in said


def test_a_recogniser_reads_lines_of_any_width_and_fails_when_it_loses_a_letter(project):
    texts, right = write_words(project), onnx.load(READER)
    manifest, gates = validated(project, right, data={"validation": {"images": "words", "labels": "rec_gt.txt"}})
    assert manifest["task"]["name"] == "text-recognition" and gates >= {"cer", "exact_match", "transcript_error"}
    files = [project.folder / f"words/{number}.png" for number in (0, 8, 2)]
    assert [text.replace(" ", "") for text in predict(project, *files)] == [
        texts[n].replace(" ", "") for n in (0, 8, 2)
    ]

    characters = right.metadata_props[0].value.splitlines()

    def without_a(bias):
        bias[1 + characters.index("a")] -= 100
        return bias

    del (damaged := with_last_bias(READER, without_a)).metadata_props[:]
    data, task = {"validation": {"images": "words"}}, {"name": "text-recognition", "dictionary": "keys.txt"}
    project.file("keys.txt", "\r\n".join(characters).encode("utf-8-sig"))
    said = rejected(project, right, damaged, data=data, task=task)
    assert all(f"{name} " in said for name in ("cer", "exact_match", "transcript_error"))
    project.file("keys.txt", "a\nb\n")
    project.fails(InputError, "6625 classes, and there are 2 characters", "[build]", data=data, task=task)
    project.fails(InputError, "does not say which characters", "[build]", data=data, task="text-recognition")


@pytest.mark.parametrize(
    ("line", "cause"), [("pages/1.png []", "no tab"), ('pages/1.png\t[{"points": [[1, 2]]}]', "no list like")]
)
def test_a_damaged_label_file_names_its_line(project, line, cause):
    write_pages(project, 2)
    project.file("Label.txt", f"pages/0.png\t[]\n{line}")
    project.fails(InputError, f"Label.txt:2: .*{cause}", "[build]", model=FINDER, data={"validation": PAGES})


def test_init_writes_the_stages(project, monkeypatch):
    write_pages(project)
    (project.folder / "Label.txt").rename(project.folder / "pages/Label.txt")
    monkeypatch.chdir(project.folder)
    assert project.main("init", FINDER, TURNER, READER, "--data", "pages")[0] == 0
    recipe = project.path.read_text()
    assert all(part in recipe for part in ("name: text", "task: text-orientation", "annotations: pages/Label.txt"))
    assert {"chain", "combine", "text.int8"} <= project.plan().keys()
